"""Which activations a backward pass keeps, and which it computes again."""

from sieve_jax.models.lora import projection_shapes
from sieve_jax.models.spec import DecoderSpec

__all__ = ["activations_kept", "kept_bytes"]

_SHARE = 0.4  # Of a device. The update has the room that the KV cache leaves.
_CPU_BYTES = 6 * 2**30
_KEEP_ALL_BYTES = 2**31


def activations_kept(
    spec: DecoderSpec, tokens: int, limit: float | None = None, size: int = 2
) -> str:
    """The decoder's `keep` for a micro-batch, on a device of `limit` bytes, at `size` a number."""
    room = _SHARE * limit if limit else _CPU_BYTES
    for keep, most in (("all", min(room, _KEEP_ALL_BYTES)), ("costly", room)):
        if tokens * spec.layers * kept_bytes(spec, keep, size) <= most:
            return keep
    return "inputs"


def kept_bytes(spec: DecoderSpec, keep: str, size: int) -> int:
    """For a token in a layer."""
    outputs = sum(outputs for _, outputs in projection_shapes(spec).values())
    return {
        "inputs": size * spec.width,
        "costly": size * (outputs + spec.width + spec.heads * spec.head_size),
        "all": 4 * 8 * outputs,
    }[keep]
