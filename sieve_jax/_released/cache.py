"""Frozen: `models.cache`, whose pages several rollouts could share."""

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Int

from sieve_jax.models.attention import attend_blocks, fold_heads, unfold_heads
from sieve_jax.models.layers import from_storage, storage_dtype
from sieve_jax.models.spec import DecoderSpec
from sieve_jax.parallel import sharding
from sieve_jax.sampling.cache import SCRAP_PAGE, Cache, copy_page

__all__ = [
    "SCRAP_PAGE",
    "Cache",
    "PagePool",
    "attend_cached",
    "cache_shape",
    "copy_page",
    "empty_cache",
]


def cache_shape(
    spec: DecoderSpec, pages: int, page_tokens: int, dtype: jnp.dtype, replica: Mesh
) -> jax.ShapeDtypeStruct:
    """The shape, dtype and placement of the keys, and of the values."""
    shape = (spec.layers, pages, spec.kv_heads, page_tokens, spec.head_size)
    stored = storage_dtype(dtype, sharding.platform(replica))
    return jax.ShapeDtypeStruct(
        shape, stored, sharding=sharding.sharding_of("cache", shape, replica)
    )


def empty_cache(like: jax.ShapeDtypeStruct) -> Cache:
    return Cache(*(jnp.zeros(like.shape, like.dtype, device=like.sharding) for _ in range(2)))


def attend_cached(
    table: Int[Array, "B N"],
    index: Int[Array, "B T"],
    q: Array,
    k: Array,
    v: Array,
    cache: Cache,
    layer: Array,
) -> tuple[Array, Cache]:
    """With `table` and `index` bound, a `decoder.Attend`: stores the new keys, then attends.

    `index` is each token's place in its rollout, or -1 for padding. All keys are stored before
    any query attends, so several rows may be consecutive parts of one rollout.
    """
    page_tokens, kv_heads = cache.keys.shape[3], k.shape[2]
    place = jnp.maximum(index, 0)
    page = jnp.where(index < 0, SCRAP_PAGE, jnp.take_along_axis(table, place // page_tokens, 1))
    keys, values = (
        pool.at[layer, page, :, place % page_tokens].set(new.view(pool.dtype))
        for pool, new in zip(cache, (k, v), strict=True)
    )

    def fetch(j: Array) -> tuple[Array, Array]:
        return from_storage(keys[layer, table[:, j]]), from_storage(values[layer, table[:, j]])

    query_index = jnp.tile(place, (1, q.shape[2] // kv_heads))
    out, _ = attend_blocks(fold_heads(q, kv_heads), query_index, fetch, page_tokens)
    return unfold_heads(out, q.shape[1]), Cache(keys, values)


class PagePool:
    """The host's count of how many rollouts use each page."""

    def __init__(self, pages: int) -> None:
        self._free = list(range(pages - 1, SCRAP_PAGE, -1))
        self._users = [0] * pages

    @property
    def free(self) -> int:
        return len(self._free)

    def take(self, count: int) -> list[int]:
        return self.share([self._free.pop() for _ in range(count)])

    def share(self, pages: list[int]) -> list[int]:
        for page in pages:
            self._users[page] += 1
        return list(pages)

    def release(self, pages: list[int]) -> None:
        for page in pages:
            self._users[page] -= 1
            if not self._users[page]:
                self._free.append(page)
