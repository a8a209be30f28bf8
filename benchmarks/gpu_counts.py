"""The work in a recorded step: what was needed, and what each call really does."""

import collections
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from gpu_drive import Call, Step
from gpu_model import Work
from gpu_replies import KEY_TILE, Decoded

from sieve_jax.diagnostics.memory import adapter_parameters
from sieve_jax.models.activations import activations_kept
from sieve_jax.models.lora import projection_shapes
from sieve_jax.models.model import Model
from sieve_jax.sampling.cache import cache_bytes_a_token

__all__ = ["counts", "typical_calls", "works"]

_SCORE_BYTES = 16  # A score outside a fused kernel: float32 written and read twice, bfloat16 once.
_BACKWARD_ATTENTION = 2.5  # Five products, against the forward pass's two.
_HISTORY = 8192
_PHASES = {"decode": "rollout", "_next_token": "verify", "_logps": "old_logps"}


def typical_calls(step: Step) -> dict[str, Call]:
    """The widest decode, the largest prefill with 8,192 tokens of history, and the mean update."""
    mean, page = np.mean(_lengths(step)), step.agent.runtime.page_tokens

    def prefill(call: Call) -> tuple[int, int]:
        rows, pages = call.arguments[4].table.shape
        return abs(pages * page - _HISTORY), -rows

    return {
        "decode": max(_named(step, "decode"), key=lambda call: len(call.arguments[3].token)),
        "prefill": min(_named(step, "prefill"), key=prefill),
        "update": min(_named(step, "accumulate"), key=lambda call: abs(_shape(call)[1] - mean)),
    }


def counts(step: Step) -> dict[str, float]:
    generated = sum(len(transcript.generated) for transcript in step.transcripts)
    decoded = Decoded(*map(sum, zip(*(c.decoded for c in step.calls if c.decoded), strict=True)))
    busy: dict[int, np.ndarray] = collections.defaultdict(
        lambda: np.zeros(step.agent.mesh.shape["data"])
    )
    for call in _named(step, "accumulate"):
        rows, length = _shape(call)
        busy[call.stretch][call.cards] += (
            rows * _gradient_flops(step.agent, length) / len(call.cards)
        )
    needed = sum(_gradient_flops(step.agent, length) for length in _lengths(step))
    return {
        "tokens": sum(_lengths(step)),
        "generated": generated,
        "replies": step.replies,
        "prefilled": sum(int(call.arguments[4].length.sum()) for call in _named(step, "prefill")),
        "passes_per_token": decoded.row_passes / generated,
        "keys_fetched": decoded.fetched_keys / decoded.live_keys,
        "update_padding": sum(len(cards) * cards.max() for cards in busy.values()) / needed,
        "upload_gb": step.uploaded / 1e9,
        "programs": len({call.variant for call in step.calls}) + step.small_programs,
    }


def works(step: Step, audits: dict[str, Any]) -> Iterator[Work]:
    """`audits` are of the `typical_calls`. Programs that only copy a little are left out."""
    typical = typical_calls(step)
    phases = {c.stretch: _PHASES[c.program.name] for c in step.calls if c.program.name in _PHASES}
    for call in step.calls:
        match call.program.name:
            case "_run_tower":
                found = _tower(call)
            case "prefill":
                found = _prefill(step.agent, call, typical["prefill"], audits["prefill"])
            case "decode":
                found = _decode(step.agent, call, audits["decode"])
            case "_next_token":
                found = _whole_rows(step.verifier, *call.arguments[2].tokens.shape)
            case "_logps":
                found = _whole_rows(step.agent, *call.arguments[2].generated.shape)
            case "accumulate":
                found = _update(step, call, audits["update"])
            case _:
                continue
        for card in call.cards:
            yield Work(phases.get(call.stretch, "update"), call.stretch, card, **found)


def _tower(call: Call) -> dict[str, Any]:
    spec, (rows, patches, _) = call.arguments[0].spec, call.arguments[1].pixels.shape
    dense = 2 * spec.width * (4 * spec.width + 2 * spec.mlp)
    return {
        "flops": rows * patches * spec.layers * (dense + 4 * patches * spec.width),
        "other_bytes": rows * spec.layers * spec.heads * patches**2 * _SCORE_BYTES,
        "frames": rows,
    }


def _prefill(model: Model, call: Call, audited: Call, audit: dict[str, int]) -> dict[str, Any]:
    def gathered(call: Call) -> int:
        segments = call.arguments[4]
        keys = len(segments.runs) * segments.table.shape[1] * model.runtime.page_tokens
        return keys * cache_bytes_a_token(model.spec.decoder, 2, 1)

    tokens, (_, start, count, _) = call.arguments[3].tokens, call.arguments[4]
    pairs = tokens.shape[1] * int((start + count + KEY_TILE)[count > 0].sum())
    return _products(model, tokens.size, 0, pairs) | {
        "other_bytes": 2 * (audit["moved_bytes"] - gathered(audited) + gathered(call)),
        "kernels": audit["kernels"],
        "host_syncs": audit["host_syncs"],
    }


def _decode(model: Model, call: Call, audit: dict[str, int]) -> dict[str, Any]:
    assert call.decoded
    passes, keys, width = call.decoded.passes, call.decoded.fetched_keys, call.arguments[5]
    tokens = passes * width * len(call.arguments[3].token)
    return _products(model, tokens, tokens, keys * width, passes) | {
        "key_bytes": keys * cache_bytes_a_token(model.spec.decoder, 2, 1),
        "other_bytes": 2 * passes * audit["moved_bytes"],
        "kernels": passes * audit["kernels"],
        "host_syncs": passes * (1 + audit["host_syncs"]),
    }


def _update(step: Step, call: Call, audit: dict[str, int]) -> dict[str, Any]:
    """A card's part. Cards that split a row trade its queries, keys, values and results."""
    (rows, length), spec, cards = _shape(call), step.agent.spec.decoder, len(call.cards)
    found, tokens = _whole_rows(step.agent, rows, length), rows * length // cards
    again = activations_kept(spec, tokens, step.limit) == "inputs"
    found["flops"] *= (2 + again) / cards
    found["attention_flops"] *= (1 + again + _BACKWARD_ATTENTION) / cards
    traded = 2 * (spec.heads + spec.kv_heads) * spec.head_size
    # In bfloat16: forward, again to recompute, and backward.
    found["link_bytes"] = 3 * 2 * traded * tokens * spec.layers * (cards - 1) / cards
    return found | {"kernels": audit["kernels"], "host_syncs": audit["host_syncs"]}


def _whole_rows(model: Model, rows: int, length: int) -> dict[str, Any]:
    return _products(model, rows * length, 0, rows * length**2 / 2)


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
    forward = _whole_rows(model, 1, length)
    return 2 * forward["flops"] + (1 + _BACKWARD_ATTENTION) * forward["attention_flops"]


def _shape(accumulate: Call) -> tuple[int, int]:
    return accumulate.arguments[3].generated.shape


def _lengths(step: Step) -> list[int]:
    return [len(transcript.tokens) for transcript in step.transcripts]


def _named(step: Step, name: str) -> list[Call]:
    return [call for call in step.calls if call.program.name == name]
