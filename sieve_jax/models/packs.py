"""Puts whole rows into batches of a few fixed sizes, and says where each token lies.

Where the attention kernel allows, rows are *packed* end to end, and tokens that a row shares with the
one before it are there only once. They are *unpacked* into whole rows just to attend. Otherwise a
batch is rows of like length, each padded.
"""

import bisect
import collections
import functools
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
from jax.sharding import Mesh

from sieve_jax.models.activations import backward_room, tokens_kept
from sieve_jax.models.buckets import length_bucket, row_bucket
from sieve_jax.models.chat import Tokens
from sieve_jax.models.layout import Layout
from sieve_jax.models.lora import projection_shapes
from sieve_jax.models.model import Model, Span
from sieve_jax.models.spec import DecoderSpec
from sieve_jax.parallel import sharding

__all__ = ["Pack", "Packer", "Whole", "batch_sizes", "deal"]

_MOST_TOKENS = 8704  # For one device. More multiply no faster, and leave less room to keep.
_MOST_CPU_TOKENS, _MOST_PADDED_TOKENS = 8192, 4096
_SHORT_ROWS = 512  # Up to this long, they attend faster side by side than end to end.
_ORDERS = 32  # In which a backward pass's rows are tried.
_CALL_TOKENS = 64  # What one more batch costs a device, in tokens.
# cuDNN's backward pass takes 1 KB for each head, row and place that a row might have.
_MOST_ROW_PLACES, _LEAST_LONGEST = 4_500_000, 32_768


class Whole(NamedTuple):
    """A row to score."""

    tokens: Tokens
    family: Hashable = None  # Rows of one family begin with the same `shared` tokens.
    shared: int = 0


class Shape(NamedTuple):
    tokens: int
    rows: int
    unpacked: int  # The room for its whole rows; 0 if they are padded and not packed.
    folds: int = 1  # No row takes more than this part of that room.


