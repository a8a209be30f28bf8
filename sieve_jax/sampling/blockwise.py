"""Attention over the cache, a page at a time in plain JAX: for CPUs, TPUs, and GPUs without cuDNN."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array

from sieve_jax.models.attention import attend_blocks, fold_heads, unfold_heads
from sieve_jax.models.buckets import power_bucket
from sieve_jax.models.layers import from_storage, storage_dtype
from sieve_jax.models.spec import DecoderSpec
from sieve_jax.parallel import sharding
from sieve_jax.sampling.cache import Cache, Segments
from sieve_jax.sampling.prefill_batches import BatchShape


@dataclasses.dataclass(frozen=True)
class BlockwiseAttention:
    """Its cache is [L, P, K, S, E], which the decoder carries through a scan over its layers."""

    def empty_cache(
        self, spec: DecoderSpec, pages: int, size: int, dtype: jnp.dtype, replica: Mesh
    ) -> Cache:
        shape = len(spec.attention_layers), pages, spec.kv_heads, size, spec.head_size
        stored = storage_dtype(dtype, sharding.platform(replica))
        placed = sharding.sharding_of("cache", shape, replica)
        return Cache(*(sharding.zeros(shape, stored, placed) for _ in Cache._fields))

    def decode_rows(self, count: int) -> int:
        """Padding attends too, so the last rollouts of a wave get a small batch."""
        return 2 if count <= 2 else power_bucket(count, 8)

    def prefill_shapes(self, rows: int, pages: int) -> list[BatchShape]:
        """Any row may be of another rollout, and the loop ends at the last page in use."""
        return [BatchShape(each, each, each, pages) for each in (rows, max(1, rows // 4))]

    def __call__(
        self, segments: Segments, q: Array, k: Array, v: Array, cache: Cache, layer: Any
    ) -> tuple[Array, Cache]:
        """With `segments` bound, a `decoder.Attend`: stores the new keys, then attends."""
        tokens, kv_heads, size = q.shape[1], k.shape[2], cache.keys.shape[3]
        page, place = segments.slots(tokens, size)
        keys, values = (
            pool.at[layer, page, :, place].set(new.view(pool.dtype))
            for pool, new in zip(cache, (k, v), strict=True)
        )

        def fetch(j: Array) -> tuple[Array, Array]:
            pages = segments.table[:, j]
            return from_storage(keys[layer, pages]), from_storage(values[layer, pages])

        real = jnp.arange(tokens) < segments.length[:, None]
        index = jnp.where(real, segments.start[:, None] + jnp.arange(tokens), 0)
        index = jnp.tile(index, (1, q.shape[2] // kv_heads))
        out, _ = attend_blocks(fold_heads(q, kv_heads), index, fetch, size)
        return unfold_heads(out, tokens), Cache(keys, values)
