"""Packs the unread parts of prompts into batches of a few fixed shapes."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from sieve_jax.models.model import Span

__all__: list[str] = []

_FULL_ENOUGH = 0.75


class BatchShape(NamedTuple):
    """A batch has `rows` short rows. A run is some of them that continue each other."""

    rows: int
    runs: int
    run_rows: int  # The most in one run.


class Unread(NamedTuple):
    span: Span
    pages: list[int]  # Its rollout's.


class PrefillBatch(NamedTuple):
    shape: BatchShape
    rows: list[Unread]
    runs: Any  # As `Segments` has them.


def prefill_batches(
    unread: Sequence[Unread], row_tokens: int, shapes: Sequence[BatchShape]
) -> Iterator[PrefillBatch]:
    """Each batch has the first of `shapes` that it nearly fills, or else the last.

    Long histories go first, so that a batch's are alike. A prompt's rows stay in order.
    """
    waiting = [
        Unread(Span(tokens, at, min(at + row_tokens, stop)), pages)
        for (tokens, start, stop), pages in sorted(unread, key=lambda each: -each.span.stop)
        for at in range(start, stop, row_tokens)
    ]
    while waiting:
        *larger, smallest = (_fill(shape, waiting) for shape in shapes)
        batch = next((b for b in larger if len(b.rows) >= _FULL_ENOUGH * b.shape.rows), smallest)
        yield batch
        waiting = waiting[len(batch.rows) :]


def _fill(shape: BatchShape, waiting: list[Unread]) -> PrefillBatch:
    runs: list[list[int]] = []
    for at, row in enumerate(waiting[: shape.rows]):
        if at and row.pages is waiting[at - 1].pages and len(runs[-1]) < shape.run_rows:
            runs[-1].append(at)
        elif len(runs) < shape.runs:
            runs.append([at])
        else:
            break
    padded = np.full((shape.runs, shape.run_rows), -1, np.int32)
    for place, run in zip(padded, runs, strict=False):
        place[: len(run)] = run
    return PrefillBatch(shape, waiting[: runs[-1][-1] + 1], padded)