class Pack(NamedTuple):
    shape: Shape
    spans: dict[int, Span]  # By their rows' numbers. Each starts after what it shares.

    def placed(self) -> list[tuple[int, Span]]:
        """Each span, after the place of its first token."""
        spans, (tokens, rows, unpacked, _) = list(self.spans.values()), self.shape
        steps = [span.stop - span.start if unpacked else tokens // rows for span in spans]
        return list(zip(np.cumsum([0, *steps]).tolist(), spans, strict=False))

    def layout(self) -> Any:
        """The kernel's `Layout`, on the host."""
        tokens, rows, unpacked, folds = self.shape
        # A row that is not used gets a place of padding: before 9.25, cuDNN takes no length of 0.
        lengths = np.ones(rows, np.int32)
        lengths[: len(self.spans)] = [span.stop for span in self.spans.values()]
        if not unpacked:
            return Layout._make((lengths, None, None))
        source, home = np.full(unpacked, tokens, np.int32), np.full(tokens, unpacked, np.int32)
        before = row = 0
        for at, (_, shared, length) in self.placed():
            source[row : row + shared] = source[before : before + shared]
            source[row + shared : row + length] = np.arange(at, at + length - shared)
            home[at : at + length - shared] = np.arange(row + shared, row + length)
            before, row = row, row + length
        return Layout._make((lengths, source.reshape(folds, -1), home))


class Packer:
    """Makes the batches of one mesh, whose data shards each take an equal part of every batch."""

    def __init__(
        self, model: Model, mesh: Mesh, most_rows: int, backward: bool, peers: int = 1
    ) -> None:
        """`most_rows` is the most that it and its `peers` are given at once, itself counted."""
        self._most_padded = -(-most_rows // peers)
        self._model, self._most_rows, self._backward = model, most_rows, backward
        self._shards, self._platform = mesh.shape["data"], sharding.platform(mesh)
        self._devices = mesh.size
        size, limit = model.images.dtype.itemsize, sharding.memory_limit(mesh)
        self._most = most_tokens(model.spec.decoder, model.runtime, limit, size)

    def __call__(self, rows: dict[int, Whole]) -> list[Pack]:
        longest = max((len(row.tokens) for row in rows.values()), default=0)
        packs = self._model.packs and longest > _SHORT_ROWS
        return self._packed(rows) if packs else self._padded(rows)

    def blanks(self, longest: int) -> list[Pack]:
        """An empty batch of each size that packed rows of up to `longest` tokens can have."""
        return [Pack(shape, {}) for shape in self._shapes(longest)] if self._model.packs else []

    def _padded(self, rows: dict[int, Whole]) -> list[Pack]:
        waiting, packs = sorted(rows, key=lambda number: -len(rows[number].tokens)), []
        while waiting:
            length = row_bucket(len(rows[waiting[0]].tokens), self._platform, self._backward)
            most = _most_padded_tokens(self._model.runtime, self._most)
            count = max(1, min(most // length, self._most_padded))
            spans = {i: Span(rows[i].tokens, 0, len(rows[i].tokens)) for i in waiting[:count]}
            packs.append(Pack(Shape(count * length, count, 0), spans))
            waiting = waiting[count:]
        return packs

    def _packed(self, rows: dict[int, Whole]) -> list[Pack]:
        """Keeps families together, and tries a few orders of them and of their rows."""
        families, rng = collections.defaultdict(list), np.random.default_rng(0)
        for number, row in rows.items():
            families[row.family].append(number)
        shapes, tried = self._shapes(max(len(row.tokens) for row in rows.values())), []
        for _ in range(_ORDERS if self._backward else 1):
            members = list(families.values())
            line = [
                (number, Span(row.tokens, row.shared * bool(at), len(row.tokens)))
                for family in rng.permutation(len(members))
                for at, number in enumerate(rng.permutation(members[family]).tolist())
                for row in [rows[number]]
            ]
            tried.append(self._cut(line, shapes))
        return min(tried, key=lambda each: each[0])[1]

    def _cut(self, line: list[tuple[int, Span]], shapes: list[Shape]) -> tuple[float, list[Pack]]:
        """Cuts a line of rows into batches where that costs least. Gives the cost too."""
        sizes = [shape.tokens for shape in shapes]
        place = int(self._model.kernel != "blockwise")  # What an unused row takes of the room.

        # For the rows from each on: the least cost, and the end and shape of their first batch.
        best: dict[int, tuple[float, int, Shape]] = {len(line): (0, 0, shapes[0])}
        for start in reversed(range(len(line))):
            tokens, whole = line[start][1].start, 0
            roomiest, options = self._most * self._shards, []
            for stop, (_, span) in enumerate(line[start : start + self._most_rows], start + 1):
                tokens, whole = tokens + span.stop - span.start, whole + span.stop
                if tokens > sizes[-1]:
                    break
                # A batch outgrows the limit only as far as one of its rows needs.
                roomiest = max(roomiest, sizes[bisect.bisect_left(sizes, span.stop)])
                for shape in shapes[bisect.bisect_left(sizes, tokens) :]:
                    unused = shape.rows - (stop - start)
                    fits = unused >= 0 and whole + place * unused <= shape.unpacked
                    if fits and shape.tokens <= roomiest:
                        cost = shape.tokens + _CALL_TOKENS * self._shards + best[stop][0]
                        options.append((cost, stop, shape))
                        break
            best[start] = min(options)

        packs, start = [], 0
        while start < len(line):
            (_, stop, shape), (first, span) = best[start], line[start]
            packs.append(Pack(shape, dict(line[start:stop]) | {first: span._replace(start=0)}))
            start = stop
        return best[0][0], packs

    def _shapes(self, longest: int) -> list[Shape]:
        """From the smallest to one that holds the longest row."""
        cpu, needed = self._platform == "cpu", -(-longest // self._shards)
        heads, shapes = max(1, self._model.spec.decoder.heads // self._devices), []
        for size in _sizes(self._most, needed, cpu, self._backward):
            # Room that holds no row is skipped, but for being copied.
            tokens, spare = self._shards * size, self._shards * min(size, self._most)
            unpacked = tokens + max(spare if cpu else spare // 2, tokens // 128)
            folds = max(1, unpacked // max(longest, _LEAST_LONGEST))
            places = -(-unpacked // (128 * folds)) * 128
            rows = min(self._most_rows, -(-tokens // (_SHORT_ROWS // 2)))
            if self._backward and not cpu:
                rows = min(rows, max(2, _MOST_ROW_PLACES // places // heads))
            # With one row a fold, JAX would not tell cuDNN where the rows start.
            rows = max(-(-rows // folds), min(folds, 2)) * folds
            shapes.append(Shape(tokens, rows, places * folds, folds))
        return shapes


def most_tokens(spec: DecoderSpec, runtime: Any, limit: float | None, size: int) -> int:
    """What one device's part of a batch is filled up to."""
    kept = tokens_kept(spec, backward_room(runtime, limit), size)
    fitting = min(max(kept // 1024, 1) * 1024, _MOST_TOKENS if limit else _MOST_CPU_TOKENS)
    return runtime.micro_batch_tokens or fitting


def _most_padded_tokens(runtime: Any, most: int) -> int:
    return runtime.micro_batch_tokens or min(most, _MOST_PADDED_TOKENS)


def batch_sizes(
    spec: DecoderSpec,
    runtime: Any,
    limit: float,
    size: int,
    longest: int,
    packs: bool,
    backward: bool,
) -> list[int]:
    """The tokens of a full batch on an accelerator, then of each that a longer row can need."""
    most = most_tokens(spec, runtime, limit, size)
    if packs:
        return [each for each in _sizes(most, longest, False, backward) if each >= most]
    most = _most_padded_tokens(runtime, most)
    rows = {row_bucket(length, "gpu", backward) for length in range(longest, 0, -512)}
    return sorted({most, *(each for each in rows if each > most)})


@functools.cache
def _sizes(most: int, needed: int, cpu: bool, backward: bool) -> list[int]:
    """Each size is a compile. Uneven steps let a few of them add up to almost any total."""
    if cpu:
        return sorted({length_bucket(n) for n in range(64, max(most, needed) + 64, 64)})
    down, smaller, up = (1.2, 7, 1.27) if backward else (3, 1, 2)
    sizes = [most / down**power for power in range(smaller, -1, -1)]
    while sizes[-1] < needed:
        sizes.append(sizes[-1] * up)
    return [int(-(-size // 128) * 128) for size in sizes]


def deal(spec: DecoderSpec, rows: dict[int, Whole], replicas: int) -> list[dict[int, Whole]]:
    """Each replica's rows: the costliest first, each to whoever would then have least."""
    weights = sum(inputs * outputs for inputs, outputs in projection_shapes(spec).values())
    shares, loads = [dict[int, Whole]() for _ in range(replicas)], np.zeros(replicas)
    present: dict[Hashable, np.ndarray] = collections.defaultdict(lambda: np.zeros(replicas))
    for number, row in sorted(rows.items(), key=lambda each: -len(each[1].tokens)):
        # Multiplications in one layer, forward and backward.
        length = len(row.tokens)
        dense = 2.0 * weights * (length - row.shared * present[row.family])
        after = loads + dense + 3.5 * length**2 * spec.heads * spec.head_size
        chosen = after.argmin()
        shares[chosen][number], loads[chosen], present[row.family][chosen] = row, after[chosen], 1
    return shares
