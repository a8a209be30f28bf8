"""The pieces that the decoder and the towers share.

A module is born with shapes only, and `weights.py` fills it. `stack` gives each parameter a
leading axis of layers to scan over.
"""

from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike
from jaxtyping import Array, Float

__all__ = ["LayerNorm", "Linear", "einsum", "from_storage", "storage_dtype"]

Stack = tuple[int, ...]
Rotation = tuple[Array, Array]  # Cosines and sines.
_CPU = Path("/proc/cpuinfo")
_LACKS_BFLOAT16 = _CPU.exists() and "bf16" not in _CPU.read_text()


def placeholder(*shape: int) -> nnx.Param[Any]:
    return nnx.Param(jax.ShapeDtypeStruct(shape, jnp.float32))


def storage_dtype(dtype: DTypeLike, platform: str) -> jnp.dtype:
    """What a large array of `dtype` is kept as.

    To slice or update a bfloat16 array, XLA's CPU compiler converts all of it to float32 and
    back. It leaves the same bits alone if they are called integers.
    """
    return jnp.dtype(jnp.uint16 if platform == "cpu" and dtype == jnp.bfloat16 else dtype)


def from_storage(x: Array) -> Array:
    return x.view(jnp.bfloat16) if x.dtype == jnp.uint16 else x


def narrow(x: Array, dtype: DTypeLike) -> Array:
    """`x.astype(dtype)` for float32 that needs no gradient, with halves rounded away from zero.

    XLA's CPU compiler makes bfloat16 in a slow pass of its own. On integers it fuses the rounding.
    """
    if storage_dtype(dtype, jax.default_backend()) == dtype:
        return x.astype(dtype)
    return from_storage(((x.view(jnp.uint32) + 0x8000) >> 16).astype(jnp.uint16))


@jax.custom_jvp
def keep_for_backward(x: Array) -> Array:
    """Marks an activation that the backward pass keeps, memory permitting, rather than recompute."""
    return keep_residual(x)


def keep_residual(x: Array) -> Array:
    """`keep_for_backward` for a custom VJP's forward half, which is never differentiated."""
    stored = x.view(storage_dtype(x.dtype, jax.default_backend()))
    return from_storage(checkpoint_name(stored, "costly"))


# What is kept may be integers, which have no gradient, so the tangent goes around it.
keep_for_backward.defjvp(lambda primals, tangents: (keep_residual(primals[0]), tangents[0]))


def einsum(subscripts: str, a: Array, b: Array) -> Array:
    """A product that is summed and returned in float32, which is also the CPU's fast path.

    A CPU without instructions for bfloat16 multiplies half as fast again in float32, unless one
    operand is so much the larger that widening it is most of the work. Widened operands have no
    gradient, so callers write their own backward pass.
    """
    emulated = _LACKS_BFLOAT16 and jax.default_backend() == "cpu"
    alike = max(a.size, b.size) <= 16 * min(a.size, b.size)
    if emulated and alike and a.dtype == b.dtype == jnp.bfloat16:
        a, b = ((x.view(jnp.uint16).astype(jnp.uint32) << 16).view(jnp.float32) for x in (a, b))
    return jnp.einsum(subscripts, a, b, preferred_element_type=jnp.float32)


def project(x: Float[Array, "... I"], weight: Float[Array, "O I"]) -> Float[Array, "... O"]:
    """`x @ weight.T`, summed in float32, for a caller that will round it to x's dtype.

    An accelerator rounds as it multiplies. A CPU is much faster if it returns float32.
    """
    if jax.default_backend() == "cpu":
        return wide_product(x, weight)
    return jnp.einsum("...i,oi->...o", x, weight.astype(x.dtype))


@jax.custom_vjp
def wide_product(x: Array, weight: Array) -> Array:
    """`x @ weight.T` in float32. Unlike plain `einsum`, its backward pass stays in x's dtype."""
    return einsum("...i,oi->...o", x, weight.astype(x.dtype))


def _wide_backward(saved: tuple[Array, Array], grad: Array) -> tuple[Array, Array]:
    x, weight = saved
    grad = grad.astype(x.dtype)
    # One operand of this product has to be transposed, so it is the narrower.
    outputs, inputs = weight.shape
    d_weight = _outer_sum(grad, x) if outputs <= inputs else _outer_sum(x, grad).T
    d_x = einsum("...o,oi->...i", grad, weight.astype(x.dtype))
    return d_x.astype(x.dtype), d_weight.astype(weight.dtype)


def _outer_sum(a: Float[Array, "... I"], b: Float[Array, "... J"]) -> Float[Array, "I J"]:
    across = jax.lax.optimization_barrier(a.reshape(-1, a.shape[-1]).T)
    return jax.lax.optimization_barrier(einsum("it,tj->ij", across, b.reshape(-1, b.shape[-1])))


wide_product.defvjp(lambda x, weight: (wide_product(x, weight), (x, weight)), _wide_backward)


def rotation(angles: Float[Array, "B T E/2"]) -> Rotation:
    """Worked out once for all layers and heads."""
    return jnp.cos(angles)[:, :, None], jnp.sin(angles)[:, :, None]


def rotate(x: Float[Array, "B T H E"], by: Rotation) -> Array:
    """Rotary position embedding, pairing the two halves of as much of each head as `by` covers."""
    cos, sin = by
    if (size := 2 * cos.shape[-1]) < x.shape[-1]:
        return jnp.concatenate([rotate(x[..., :size], by), x[..., size:]], axis=-1)
    first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    turned = jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
    return turned.astype(x.dtype)


class Linear(nnx.Module):
    """Its weight is [outputs, inputs], as checkpoints store it."""

    def __init__(self, inputs: int, outputs: int, stack: Stack = (), bias: bool = True) -> None:
        self.weight = placeholder(*stack, outputs, inputs)
        self.bias = placeholder(*stack, outputs) if bias else None

    def __call__(self, x: Array) -> Array:
        y = project(x, from_storage(self.weight.get_value()))
        if self.bias is not None:
            y += from_storage(self.bias.get_value())
        return y.astype(x.dtype)


class Embedding(nnx.Module):
    def __init__(self, rows: int, width: int) -> None:
        self.weight = placeholder(rows, width)

    def __call__(self, ids: Array) -> Array:
        return from_storage(self.weight.get_value()[ids])


class RMSNorm(nnx.Module):
    """If `centred`, it scales by one more than its weight."""

    def __init__(self, width: int, eps: float, stack: Stack = (), centred: bool = False) -> None:
        self.weight = placeholder(*stack, width)
        self.eps, self.centred = eps, centred

    def __call__(self, x: Array) -> Array:
        y = x.astype(jnp.float32)
        y *= jax.lax.rsqrt(jnp.square(y).mean(-1, keepdims=True) + self.eps)
        weight = from_storage(self.weight.get_value())
        return (y * (1 + weight.astype(jnp.float32) if self.centred else weight)).astype(x.dtype)


class LayerNorm(nnx.Module):
    def __init__(self, width: int, eps: float, stack: Stack = ()) -> None:
        self.weight = placeholder(*stack, width)
        self.bias = placeholder(*stack, width)
        self.eps = eps

    def __call__(self, x: Array) -> Array:
        y = x.astype(jnp.float32)
        y = jax.nn.standardize(y, variance=y.var(-1, keepdims=True), epsilon=self.eps)
        y = y * from_storage(self.weight.get_value()) + from_storage(self.bias.get_value())
        return y.astype(x.dtype)
