"""Samples and trains a small Qwen on two CPU devices, in several ways, and prints what it gets."""

import json
import sys

import jax

from conversations import CONTEXT, REPLY, converse
from shared_turns import distance, gradient, group_rows
from sieve_jax.models.model import load_model
from sieve_jax.parallel import sharding
from sieve_jax.sampling.sampler import Sampler
from support import tiny_config
from tiny_models import trained_adapters


def load(mesh, kernel):
    model = load_model(sys.argv[1], "float32", mesh, tiny_config(runtime__attention=kernel).runtime)
    return model.with_adapters(trained_adapters(model.spec, dropout=0.1))


def play(model):
    sampler = Sampler(model, sharding.replicas(model.mesh)[-1], CONTEXT, REPLY)
    return [chat.tokens.ids for chat in converse(model, sampler, [0, 1])]


if __name__ == "__main__":
    one = load(sharding.make_mesh(devices=jax.devices()[:1]), "blockwise")
    replicas, halves = (
        load(sharding.make_mesh(1), "blockwise"),
        load(sharding.make_mesh(2), "cudnn_emulated"),
    )
    rows = group_rows(one)
    plain, updates = gradient(one, rows, packed=False), {}
    for name, packed, split_tokens in [
        ("dealt", True, 0),
        ("split", True, 200),
        ("padded", False, 100),
    ]:
        room = 1.0 * (name == "split")  # With room given, only some activations are kept.
        found = gradient(replicas, rows, packed, split_tokens=split_tokens, backward_gb=room)
        saved = (plain["tokens"] - found["tokens"]) / rows[0].shared
        updates[name] = {
            "distance": distance(found, plain),
            "shards": found["shards"],
            "saved": saved,
        }
    json.dump({"ids": [play(replicas), play(halves)], "updates": updates}, sys.stdout)
