"""The work in a recorded step: what was needed, and what each call really does."""

import collections
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from engine.arithmetic import BACKWARD_ATTENTION, KEY_TILE, forward, gradient_flops
from engine.driver import Played
from engine.seconds import Work
from engine.stand_in_cards import Call
from sieve_jax.models.lora import projection_shapes
from sieve_jax.models.model import Model
from sieve_jax.sampling.cache import cache_bytes_a_token

_PHASES = {"decode": "rollout", "_next_token": "verify", "logps_of": "old_logps"}


class Step(NamedTuple):
    agent: Model
    verifier: Model
    played: Played
    calls: list[Call]

    def named(self, name: str) -> list[Call]:
        return [call for call in self.calls if call.program.name == name]


def typical_calls(step: Step) -> dict[str, Call]:
    """The largest of each kind."""
    return {
        "decode": max(step.named("decode"), key=lambda call: len(call.arguments[3].token)),
        "prefill": max(step.named("prefill"), key=lambda call: call.arguments[3].tokens.size),
        "update": max(step.named("accumulate"), key=lambda call: call.arguments[3].targets.size),
    }


def counts(step: Step) -> dict[str, float]:
    chats, decodes, prefills = step.played.chats, step.named("decode"), step.named("prefill")
    generated, lengths = sum(len(c.generated) for c in chats), [len(c.tokens) for c in chats]
    prefilled = sum(int(call.arguments[4].length.sum()) for call in prefills)
    cards = step.agent.mesh.shape["data"]
    busy: dict[int, np.ndarray] = collections.defaultdict(lambda: np.zeros(cards))
    for call in step.named("accumulate"):
        size = _size(*call.arguments[3][:2])
        busy[call.stretch][call.cards] += gradient_flops(step.agent, *size) / len(call.cards)
    whole = sum(gradient_flops(step.agent, length, length**2 / 2) for length in lengths)
    return {
        "tokens": sum(lengths),
        "generated": generated,
        "replies": sum(len(episode.replies) for episode in step.played.episodes),
        "prefilled": prefilled,
        "prefill_padding": sum(call.arguments[3].tokens.size for call in prefills) / prefilled,
        "passes_per_token": sum(call.decoded.row_passes for call in decodes) / generated,
        "keys_fetched": sum(c.fetched_keys for c in decodes)
        / sum(c.decoded.live_keys for c in decodes),
        "update_padding": sum(cards * each.max() for each in busy.values()) / whole,
    }


def works(step: Step, audits: dict[str, Any], frames: float) -> Iterator[Work]:
    """`audits` are of the `typical_calls`, and the rollout waits for so many `frames` to be resized.

    Programs that only copy a little are left out.
    """
    typical = typical_calls(step)
    phases = {c.stretch: _PHASES[c.program.name] for c in step.calls if c.program.name in _PHASES}
    cards, stretch = step.agent.mesh.shape["data"], typical["decode"].stretch
    yield from (Work("rollout", stretch, i, frames=frames / cards) for i in range(cards))
    for call in step.calls:
        match call.program.name:
            case "_run_tower":
                found = _tower(call)
            case "prefill":
                found = _prefill(step.agent, call, typical["prefill"], audits["prefill"])
            case "decode":
                found = _decode(step.agent, call, audits["decode"])
            case "_next_token":
                found = _whole_rows(step.verifier, call, *call.arguments[2:4])
            case "logps_of":
                found = _whole_rows(step.agent, call, *call.arguments[2][:2])
            case "accumulate":
                found = _update(step.agent, call, typical["update"], audits["update"])
            case _:
                continue
        for card in call.cards:
            yield Work(phases.get(call.stretch, "update"), call.stretch, card, **found)


def _tower(call: Call) -> dict[str, Any]:
    spec, (rows, patches, _) = call.arguments[0].spec, call.arguments[2].shape
    tokens = rows * patches * spec.layers
    return {
        "flops": tokens * 2 * spec.width * (4 * spec.width + 2 * spec.mlp),
        "attention_flops": tokens * 4 * patches * spec.width,
    }


def _prefill(model: Model, call: Call, audited: Call, audit: dict[str, int]) -> dict[str, Any]:
    def gathered(call: Call) -> int:
        segments = call.arguments[4]
        keys = len(segments.runs) * segments.table.shape[1] * model.runtime.page_tokens
        return keys * cache_bytes_a_token(model.spec.decoder, 2, 1)

    tokens, (_, start, count, *_) = call.arguments[3].tokens, call.arguments[4]
    pairs = tokens.shape[1] * int((start + count + KEY_TILE)[count > 0].sum())
    others = (
        (audit["moved_bytes"] - gathered(audited)) * tokens.size / audited.arguments[3].tokens.size
    )
    # Only the cache is wanted, so the compiler drops the last layer after its q, k and v.
    spec, whole = model.spec.decoder, forward(model, tokens.size, 0, pairs)
    sizes = {name: math.prod(shape) for name, shape in projection_shapes(spec).items()}
    dropped = 1 - sum(sizes[f"{each}_proj"] for each in "qkv") / sum(sizes.values())
    return {name: x * (1 - dropped / spec.layers) for name, x in whole.items()} | {
        "other_bytes": 2 * (others + gathered(call)),
        "kernels": audit["kernels"],
        "host_syncs": audit["host_syncs"],
    }


def _decode(model: Model, call: Call, audit: dict[str, int]) -> dict[str, Any]:
    passes, keys, width = call.decoded.passes, call.fetched_keys, call.arguments[-1]
    tokens = passes * width * len(call.arguments[3].token)
    return forward(model, tokens, tokens, keys * width, passes) | {
        "key_bytes": keys * cache_bytes_a_token(model.spec.decoder, 2, 1),
        "other_bytes": 2 * passes * audit["moved_bytes"],
        "kernels": passes * audit["kernels"],
        "host_syncs": passes * (1 + audit["host_syncs"]),
    }


def _update(model: Model, call: Call, audited: Call, audit: dict[str, int]) -> dict[str, Any]:
    found, keep = _whole_rows(model, call, *call.arguments[3][:2]), call.arguments[-1].keep
    again = keep.count("inputs") / len(keep)
    found["flops"] *= 2 + again
    found["attention_flops"] *= 1 + again + BACKWARD_ATTENTION
    assert audit["traded_bytes"] or len(call.cards) == 1
    # The largest batch keeps least, so no other trades more for each token.
    share = call.arguments[3].targets.size / audited.arguments[3].targets.size
    found["link_bytes"] = audit["traded_bytes"] * share * (1 - 1 / len(call.cards))
    return found | {"kernels": audit["kernels"], "host_syncs": audit["host_syncs"]}


def _whole_rows(model: Model, call: Call, inputs: Any, layout: Any) -> dict[str, Any]:
    """A card's part. Cards that split a batch trade its queries, keys, values and results."""
    (tokens, pairs), spec, cards = _size(inputs, layout), model.spec.decoder, len(call.cards)
    traded = 2 * 2 * (spec.heads + spec.kv_heads) * spec.head_size * spec.layers
    link_bytes = traded * tokens / cards * (cards - 1) / cards
    return forward(model, tokens / cards, 0, pairs / cards) | {"link_bytes": link_bytes}


def _size(inputs: Any, layout: Any) -> tuple[int, float]:
    """A batch's tokens, and the pairs of a query and a key that it attends over."""
    tokens, rows = inputs.tokens.size, len(layout.lengths)
    lengths = np.full(rows, tokens // rows) if layout.source is None else layout.lengths
    return tokens, float((lengths.astype(float) ** 2).sum() / 2)
