"""Chooses how the sampler attends over its cache, and checks a vendor's kernel before it is used."""

import dataclasses
import functools
import threading
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array

from sieve_jax.models.kernels import checked_kernel, relative_error
from sieve_jax.models.model import Model
from sieve_jax.models.spec import DecoderSpec
from sieve_jax.parallel import sharding
from sieve_jax.sampling.blockwise import BlockwiseAttention
from sieve_jax.sampling.cache import Segments
from sieve_jax.sampling.fused import FusedAttention
from sieve_jax.sampling.kernels import KERNELS

CachedAttention = BlockwiseAttention | FusedAttention

_CHECKING = threading.Lock()  # Replicas start together, and one check serves them all.


def cached_attention(kernel: str, replica: Mesh) -> CachedAttention:
    return (
        FusedAttention(replica.abstract_mesh, kernel) if kernel in KERNELS else BlockwiseAttention()
    )


def sampling_kernel(model: Model) -> str:
    """The model's kernel, if that serves the cache too and agrees with blockwise attention there."""
    if model.kernel not in KERNELS:
        return "blockwise"
    runtime, replica = model.runtime, sharding.replicas(model.mesh)[0]
    shape = model.spec.decoder, model.images.dtype, runtime.page_tokens, 1 + runtime.draft_tokens
    with _CHECKING:
        return _checked(runtime.attention, model.kernel, replica, *shape)


@functools.cache
def _checked(wanted: str, kernel: str, *setting: Any) -> str:
    return checked_kernel(wanted, kernel, lambda: cached_attention_error(kernel, *setting))


def cached_attention_error(
    kernel: str, replica: Mesh, spec: DecoderSpec, dtype: jnp.dtype, page: int, width: int
) -> float:
    """A kernel's relative difference from blockwise, over a prefill and a pass of `width` tokens.

    Between them they have rows without history, partly filled pages, free pages and padding.
    """
    array: Any = functools.partial(np.array, dtype=np.int32)
    table, half = array([[4, 2], [4, 2], [4, 2], [1, 0], [0, 0]]), page // 2
    runs = array([[0, 1], [2, -1], [3, -1], [-1, -1]])
    prefill = Segments(table, array([0, half, page, 0, 0]), array([half, half, 3, 5, 0]), runs)
    decode = Segments(table[2:], array([page + 3, 5, 0]), array([min(width, half), 1, 0]))
    rng = np.random.default_rng(0)

    def qkv(*shape: int) -> list[np.ndarray]:
        heads = spec.heads, spec.kv_heads, spec.kv_heads
        return [rng.normal(size=(*shape, each, spec.head_size)).astype(dtype) for each in heads]

    calls = [(prefill, qkv(5, half)), (decode, qkv(3, width))]

    def results(name: str) -> list[Array]:
        attention = cached_attention(name, replica)
        one_layer = dataclasses.replace(spec, layers=1, delta=None)
        cache = attention.empty_cache(one_layer, 6, page, dtype, replica)
        return _attend_in_turn(attention, cache[0] if isinstance(cache, list) else cache, calls)

    return relative_error(results, kernel)


@functools.partial(jax.jit, static_argnames="attention")
def _attend_in_turn(attention: CachedAttention, cache: Any, calls: Any) -> list[Array]:
    found = []
    for segments, (q, k, v) in calls:
        out, cache = attention(segments, q, k, v, cache, 0)
        real = jnp.arange(out.shape[1]) < segments.length[:, None]
        found.append(jnp.where(real[..., None, None], out, 0))
    return found
