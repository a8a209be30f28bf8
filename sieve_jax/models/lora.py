"""Low-rank adapters. They stay float32 and apart from the base weights, also while sampling:
merged into bfloat16, a step of 5e-7 would be rounded away."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, ArrayLike, Float, UInt32

from sieve_jax.models.layers import keep_for_backward, project
from sieve_jax.models.spec import DecoderSpec

__all__ = ["Adapters", "new_adapters", "projection_shapes"]


class Lora(nnx.Module):
    """The adapter of one projection, in every layer."""

    def __init__(
        self,
        a: Float[ArrayLike, "L R I"],
        b: Float[ArrayLike, "L O R"],
        alpha: float,
        dropout: float,
    ) -> None:
        self.a: nnx.LoRAParam[Any] = nnx.LoRAParam(a)
        self.b: nnx.LoRAParam[Any] = nnx.LoRAParam(b)
        self.alpha, self.dropout = alpha, dropout

    def with_dropout(self, dropout: float) -> "Lora":
        return Lora(self.a.get_value(), self.b.get_value(), self.alpha, dropout)

    def __call__(self, x: Float[Array, "B T I"], seeds: UInt32[Array, " B"] | None) -> Array:
        """What to add to the projection of `x`. Without `seeds` there is no dropout."""
        a, b = self.a.get_value(), self.b.get_value()
        scale = self.alpha / a.shape[0]
        if seeds is not None and self.dropout:
            x = jnp.where(_survives(seeds, x.shape[1:], self.dropout), x, 0)
            scale /= 1 - self.dropout
        return project(keep_for_backward((scale * project(x, a)).astype(x.dtype)), b).astype(
            x.dtype
        )


Adapters = dict[str, Lora]


def projection_shapes(spec: DecoderSpec) -> dict[str, tuple[int, int]]:
    """The inputs and outputs of the seven projections of a layer."""
    queries, keys = spec.heads * spec.head_size, spec.kv_heads * spec.head_size
    return {
        "q_proj": (spec.width, queries),
        "k_proj": (spec.width, keys),
        "v_proj": (spec.width, keys),
        "o_proj": (queries, spec.width),
        "gate_proj": (spec.width, spec.mlp),
        "up_proj": (spec.width, spec.mlp),
        "down_proj": (spec.mlp, spec.width),
    }


def new_adapters(spec: DecoderSpec, seed: int, rank: int, alpha: float, dropout: float) -> Adapters:
    """Adapters that change nothing yet, initialised as PEFT does."""
    rng = np.random.default_rng(seed)
    adapters = {}
    for name, (inputs, outputs) in projection_shapes(spec).items():
        a = rng.uniform(-1, 1, (spec.layers, rank, inputs)) / np.sqrt(inputs)
        b = np.zeros((spec.layers, outputs, rank), np.float32)
        adapters[name] = Lora(a.astype(np.float32), b, alpha, dropout)
    return adapters


def scramble(x: UInt32[Array, "..."]) -> UInt32[Array, "..."]:
    """MurmurHash3's finaliser: neighbouring integers give unrelated bits."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def _survives(seeds: UInt32[Array, " B"], shape: tuple[int, ...], rate: float) -> Array:
    # A hash of (row, token, feature) is far cheaper than `jax.random`, and gives a row the same
    # mask whatever its padding, neighbours or device.
    index = jnp.arange(np.prod(shape), dtype=jnp.uint32).reshape(shape)
    return scramble(scramble(index) ^ seeds[:, None, None]) >= np.uint32(rate * 2**32)
