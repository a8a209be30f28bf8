"""Which activations a backward pass keeps, and which it computes again."""

import functools
from typing import Any

from sieve_jax.models.lora import projection_shapes
from sieve_jax.models.spec import DecoderSpec

__all__ = ["BACKWARD_SHARE", "activations_kept", "backward_room", "kept_bytes"]

BACKWARD_SHARE = 0.52  # Of a device, at most. The update has the room that the KV cache leaves.
_AT_WORK = 5  # A layer that is being differentiated takes as much as this many keep.
_CPU_BYTES = 7 * 2**30
_KEEP_ALL_BYTES = 2**31


def backward_room(runtime: Any, limit: float | None) -> float | None:
    """The bytes that a backward pass may take on a device of `limit`. None is a CPU's default."""
    return runtime.backward_gb * 2**30 or (limit and BACKWARD_SHARE * limit)


def activations_kept(
    spec: DecoderSpec, tokens: int, given: float | None = None, size: int = 2, split: bool = False
) -> tuple[str, ...]:
    """The decoder's `keep` for a micro-batch, with `given` bytes of room, at `size` a number.

    As many of the last layers keep their products as there is room for. Devices that `split` the
    batch then keep what they have traded too, so as not to send it again.
    """
    room, cost = (given or _CPU_BYTES) / tokens, functools.partial(kept_bytes, spec, size=size)
    if not given and spec.layers * cost("all") <= _KEEP_ALL_BYTES / tokens:
        return ("all",) * spec.layers
    room -= _AT_WORK * cost("costly")
    trades = split and room > spec.layers * cost("costly")
    less, more = ("costly", "traded") if trades else ("inputs", "costly")
    fitting = (room - spec.layers * cost(less)) / (cost(more) - cost(less))
    count = int(min(max(fitting, 0), spec.layers))
    return (less,) * (spec.layers - count) + (more,) * count


def tokens_kept(spec: DecoderSpec, room: float | None, size: int) -> int:
    """The most tokens for which no product is computed again."""
    return int((room or _CPU_BYTES) / (spec.layers + _AT_WORK) / kept_bytes(spec, "costly", size))


def kept_bytes(spec: DecoderSpec, keep: str, size: int) -> int:
    """For a token in a layer."""
    outputs = sum(outputs for _, outputs in projection_shapes(spec).values())
    costly = outputs + 2 * spec.heads * spec.head_size
    return {
        "inputs": size * spec.width,
        "costly": size * costly,
        "traded": size * (costly + 2 * (spec.heads + spec.kv_heads) * spec.head_size),
        "all": 4 * 8 * outputs,
    }[keep]
