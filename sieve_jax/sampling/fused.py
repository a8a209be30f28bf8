"""Attention over the cache through a fused kernel: the GPU's path, with no loop and no branch.

The kernel knows nothing of pages, and its causal mask is aligned top left. So new tokens attend to
each other in one call and to their history in another, and the results are merged.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, Float

from sieve_jax.models.buckets import power_bucket
from sieve_jax.models.spec import DecoderSpec
from sieve_jax.parallel import sharding
from sieve_jax.sampling.cache import SCRAP_PAGE, Cache, Segments
from sieve_jax.sampling.kernels import KERNELS, Attended, RaggedKernel
from sieve_jax.sampling.prefill_batches import BatchShape

__all__: list[str] = []

_LEAST_HISTORY_PAGES = 8  # Gathering so many costs little, and each width is a compile.


@dataclasses.dataclass(frozen=True)
class FusedAttention:
    """Its cache has a [P, S, K, E] array for each layer: a slice of a stack would be copied."""

    replica: Mesh
    kernel: str

    def empty_cache(
        self, spec: DecoderSpec, pages: int, size: int, dtype: jnp.dtype
    ) -> list[Cache]:
        shape = pages, size, spec.kv_heads, spec.head_size
        placed = sharding.sharding_of("cache", shape, self.replica)
        zeros = functools.partial(sharding.zeros, shape, dtype, placed)
        return [Cache(zeros(), zeros()) for _ in range(spec.layers)]

    def decode_rows(self, count: int) -> int:
        """A GPU multiplies this many rows in the time that it takes to read the weights."""
        return power_bucket(count, 16)

    def prefill_shapes(self, rows: int) -> list[BatchShape]:
        """The largest first. A history is gathered for every run, so there are few."""
        quarter = max(1, rows // 4)
        return [BatchShape(rows, 8, run_rows=quarter), BatchShape(quarter, 4, run_rows=quarter)]

    def prefill_pages(self, used: int, most: int) -> int:
        return min(power_bucket(used, _LEAST_HISTORY_PAGES), most)

    def __call__(
        self, segments: Segments, q: Array, k: Array, v: Array, cache: Cache, layer: Any
    ) -> tuple[Array, Cache]:
        """With `segments` bound, a `decoder.Attend`: stores the new keys, then attends."""
        heads = PartitionSpec(None, None, sharding.model_axis(self.replica, k.shape[2]))
        return jax.shard_map(
            functools.partial(_attend, KERNELS[self.kernel]),
            mesh=self.replica,
            in_specs=(PartitionSpec(), heads, heads, heads, heads),
            out_specs=heads,
            check_vma=False,
        )(segments, q, k, v, cache)


def _attend(
    kernel: RaggedKernel, segments: Segments, q: Array, k: Array, v: Array, cache: Cache
) -> tuple[Array, Cache]:
    slots = segments.slots(q.shape[1], cache.keys.shape[1])
    cache = Cache(cache.keys.at[slots].set(k), cache.values.at[slots].set(v))
    attend = _decode if segments.runs is None else _prefill
    return attend(kernel, segments, q, k, v, cache).astype(q.dtype), cache


def _decode(
    kernel: RaggedKernel, segments: Segments, q: Array, k: Array, v: Array, cache: Cache
) -> Array:
    """Reads the pool in place. Each page is a row for the kernel, with its owner's queries.

    A page that is free, or whose owner has ended its reply, has a length of 0 and is not read.
    """
    (rows, tokens, heads, _), (pages, size, kv_heads, _) = q.shape, cache.keys.shape
    table, start, count, _ = segments
    filled = jnp.clip(start[:, None] - size * jnp.arange(table.shape[1]), 0, size)
    filled = jnp.where(count[:, None] > 0, filled, 0)
    table = jnp.where(filled > 0, table, SCRAP_PAGE)
    lengths = jnp.zeros(pages, jnp.int32).at[table].max(filled)
    owners = jnp.zeros(pages, jnp.int32).at[table].max(jnp.arange(rows)[:, None])

    # The heads that share keys become further queries, so that those keys are read once.
    def fold(x: Array) -> Array:
        x = x.reshape(rows, tokens, kv_heads, heads // kv_heads, *x.shape[3:]).swapaxes(2, 3)
        return x.reshape(rows, -1, kv_heads, *x.shape[4:])

    def unfold(x: Array) -> Array:
        x = x.reshape(rows, tokens, -1, kv_heads, *x.shape[3:]).swapaxes(2, 3)
        return x.reshape(rows, tokens, heads, *x.shape[4:])

    asking = fold(q)[owners]
    by_page = kernel(asking, *cache, jnp.where(lengths > 0, asking.shape[1], 0), lengths, False)
    history = _merge(Attended(*(x[table] for x in by_page)), (filled > 0)[..., None, None])
    return _with_own(kernel, Attended(*map(unfold, history)), start, count, q, k, v)


def _prefill(
    kernel: RaggedKernel, segments: Segments, q: Array, k: Array, v: Array, cache: Cache
) -> Array:
    """Joins the rows of each run, and gathers its history once."""
    assert segments.runs is not None
    runs, shape = segments.runs, q.shape

    def joined(x: Array, index: Array) -> Array:
        return x[index].reshape(len(runs), -1, *x.shape[2:])

    count = jnp.where(runs >= 0, segments.length[runs], 0).sum(1)
    start = jnp.where(count > 0, segments.start[runs[:, 0]], 0)
    q, k, v = (joined(x, runs) for x in (q, k, v))
    keys, values = (joined(pool, segments.table[runs[:, 0]]) for pool in cache)
    history = kernel(q, keys, values, jnp.where(start > 0, count, 0), start, False)
    out = _with_own(kernel, history, start, count, q, k, v)
    places = (runs.reshape(-1) == jnp.arange(shape[0])[:, None]).argmax(1)
    return out.reshape(-1, *shape[1:])[places]


def _with_own(
    kernel: RaggedKernel, history: Attended, start: Array, count: Array, *qkv: Array
) -> Array:
    """Adds the new tokens' attention to each other. Padding comes out as zeros."""
    tokens = qkv[0].shape[1]
    # cuDNN asks that a lone query have no causal mask.
    own = kernel(*qkv, count, count, tokens > 1)
    real = jnp.arange(tokens) < count[:, None]
    there = jnp.stack([real & (start[:, None] > 0), real], 1)[..., None]
    both = (jnp.stack(pair, 1) for pair in zip(history, own, strict=True))
    return _merge(Attended(*both), there).out


def _merge(parts: Attended, there: Array) -> Attended:
    """Attention over all keys, from its parts along axis 1. Those not `there` may hold anything."""
    log_mass: Float[Array, "B parts T H"] = jnp.where(there, parts.log_mass, -1e30)
    peak = log_mass.max(1, keepdims=True)
    mass = jnp.exp(log_mass - peak)
    total = mass.sum(1, keepdims=True)
    out = jnp.where(there[..., None], parts.out * (mass / total)[..., None], 0).sum(1)
    return Attended(out, (peak + jnp.log(total))[:, 0])
