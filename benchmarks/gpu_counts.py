"""The work in a recorded step: what was needed, and what each call really does."""

import collections
import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from gpu_drive import Call, Step
from gpu_model import Work

from sieve_jax.models.budget import adapter_parameters, cache_bytes_a_token
from sieve_jax.models.lora import projection_shapes
from sieve_jax.models.memory import activations_kept
from sieve_jax.models.model import Model

__all__ = ["counts", "typical_calls", "works"]

_SCORE_BYTES = 16  # A score outside a fused kernel: float32 written and read twice, bfloat16 once.
_BACKWARD_ATTENTION = 2.5  # Five products, against the forward pass's two.


def typical_calls(step: Step) -> dict[str, Call]:
    """The widest decode, the largest prefill, and the update of a row of the mean length."""
    mean = np.mean(_lengths(step))
    distance = {
        "decode": lambda call: -len(call.arguments[3].token),
        "prefill": lambda call: -call.arguments[5].size,
        "update": lambda call: abs(call.arguments[3].generated.shape[1] - mean),
    }
    return {name: min(_named(step, name), key=key) for name, key in distance.items()}


def counts(step: Step) -> dict[str, float]:
    generated = [at for episode in step.episodes for at in episode.transcript.generated]
    replies = sum(len(episode.replies) for episode in step.episodes)
    passes = sum((call.result[1] >= 0).sum() for call in _named(step, "decode"))
    fetched = sum(_decoded(step, call)[2] for call in _named(step, "decode"))
    busy: dict[int, np.ndarray] = collections.defaultdict(lambda: np.zeros(8))
    for call in _named(step, "update"):
        rows, length = call.arguments[3].generated.shape
        busy[call.stretch][call.cards] += rows / 8 * _gradient_flops(step.agent, length)
    needed = sum(_gradient_flops(step.agent, length) for length in _lengths(step))
    shapes = {
        (
            c.name,
            *((np.shape(x), str(getattr(x, "dtype", ""))) for x in jax.tree.leaves(c.arguments)),
        )
        for c in step.calls
    }
    return {
        "tokens": sum(_lengths(step)),
        "generated": len(generated),
        "replies": replies,
        "passes_per_token": float(passes / len(generated)),
        "keys_fetched": float(fetched / sum(generated)),
        "update_padding": sum(len(cards) * cards.max() for cards in busy.values()) / needed,
        "upload_gb": step.uploaded / 1e9,
        "programs": len(shapes) + step.small_programs,
    }


def works(step: Step, audits: dict[str, Any]) -> Iterator[Work]:
    agent, spec = step.agent, step.agent.spec.decoder
    key_bytes, page = cache_bytes_a_token(spec, 2, 1), agent.runtime.page_tokens
    phases = {"prefill": "rollout", "decode": "rollout", "verify": "verify", "logps": "old_logps"}
    phase_of = {c.stretch: phases.get(c.name, c.name) for c in step.calls if c.name in phases}
    for call in step.calls:
        found: dict[str, Any] = {}
        if call.name == "tower":
            tower, (rows, patches, _) = call.arguments[0].spec, call.arguments[1].pixels.shape
            dense = 2 * tower.width * (4 * tower.width + 2 * tower.mlp)
            found["flops"] = rows * patches * tower.layers * (dense + 4 * patches * tower.width)
            found["other_bytes"] = rows * tower.layers * tower.heads * patches**2 * _SCORE_BYTES
            found["frames"] = rows
        elif call.name == "prefill":
            index, audit = call.arguments[5], audits["prefill"]
            turns = int(index.max()) // page + 1
            found = _products(agent, index.size, 0, index.size * turns * page)
            scores = index.size * turns * page * spec.heads * spec.layers * _SCORE_BYTES
            gathered = len(index) * (turns - 1) * page * key_bytes
            found["other_bytes"] = scores + 2 * (audit["moved_bytes"] + gathered)
            found |= {"kernels": audit["kernels"], "host_syncs": turns * spec.layers}
        elif call.name == "decode":
            (passes, turns, keys), audit = _decoded(step, call), audits["decode"]
            tokens = passes * len(call.arguments[3].token)
            found = _products(agent, tokens, tokens, keys, passes)
            found["key_bytes"] = keys * key_bytes
            gathered = (keys - tokens * page) * key_bytes
            found["other_bytes"] = 2 * (passes * audit["moved_bytes"] + gathered)
            found |= {"kernels": passes * audit["kernels"], "host_syncs": turns * spec.layers}
        elif call.name == "verify":
            rows, length = call.arguments[2].tokens.shape
            found = _products(step.verifier, rows * length, rows, rows * length**2 / 2)
        elif call.name in ("logps", "update"):
            rows, length = call.arguments[2 + (call.name == "update")].generated.shape
            rows //= 8
            found = _products(agent, rows * length, 0, rows * length**2 / 2)
            if call.name == "update":
                found["flops"] *= 2 + (activations_kept(spec, rows * length) == "inputs")
                found["attention_flops"] *= 2 + _BACKWARD_ATTENTION
                found |= {name: audits["update"][name] for name in ("kernels", "host_syncs")}
        for card in call.cards:
            yield Work(phase_of.get(call.stretch, "update"), call.stretch, card, **found)


def _decoded(step: Step, call: Call) -> tuple[int, int, int]:
    """A decode call's passes, the turns of its loop over pages, and the keys that it fetches."""
    rows, said, page = call.arguments[3], call.result[1] >= 0, step.agent.runtime.page_tokens
    last = np.where(said, rows.place[:, None] + np.arange(said.shape[1]), -1).max(0)
    turns = last[last >= 0] // page + 1
    return len(turns), int(turns.sum()), int(turns.sum()) * page * len(said)


def _products(model: Model, tokens: int, logits: int, pairs: float, passes: int = 1) -> Any:
    """The forward pass over `tokens`, which attends over `pairs` of a query and a key."""
    spec = model.spec.decoder
    dense = spec.layers * sum(map(math.prod, projection_shapes(spec).values()))
    dense += adapter_parameters(spec, model.adapters["q_proj"].a.shape[1])
    head = spec.width * spec.vocabulary
    return {
        "flops": 2.0 * (tokens * dense + logits * head),
        "weight_bytes": 2.0 * passes * (dense + head * bool(logits)),
        "attention_flops": 4.0 * pairs * spec.layers * spec.heads * spec.head_size,
    }


def _gradient_flops(model: Model, length: int) -> float:
    forward = _products(model, length, 0, length**2 / 2)
    return 2 * forward["flops"] + (1 + _BACKWARD_ATTENTION) * forward["attention_flops"]


def _lengths(step: Step) -> list[int]:
    return [len(episode.transcript.tokens) for episode in step.episodes]


def _named(step: Step, name: str) -> list[Call]:
    return [call for call in step.calls if call.name == name]
