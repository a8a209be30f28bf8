"""Frozen: `stages.batches`, whose micro-batches spanned the whole mesh."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from sieve_jax.models.buckets import length_bucket
from sieve_jax.models.model import Model, Span
from sieve_jax.models.scoring import rows_at_once
from sieve_jax.parallel import hosts, sharding
from sieve_jax.training.batches import Batch, Row

__all__ = ["Batch", "Row", "micro_batches"]


def micro_batches(
    model: Model, rows: Sequence[Row], most_rows: int
) -> Iterator[tuple[dict[int, int], Batch]]:
    """Batches of rows of like length, each with the place in it of this process's rows.

    All processes step through the same shapes; one that runs out of rows sends padding.
    """
    waiting = sorted(range(len(rows)), key=lambda index: -len(rows[index].transcript.tokens))
    mine = [len(rows[index].transcript.tokens) for index in waiting]
    lengths, names = zip(*hosts.gather([mine, list(rows[0].extras) if rows else []]), strict=True)
    local, most = len(sharding.replicas(model.mesh)), -(-most_rows // model.mesh.shape["data"])
    done = 0
    while longest := max(max(each[done:], default=0) for each in lengths):
        length = length_bucket(longest)
        count = rows_at_once(length, model.runtime.micro_batch_tokens, most)
        chosen = waiting[done : done + local * count]
        shares = [[rows[index] for index in chosen[shard::local]] for shard in range(local)]

        def build(replica: Mesh, own: list[list[Row]], shape: Any = (count, length)) -> list[Batch]:
            return [_block(model, own[0], shape, max(names, key=len), replica)]

        blocks = sharding.map_replicas(build, shares, model.mesh)
        places = {index: at % local * count + at // local for at, index in enumerate(chosen)}
        yield places, from_replicas(blocks, model.mesh)
        done += local * count


def _block(
    model: Model, rows: list[Row], shape: tuple[int, int], extras: list[str], replica: Mesh
) -> Any:
    """One data shard's part of a batch, on the host."""
    count, length = shape
    spans = [Span(row.transcript.tokens, 0, len(row.transcript.tokens)) for row in rows]
    generated, weight = np.zeros(shape, bool), np.zeros(count, np.float32)
    seed, columns = (
        np.zeros(count, np.uint32),
        {name: np.zeros(shape, np.float32) for name in extras},
    )
    for at, row in enumerate(rows):
        generated[at, row.transcript.generated], weight[at] = True, row.weight
        seed[at] = np.random.SeedSequence(row.seed).generate_state(1)[0]
        for name, column in columns.items():
            column[at, row.transcript.generated] = row.extras[name]
    inputs = model.inputs(spans, count, length, replica)
    return Batch._make((inputs, generated, weight, seed, columns))


def from_replicas(blocks: Sequence[Any], mesh: Mesh) -> Any:
    """A batch that is sharded by row, from one tree of host arrays for each local replica."""

    def join(*parts: np.ndarray) -> jax.Array:
        pairs = zip(parts, sharding.replicas(mesh), strict=True)
        shards = [jax.device_put(part, d) for part, replica in pairs for d in replica.devices.flat]
        shape = (mesh.shape["data"] * len(parts[0]), *parts[0].shape[1:])
        return jax.make_array_from_single_device_arrays(shape, sharding.by_row(mesh), shards)

    return jax.tree.map(join, *blocks)


def local_rows(x: jax.Array) -> np.ndarray:
    """This process's rows of an array that is sharded by row."""
    shards = {shard.index[0].start or 0: shard.data for shard in x.addressable_shards}
    return np.concatenate([shards[start] for start in sorted(shards)])
