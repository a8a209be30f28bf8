"""Samples replies on one replica, keeping each rollout's KV cache from turn to turn."""

import itertools
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from sieve_jax.models.buckets import power_bucket
from sieve_jax.models.model import Model, Span
from sieve_jax.parallel import sharding
from sieve_jax.sampling import programs
from sieve_jax.sampling.attention import cached_attention, sampling_kernel
from sieve_jax.sampling.cache import SCRAP_PAGE, Segments, cache_pages, copy_page
from sieve_jax.sampling.drafts import NOTHING
from sieve_jax.sampling.grammar import pack
from sieve_jax.sampling.prefill_batches import Unread, prefill_batches
from sieve_jax.sampling.scheduler import Reply, Request, Scheduler

__all__ = ["Sampler"]

_LEAST_TEMPLATE = 64
_PREFILL_ROW_TOKENS = 64  # A prompt is cut into rows this short, so that little is padding.


class Sampler:
    """Holds device memory for as long as it lives."""

    def __init__(self, model: Model, replica: Mesh, context: int, reply_tokens: int) -> None:
        self.prefilled = 0  # How many prompt tokens have been through the decoder.
        self.generated = self.passes = 0  # Tokens of replies, and the passes that their rows took.
        self._model, self._replica, self._reply_tokens = model, replica, reply_tokens
        self._attention = cached_attention(sampling_kernel(model), replica)
        self._page, dtype = model.runtime.page_tokens, model.images.dtype
        self._table_width = -(-context // self._page)
        pages = cache_pages(model, replica, self._table_width)
        self._cache = self._attention.empty_cache(model.spec.decoder, pages, self._page, dtype)
        self._scheduler = Scheduler(pages, self._page, reply_tokens, model.runtime.wave)
        decoder, adapters = sharding.on_replica((model.decoder, model.adapters), replica)
        unrolled = isinstance(self._cache, list)
        self._weights = decoder, programs.per_layer(adapters, dtype) if unrolled else adapters

    def reply(self, requests: Sequence[Request]) -> list[Reply | None]:
        """Replies to as many requests as fit, earlier ones first. Ask again for each None."""
        groups = self._scheduler.admit(requests)
        self._prefill([group[0] for group in groups])
        for first, *twins in groups:
            for twin in twins:
                self._copy(first.rollout, twin.rollout)
        served = list(itertools.chain(*groups))
        replies = dict(zip(served, self._decode(served), strict=True))
        return [replies.get(request) for request in requests]

    def release(self, rollout: Hashable) -> None:
        """Frees a rollout's pages. Should it ask again, its prompt is read anew."""
        self._scheduler.release(rollout)

    def _prefill(self, requests: Sequence[Request]) -> None:
        """Reads what is new in each prompt, but for its last token."""
        unread = []
        for request in requests:
            resident, stop = self._scheduler.residents[request.rollout], len(request.prompt) - 1
            unread.append(Unread(Span(request.prompt, resident.filled, stop), resident.pages))
            self.prefilled += stop - resident.filled
            resident.filled = stop

        size = min(_PREFILL_ROW_TOKENS, self._page // 4)
        shapes = self._attention.prefill_shapes(max(1, self._model.runtime.prefill_tokens // size))
        for shape, rows, runs in prefill_batches(unread, size, shapes):
            spans = [row.span for row in rows]
            used = -(-max(span.stop for span in spans) // self._page)
            width = self._attention.prefill_pages(used, self._table_width)
            table = _padded([row.pages[:used] for row in rows], (shape.rows, width), SCRAP_PAGE)
            places = _padded([(s.start, s.stop - s.start) for s in spans], (shape.rows, 2), 0)
            segments = Segments(table, start=places[:, 0], length=places[:, 1], runs=runs)
            inputs = self._model.device_inputs(spans, shape.rows, size, self._replica)
            self._cache = programs.prefill(
                *self._weights, self._cache, inputs, segments, self._attention
            )

    def _copy(self, source: Hashable, target: Hashable) -> None:
        """Gives a rollout the prompt that another has read. A page has one owner."""
        read, fresh = self._scheduler.residents[source], self._scheduler.residents[target]
        for number in range(-(-read.filled // self._page)):
            self._cache = copy_page(self._cache, read.pages[number], fresh.pages[number])
        fresh.filled = read.filled

    def _decode(self, requests: Sequence[Request]) -> list[Reply]:
        width = 1 + self._model.runtime.draft_tokens * any(r.template for r in requests)
        self._cache, found = programs.decode(
            *self._weights, self._cache, self._rows(requests), self._attention, width
        )
        found, replies = jax.device_get(found), []
        for request, ids, logps, said in zip(requests, *found[:3], strict=False):
            replies.append(Reply(tuple(ids[:said].tolist()), tuple(logps[:said].tolist())))
            self._scheduler.residents[request.rollout].filled += int(said)
        self.generated += int(found.said.sum())
        self.passes += int(found.passes.sum())
        return replies

    def _rows(self, requests: Sequence[Request]) -> Any:
        """`programs.Rows` on the host."""
        chat, count = self._model.chat, self._attention.decode_rows(len(requests))

        def column(values: list[Any], padding: Any, dtype: type) -> Any:
            return np.array(values + [padding] * (count - len(values)), dtype)

        ends = [len(request.prompt) - 1 for request in requests]
        positions = [
            self._model.positions(r.prompt, end, end + 1)[0, 0]
            for r, end in zip(requests, ends, strict=True)
        ]
        uniforms = [
            np.random.default_rng([*r.seed, len(r.prompt)]).random(self._reply_tokens)
            for r in requests
        ]
        pages = [self._scheduler.residents[r.rollout].pages for r in requests]
        top_p = column([r.top_p for r in requests], 1, np.float32)
        templates = [r.template for r in requests]
        longest = power_bucket(max(map(len, templates)), _LEAST_TEMPLATE)
        grammars = [r.grammar for r in requests if r.grammar is not None]
        return programs.Rows(
            table=_padded(pages, (count, self._table_width), SCRAP_PAGE),
            token=column([r.prompt.ids[-1] for r in requests], 0, np.int32),
            place=column(ends, -1, np.int32),
            position=column(positions, 0, np.int32),
            temperature=column([r.temperature for r in requests], 1, np.float32),
            top_p=top_p if (top_p < 1).any() else None,
            uniforms=column(uniforms, uniforms[0], np.float32),
            template=_padded(templates, (count, longest), NOTHING),
            allowed_tokens=chat.allowed_tokens,
            end_of_turn=chat.end_of_turn,
            grammars=pack(grammars, count, self._reply_tokens, chat) if grammars else None,
        )


def _padded(rows: Sequence[Sequence[int]], shape: tuple[int, int], padding: int) -> Any:
    array = np.full(shape, padding, np.int32)
    for place, row in zip(array, rows, strict=False):
        place[: len(row)] = row
    return array
