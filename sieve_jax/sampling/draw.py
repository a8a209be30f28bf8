"""Turns a distribution and one uniform number into a token."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

__all__: list[str] = []


def draw(
    probs: Float[Array, "B V"], top_p: Float[Array, " B"] | None, uniform: Float[Array, " B"]
) -> Int[Array, " B"]:
    """Samples each row's nucleus, or all of it, by inverting its distribution function."""
    probs = probs if top_p is None else _nucleus(probs, top_p)
    # Rounding may lift a running sum at a token of probability 0, which must never be drawn.
    reached = jnp.where(probs > 0, jnp.cumsum(probs, axis=-1), -1)
    return (reached >= uniform[:, None] * reached.max(-1, keepdims=True)).argmax(-1)


def _nucleus(probs: Array, top_p: Array) -> Array:
    """Keeps the fewest likeliest tokens that hold `top_p` of the mass.

    Positive floats order as their bits do, so the cut is found a bit at a time, without a sort.
    """
    bits = probs.view(jnp.int32)

    def try_bit(step: Array, cut: Array) -> Array:
        raised = cut | (1 << (29 - step))
        mass = jnp.where(bits >= raised[:, None], probs, 0).sum(-1)
        return jnp.where((mass >= top_p) & (top_p < 1), raised, cut)

    cut = jax.lax.fori_loop(0, 30, try_bit, jnp.zeros(len(probs), jnp.int32))
    return jnp.where(bits >= cut[:, None], probs, 0)
