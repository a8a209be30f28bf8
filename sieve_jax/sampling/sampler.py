"""Samples replies on one replica, keeping each rollout's cache from turn to turn."""

import collections
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from sieve_jax.models.decoder import Caches
from sieve_jax.models.model import Model, Span
from sieve_jax.parallel import sharding
from sieve_jax.parallel.programs import compiles_ahead
from sieve_jax.sampling import programs
from sieve_jax.sampling.attention import cached_attention, sampling_kernel
from sieve_jax.sampling.cache import SCRAP_PAGE, Segments, cache_pages, copy_pages
from sieve_jax.sampling.prefill_batches import PrefillBatch, Unread, prefill_batches
from sieve_jax.sampling.rows import decoding_rows, padded
from sieve_jax.sampling.scheduler import Reply, Request, Resident, Scheduler
from sieve_jax.sampling.states import SCRAP_SLOT, copy_states, with_states

__all__ = ["Sampler"]

_PREFILL_ROW_TOKENS = 64  # A prompt is cut into rows this short, so that little is padding.
_COPIED_A_CALL = 8
# Of a steady sampler's passes. More would slow a rollout that is alone, which pays for all of them.
_STEADY_ROWS, _STEADY_CPU_ROWS = 16, 2


class Sampler:
    """Holds device memory for as long as it lives.

    A batch's shape changes how its rows round. A `steady` sampler has one shape for each program,
    and never reads a prompt again, so that no bit of a reply depends on its neighbours.
    """

    def __init__(
        self, model: Model, replica: Mesh, context: int, reply_tokens: int, steady: bool = False
    ) -> None:
        self.prefilled = 0  # How many prompt tokens have been through the decoder.
        self.generated = self.passes = 0  # Tokens of replies, and the passes that their rows took.
        self._model, self._replica, self._reply_tokens = model, replica, reply_tokens
        self._attention = attention = cached_attention(sampling_kernel(model), replica)
        runtime, self._page = model.runtime, model.runtime.page_tokens
        self._table_width = -(-context // self._page)
        self._row_tokens = min(_PREFILL_ROW_TOKENS, self._page // 4)
        rows = max(1, runtime.prefill_tokens // self._row_tokens)
        self._shapes = attention.prefill_shapes(rows, self._table_width)
        pages, dtype = cache_pages(model, replica, self._table_width), model.images.dtype
        spec, wave, self._steady = model.spec.decoder, runtime.wave, steady
        self._most_rows = wave
        if steady:
            most = _STEADY_CPU_ROWS if sharding.platform(replica) == "cpu" else _STEADY_ROWS
            self._shapes, self._most_rows = self._shapes[-1:], min(wave, most)
        pool = attention.empty_cache(spec, pages, self._page, dtype, replica)
        self._cache = with_states(pool, spec, wave, replica)
        self._scheduler = Scheduler(pages, self._page, reply_tokens, wave, bool(spec.delta))
        weights = sharding.on_replica((model.decoder, model.adapters), replica)
        unrolled = isinstance(pool, list)
        self._weights = (weights[0], programs.by_layer(*weights)) if unrolled else weights

    def reply(self, requests: Sequence[Request]) -> list[Reply | None]:
        """Samples for as many requests as fit, earlier ones first, until some have their replies.

        Ask again for each None. A reply that was under way goes on from where it was.
        """
        if self._steady:
            groups = self._scheduler.admit_for_good(requests, self._table_width)
        else:
            groups = self._scheduler.admit(requests)
        served = list(itertools.chain(*groups))
        if compiles_ahead() and not self.prefilled:
            self._compile_ahead(served[: self._most_rows])
        openings = collections.defaultdict(list)
        for first, *_ in groups:
            if not self._scheduler.residents[first.rollout].filled:
                whole_rows = first.opening - first.opening % self._row_tokens
                openings[first.prompt.ids[:whole_rows]].append(first)
        self._read([(alike, len(ids)) for ids, alike in openings.items()])
        self._read([(group, len(group[0].prompt) - 1) for group in groups])
        replies = dict[Request, Reply | None]()
        for at in range(0, len(served), self._most_rows):
            batch = served[at : at + self._most_rows]
            replies.update(zip(batch, self._decode(batch), strict=True))
        return [replies.get(request) for request in requests]

    def release(self, rollout: Hashable) -> None:
        """Frees a rollout's pages. Should it ask again, its prompt is read anew."""
        self._scheduler.release(rollout)

    def _compile_ahead(self, requests: Sequence[Request]) -> None:
        """Every shape that these rollouts can come to need, as they grow and as they end."""
        counts = {self._decode_rows(n): n for n in range(1, len(requests) + 1)}
        for count in counts.values():
            programs.decode.compile_ahead(*self._decoding(requests[:count]))
        for shape in self._shapes:
            blank = PrefillBatch(shape, [], np.full((shape.runs, shape.run_rows), -1, np.int32))
            programs.prefill.compile_ahead(*self._prefilling(blank))

    def _read(self, groups: Sequence[tuple[Sequence[Request], int]]) -> None:
        """Reads the prompt of each group's first as far as the given token, for all of the group.

        No result is awaited, so the host prepares each batch while the device reads the last.
        """
        unread = []
        for (request, *_), stop in groups:
            resident = self._scheduler.residents[request.rollout]
            prompt, start = request.prompt, resident.filled
            if start < stop:
                pages = resident.pages[: -(-stop // self._page)]
                unread.append(Unread(Span(prompt, start, stop), pages))
                self._model.images.expect(p.picture for p in prompt.pictures if p.stop > start)
                self.prefilled += stop - start
                resident.filled = stop
        for batch in prefill_batches(unread, self._row_tokens, self._shapes):
            self._cache = programs.prefill(*self._prefilling(batch))
        self._share([group for group, _ in groups])

    def _prefilling(self, batch: PrefillBatch) -> tuple[Any, ...]:
        """The arguments of `programs.prefill`."""
        (count, _, _, pages), size = batch.shape, self._row_tokens
        table = padded([row.pages for row in batch.rows], (count, pages), SCRAP_PAGE)
        places = padded([(s.start, s.stop - s.start) for s, _ in batch.rows], (count, 2), 0)
        segments = Segments(table, start=places[:, 0], length=places[:, 1], runs=batch.runs)
        if self._model.spec.decoder.delta:
            slot_of = {each.pages[0]: each.slot for each in self._scheduler.residents.values()}
            slots: Any = np.array([slot_of.get(page, SCRAP_SLOT) for page in table[:, 0]], np.int32)
            segments = segments._replace(slot=slots)
        inputs = self._model.device_inputs(batch.placed(size), (count, size), self._replica)
        return *self._weights, self._cache, inputs, segments, self._attention

    def _share(self, groups: Sequence[Sequence[Request]]) -> None:
        """Gives a group what its first has read. A page or a slot has one owner."""
        pairs, slots = list[tuple[int, int]](), list[tuple[int, int]]()
        for first, *twins in map(self._residents, groups):
            for twin in twins:
                pairs += zip(
                    first.pages[: -(-first.filled // self._page)], twin.pages, strict=False
                )
                slots.append((first.slot, twin.slot))
                twin.filled = first.filled
        pages, states = Caches.of(self._cache)
        pages = _copied(copy_pages, pages, pairs, SCRAP_PAGE)
        states = states and _copied(copy_states, states, slots, SCRAP_SLOT)
        self._cache = Caches(pages, states).whole()

    def _decode(self, requests: Sequence[Request]) -> list[Reply | None]:
        self._cache, found = programs.decode(*self._decoding(requests))
        found, replies = jax.device_get(found), list[Reply | None]()
        columns = jax.tree.leaves(found)
        for row, resident in enumerate(self._residents(requests)):
            if found.running[row]:
                resident.saying = [column[row] for column in columns]
                replies.append(None)
                continue
            said = int(found.said[row])
            resident.saying, resident.filled = None, resident.filled + said
            replies.append(
                Reply(*(tuple(x[row, :said].tolist()) for x in (found.ids, found.logps)))
            )
            self.generated += said
            self.passes += int(found.passes[row])
        return replies

    def _decoding(self, requests: Sequence[Request]) -> tuple[Any, ...]:
        """The arguments of `programs.decode`."""
        table = self._decode_rows(len(requests)), self._table_width
        rows = decoding_rows(
            self._model, requests, self._residents(requests), table, self._reply_tokens
        )
        width = 1 + self._model.runtime.draft_tokens * any(r.template for r in requests)
        return *self._weights, self._cache, *rows, self._attention, width

    def _decode_rows(self, count: int) -> int:
        return self._attention.decode_rows(self._most_rows if self._steady else count)

    def _residents(self, requests: Sequence[Request]) -> list[Resident]:
        return [self._scheduler.residents[request.rollout] for request in requests]


def _copied(copy: Callable[..., Any], pool: Any, pairs: list[tuple[int, int]], scrap: int) -> Any:
    for at in range(0, len(pairs), _COPIED_A_CALL):
        pool = copy(pool, *padded(pairs[at : at + _COPIED_A_CALL], (_COPIED_A_CALL, 2), scrap).T)
    return pool
