"""The ASR channel: timed segments of speech go to slots."""

import bisect
import itertools
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

__all__ = ["Segment", "restore_times"]

# A phrase said six times running. It starts with a letter, so that no number loses its zeros.
_LOOP = re.compile(r"([^\W\d].{0,199}?)((?:\s*\1){2})(?:\s*\1){3,}")


class Segment(NamedTuple):
    start: float
    end: float
    text: str

    @property
    def midpoint(self) -> float:
        return (self.start + self.end) / 2


class SlotSpeech(NamedTuple):
    text: str
    nearby: tuple[str, ...]


def assign(
    segments: Sequence[Segment], edges: Sequence[float], nearby_seconds: float
) -> list[SlotSpeech]:
    """A segment belongs to the slot that holds its midpoint, and is nearby to those it touches.

    Sound that starts before the picture or outlasts it goes to the first or the last slot.
    """
    owners = [bisect.bisect_right(edges[1:-1], segment.midpoint) for segment in segments]
    slots = []
    for slot, (start, end) in enumerate(itertools.pairwise(edges)):
        own, nearby = [], []
        for segment, owner in zip(segments, owners, strict=True):
            if owner == slot:
                own.append(segment.text)
            elif segment.end >= start - nearby_seconds and segment.start <= end + nearby_seconds:
                nearby.append(without_loops(segment.text))
        slots.append(SlotSpeech(without_loops(" ".join(own)), tuple(nearby)))
    return slots


def without_loops(text: str) -> str:
    """Where the speech model repeats one phrase over and over, keeps three of the repeats."""
    return _LOOP.sub(r"\1\2", text)


def restore_times(
    words: Iterable[Segment], stretches: Sequence[tuple[float, float]]
) -> list[Segment]:
    """One segment's words, timed in the joined `stretches` of voice, as segments of the video.

    It is divided wherever it crosses a join, or its midpoint could fall in the silence between.
    """
    joins = [0.0, *itertools.accumulate(end - start for start, end in stretches)]
    segments = []
    for index, run in itertools.groupby(words, lambda w: bisect.bisect(joins[1:-1], w.midpoint)):
        spoken, (start, end) = list(run), stretches[index]
        shift = start - joins[index]
        if text := "".join(word.text for word in spoken).strip():
            first, last = spoken[0].start + shift, spoken[-1].end + shift
            segments.append(Segment(max(first, start), min(last, end), text))
    return segments
