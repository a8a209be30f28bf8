"""Samples and trains a small Qwen on two CPU devices, in several ways, and prints what it gets."""

import dataclasses
import json
import sys

import jax
import numpy as np

from conversations import CONTEXT, REPLY, converse
from sieve_jax.models.model import load_model
from sieve_jax.parallel import sharding
from sieve_jax.sampling.sampler import Sampler
from sieve_jax.stages.sft import next_token_loss
from sieve_jax.training import batches
from sieve_jax.training.learner import Learner
from support import tiny_config
from tiny_models import trained_adapters


def load(mesh, kernel):
    runtime = tiny_config(runtime__attention=kernel, runtime__micro_batch_tokens=1).runtime
    model = load_model(sys.argv[1], "float32", mesh, runtime)
    return model.with_adapters(trained_adapters(model.spec, dropout=0.1))


def play(model):
    return converse(
        model, Sampler(model, sharding.replicas(model.mesh)[-1], CONTEXT, REPLY), [0, 1]
    )


def train(model, rows, split_tokens):
    runtime = model.runtime.copy_and_resolve_references()
    runtime.split_tokens = split_tokens
    model = dataclasses.replace(model, runtime=runtime)
    grads, terms = Learner(model, "adapters", next_token_loss, 4).gradients(rows)
    flat = np.concatenate([x.ravel() for x in jax.tree.leaves(sharding.to_host(grads))])
    split = sum(batches.is_split(model, b) for b in batches.micro_batches(model, rows, 4, True))
    return {"split": split, "loss": terms["loss"], "gradient": flat.tolist()}


if __name__ == "__main__":
    replicas = load(sharding.make_mesh(1), "blockwise")
    chats, halves = play(replicas), play(load(sharding.make_mesh(2), "cudnn_emulated"))
    short = dataclasses.replace(chats[1], generated=chats[1].generated[:5])
    short.tokens = dataclasses.replace(short.tokens, ids=short.tokens.ids[:64])
    rows = [batches.Row(chat, seed=(i,)) for i, chat in enumerate([*chats, short])]
    found = {"ids": [[chat.tokens.ids for chat in each] for each in (chats, halves)]}
    json.dump(found | {"updates": [train(replicas, rows, n) for n in (0, 64)]}, sys.stdout)
