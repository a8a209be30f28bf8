"""Rollouts become padded micro-batches, one row a rollout, which are dealt to replicas by cost."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, UInt32

from sieve_jax.agent.transcript import Transcript
from sieve_jax.models.buckets import row_bucket
from sieve_jax.models.decoder import Inputs
from sieve_jax.models.lora import projection_shapes
from sieve_jax.models.model import Model, Span
from sieve_jax.models.scoring import rows_at_once
from sieve_jax.models.spec import DecoderSpec
from sieve_jax.parallel import sharding

__all__ = ["Batch", "Row"]


@dataclasses.dataclass(frozen=True)
class Row:
    transcript: Transcript
    weight: float = 1.0  # The update's loss is the weighted sum of its rows'.
    seed: tuple[int, ...] = (0,)  # Of its dropout.
    # Further inputs of the loss, by name: a number, or one for each generated token.
    extras: dict[str, Any] = dataclasses.field(default_factory=dict)


class Batch(NamedTuple):
    inputs: Inputs
    generated: Bool[Array, "B T"]
    weight: Float[Array, " B"]  # Zero for a row of padding.
    dropout_seed: UInt32[Array, " B"]
    extras: dict[str, Float[Array, "B T"]]  # Zero except at generated tokens.


class MicroBatch(NamedTuple):
    rows: dict[int, Row]  # By their places among all rows.
    shape: tuple[int, int]


def micro_batches(
    model: Model, rows: Sequence[Row], most_rows: int, backward: bool
) -> list[MicroBatch]:
    """Rows of like length together. `most_rows` is the most that an update has."""
    lengths = [len(row.transcript.tokens) for row in rows]
    waiting, batches = sorted(range(len(rows)), key=lambda index: -lengths[index]), []
    most = -(-most_rows // model.mesh.shape["data"])
    while waiting:
        length = row_bucket(lengths[waiting[0]], sharding.platform(model.mesh), backward)
        count = rows_at_once(length, model.runtime.micro_batch_tokens, most)
        batches.append(MicroBatch({i: rows[i] for i in waiting[:count]}, (count, length)))
        waiting = waiting[count:]
    return batches


def is_split(model: Model, batch: MicroBatch) -> bool:
    """Whether a host's replicas share the batch's tokens. Alone, one would keep the rest waiting."""
    host, (_, length) = sharding.host_mesh(model.mesh), batch.shape
    divides = model.spec.decoder.kv_heads % host.size == 0 == length % host.size
    return host.shape["data"] > 1 and divides and 0 < model.runtime.split_tokens < length


def deal(model: Model, batches: Sequence[MicroBatch]) -> list[list[MicroBatch]]:
    """Each local replica's micro-batches: the costliest first, each to whoever has least."""

    def cost(batch: MicroBatch) -> float:
        return batch.shape[0] * _row_cost(model.spec.decoder, batch.shape[1])

    shares: list[list[MicroBatch]] = [[] for _ in sharding.replicas(model.mesh)]
    for batch in sorted(batches, key=cost, reverse=True):
        min(shares, key=lambda share: sum(map(cost, share))).append(batch)
    return shares


def _row_cost(spec: DecoderSpec, length: int) -> float:
    """Multiplications in one layer, forward and backward."""
    weights = sum(map(math.prod, projection_shapes(spec).values()))
    return length * (2 * weights + 3.5 * length * spec.heads * spec.head_size)


def build(model: Model, batch: MicroBatch, replica: Mesh) -> Any:
    """The `Batch`. All but its image features are on the host."""
    rows, shape = list(batch.rows.values()), batch.shape
    (count, length), extras = shape, rows[0].extras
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
    inputs = model.device_inputs(spans, count, length, replica)
    return Batch._make((inputs, generated, weight, seed, columns))
