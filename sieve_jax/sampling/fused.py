"""Attention over the cache through a fused kernel: the GPU's path, with no loop and no branch.

The kernel knows nothing of pages, and its causal mask is aligned top left. So new tokens attend to
their history in one call and to each other apart from it, and the results are merged.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, Mesh, PartitionSpec
from jaxtyping import Array

from sieve_jax.models.buckets import power_bucket
from sieve_jax.models.spec import DecoderSpec
from sieve_jax.parallel import sharding
from sieve_jax.sampling.cache import SCRAP_PAGE, Cache, Segments
from sieve_jax.sampling.kernels import KERNELS, RaggedKernel
from sieve_jax.sampling.prefill_batches import BatchShape


@dataclasses.dataclass(frozen=True)
class FusedAttention:
    """Its cache has a [P, S, K, E] array for each layer: a slice of a stack would be copied."""

    mesh: AbstractMesh  # A replica's.
    kernel: str

    def empty_cache(
        self, spec: DecoderSpec, pages: int, size: int, dtype: jnp.dtype, replica: Mesh
    ) -> list[Cache]:
        shape = pages, size, spec.kv_heads, spec.head_size
        placed = sharding.sharding_of("cache", shape, replica)
        zeros = functools.partial(sharding.zeros, shape, dtype, placed)
        return [Cache(zeros(), zeros()) for _ in spec.attention_layers]

    def decode_rows(self, count: int) -> int:
        """A GPU multiplies this many rows in the time that it takes to read the weights."""
        return power_bucket(count, 16)

    def prefill_shapes(self, rows: int, pages: int) -> list[BatchShape]:
        """A history of so many pages is gathered for every run, so long ones get few runs.

        The last shape has one run, so it cuts a prompt alike whatever else is waiting.
        """
        large, middle, small = (max(1, rows * share // 16) for share in (12, 6, 3))
        half, short = max(1, rows // 2), max(1, pages // 4)
        return [
            BatchShape(large, 6, max(1, rows // 4), short),
            BatchShape(middle, 4, max(1, rows // 4), short),
            BatchShape(small, 2, small, short),
            BatchShape(half, 2, half, pages),
            BatchShape(small, 1, small, pages),
        ]

    def __call__(
        self, segments: Segments, q: Array, k: Array, v: Array, cache: Cache, layer: Any
    ) -> tuple[Array, Cache]:
        """With `segments` bound, a `decoder.Attend`: stores the new keys, then attends."""
        heads = PartitionSpec(None, None, sharding.model_axis(self.mesh, k.shape[2]))
        return jax.shard_map(
            functools.partial(_attend, KERNELS[self.kernel]),
            mesh=self.mesh,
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
    table, start, count = segments[:3]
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

    # Each page of a row is one part of its result. So is each new token: they are so few that a
    # kernel's start would take longer than attending to them.
    keys, values = (x.astype(jnp.float32)[:, :, None] for x in (k, v))
    scores = (fold(q)[:, None] * keys).sum(-1) * q.shape[-1] ** -0.5
    query = jnp.arange(scores.shape[2]) // (heads // kv_heads)
    seen, there = (jnp.arange(tokens)[:, None] <= query)[..., None], (filled > 0)[..., None, None]
    masses = jnp.where(seen, scores, -1e30), jnp.where(there, by_page.log_mass[table], -1e30)
    log_mass = jnp.concatenate(masses, 1)[..., None]
    weights = jnp.exp(log_mass - log_mass.max(1, keepdims=True))
    own = jnp.broadcast_to(values, (*scores.shape, q.shape[-1]))
    parts = jnp.concatenate([own, jnp.where(there[..., None], by_page.out[table], 0)], 1)
    # In this form XLA sums the parts as it gathers them, and stores none.
    return unfold((weights * parts).sum(1) / weights.sum(1))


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
    own = kernel(q, k, v, count, count, True)
    # Where a part is not there, it may hold anything.
    real = (jnp.arange(q.shape[1]) < count[:, None])[..., None]
    there = real & (start[:, None, None] > 0)
    share = jnp.where(there, jax.nn.sigmoid(history.log_mass - own.log_mass), 0)[..., None]
    out = (1 - share) * own.out + jnp.where(there[..., None], share * history.out, 0)
    out = jnp.where(real[..., None], out, 0).astype(q.dtype)
    places = (runs.reshape(-1) == jnp.arange(shape[0])[:, None]).argmax(1)
    return out.reshape(-1, *shape[1:])[places]
