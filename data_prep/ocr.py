"""The OCR channel: detected lines become blocks, blocks become items, and items are ranked."""

import itertools
import statistics
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

from ml_collections import ConfigDict

__all__ = ["Box", "Detection", "credible"]

# Lines are adjacent when their gaps are within these shares of the lower line's height.
_LINE_GAP, _WORD_GAP = 0.6, 1.0


class Box(NamedTuple):
    left: float
    top: float
    right: float
    bottom: float

    @property
    def area(self) -> float:
        return max(self.right - self.left, 0) * max(self.bottom - self.top, 0)

    @property
    def thickness(self) -> float:
        """The size of a line's letters, whether it runs across or down."""
        return min(self.right - self.left, self.bottom - self.top)

    def overlap(self, other: "Box") -> "Box":
        """Turned inside out, by the size of the gap, along an axis where the two are apart."""
        return Box(*map(max, self[:2], other[:2]), *map(min, self[2:], other[2:]))

    def iou(self, other: "Box") -> float:
        shared = self.overlap(other).area
        return shared / (self.area + other.area - shared) if shared else 0.0


class Detection(NamedTuple):
    """Text in one frame: a line in pixels, or a block in shares of the frame's sides."""

    text: str
    box: Box
    confidence: float


class Item(NamedTuple):
    """A block that shows the same text through consecutive samples."""

    text: str
    samples: range  # Positions among the slot's samples.
    seconds: float
    area: float
    confidence: float
    stability: float


def credible(line: Detection, rules: ConfigDict) -> bool:
    """Shapes in a scene often read as one character, so a lone one needs more confidence."""
    characters = sum(map(str.isalnum, line.text))
    least = rules.min_confidence if characters > 1 else rules.min_lone_confidence
    return characters > 0 and line.confidence >= least


def join_lines(lines: Sequence[Detection], width: int, height: int) -> list[Detection]:
    """Adjacent lines form one block, since a caption's single lines often miss the area floor."""
    groups: list[list[int]] = []
    for index, line in enumerate(lines):
        near = [g for g in groups if any(_adjacent(line.box, lines[i].box) for i in g)]
        groups = [g for g in groups if g not in near] + [sorted([index, *itertools.chain(*near)])]
    blocks = []
    for group in sorted(groups):
        texts, boxes, confidences = zip(*(lines[i] for i in group), strict=True)
        left, top, right, bottom = zip(*boxes, strict=True)
        box = Box(min(left) / width, min(top) / height, max(right) / width, max(bottom) / height)
        blocks.append(Detection(" ".join(texts), box, statistics.fmean(confidences)))
    return blocks


def _adjacent(a: Box, b: Box) -> bool:
    gap, size = a.overlap(b), min(a.thickness, b.thickness)
    return gap.left - gap.right <= _WORD_GAP * size and gap.top - gap.bottom <= _LINE_GAP * size


def track(samples: Sequence[Sequence[Detection]], period: float) -> list[Item]:
    """Follows each text through a slot's samples. One detection lasts `period` seconds."""
    shown: dict[str, dict[int, Detection]] = {}
    for position, blocks in enumerate(samples):
        # Where a frame holds the same text twice, the larger block stands for it.
        for block in sorted(blocks, key=lambda block: block.box.area):
            shown.setdefault(_spelling(block.text), {})[position] = block
    items = []
    for detections in shown.values():
        for _, run in itertools.groupby(enumerate(detections), lambda pair: pair[1] - pair[0]):
            positions = [position for _, position in run]
            span = range(positions[0], positions[-1] + 1)
            items.append(_item([detections[p] for p in span], span, period))
    return items


def _item(detections: Sequence[Detection], samples: range, period: float) -> Item:
    overlaps = [a.box.iou(b.box) for a, b in itertools.pairwise(detections)]
    return Item(
        text=max(detections, key=lambda detection: detection.confidence).text,
        samples=samples,
        seconds=len(detections) * period,
        area=statistics.fmean(detection.box.area for detection in detections),
        confidence=statistics.fmean(detection.confidence for detection in detections),
        stability=statistics.fmean(overlaps) if overlaps else 0.0,
    )


def _spelling(text: str) -> str:
    """Ignores only width, case and spaces: "2019" becoming "2018" may be the whole story."""
    return "".join(unicodedata.normalize("NFKC", text).casefold().split())


def score(item: Item, rules: ConfigDict) -> float:
    weights, full = rules.weights, rules.full_marks
    return (
        weights.seconds * min(item.seconds / full.seconds, 1)
        + weights.area * min(item.area / full.area, 1)
        + weights.confidence * item.confidence
        + weights.stability * item.stability
        + weights.chars * min(len(item.text) / full.chars, 1)
    )


def rank(items: Sequence[Item], rules: ConfigDict) -> list[Item]:
    """The items that last and cover enough, each text once, by falling score."""
    best: dict[str, Item] = {}
    for item in sorted(items, key=lambda item: -score(item, rules)):
        if item.seconds >= rules.min_seconds and item.area >= rules.min_area:
            best.setdefault(_spelling(item.text), item)
    return list(best.values())
