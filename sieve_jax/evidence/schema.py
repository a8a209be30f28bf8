"""Examples and evidence as `tf.train.Example` messages, and their TFDS features.

Every list is flat: a text or frame names its slot and channel in lists that run beside it.
"""

import collections
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow_datasets as tfds
from tensorflow_datasets.proto import tf_example_pb2

from sieve_jax.evidence.records import Address, Cell, Evidence, Example, Frame, Label, Slot

__all__ = ["decode_evidence", "encode_evidence"]

_LABELS = (Label.REAL, Label.FAKE)  # Fake is the positive class. TFDS writes "no label" as -1.


class Claim(NamedTuple):
    """An example as it is stored: with its video's position instead of the evidence."""

    id: str
    claim: str
    label: Label | None
    video: int
    clues: tuple[Address, ...]


def claim_features() -> tfds.features.FeaturesDict:
    return tfds.features.FeaturesDict(
        {
            "id": tfds.features.Text(),
            "claim": tfds.features.Text(),
            "label": tfds.features.ClassLabel(names=[str(label) for label in _LABELS]),
            "video": np.int64,
            "clue_slot": tfds.features.Sequence(np.int64),
            "clue_channel": tfds.features.Sequence(np.int64),
        }
    )


def video_features() -> tfds.features.FeaturesDict:
    features = tfds.features
    # A message's own floats have 32 bits, which would move times off their slots' edges.
    seconds = features.Tensor(shape=(None,), dtype=np.float64, encoding=features.Encoding.BYTES)
    kinds = {
        "channel text nearby_speech": features.Sequence(features.Text()),
        "thumbnail frame": features.Sequence(features.Image(encoding_format="jpeg")),
        "start end thumbnail_time frame_time": seconds,
        "text_slot text_channel frame_slot frame_channel nearby_speech_slot": features.Sequence(
            np.int64
        ),
    }
    return features.FeaturesDict(
        {name: feature for names, feature in kinds.items() for name in names.split()}
    )


def encode_claim(example: Example, video: int) -> bytes:
    return _encode(
        strings={"id": [example.id.encode()], "claim": [example.claim.encode()]},
        integers={
            "label": [-1 if example.label is None else _LABELS.index(example.label)],
            "video": [video],
            "clue_slot": [slot for slot, _ in example.clues],
            "clue_channel": [channel for _, channel in example.clues],
        },
    )


def decode_claim(payload: bytes) -> Claim:
    message = _Message(payload)
    (id_,), (claim,) = message.texts("id"), message.texts("claim")
    (label,), (video,) = message.integers("label"), message.integers("video")
    clues = map(Address, message.integers("clue_slot"), message.integers("clue_channel"))
    return Claim(id_, claim, None if label < 0 else _LABELS[label], video, tuple(clues))


def encode_evidence(evidence: Evidence) -> bytes:
    """Equal evidence gives equal bytes."""
    slots, addresses = evidence.slots, evidence.addresses()
    texts = [(at, text) for at in addresses for text in evidence[at].texts]
    frames = [(at, frame) for at in addresses for frame in evidence[at].frames]
    nearby = [(s, text) for s, slot in enumerate(slots) for text in slot.nearby_speech]
    return _encode(
        strings={
            "channel": [name.encode() for name in evidence.channels],
            "start": _seconds([slot.start for slot in slots]),
            "end": _seconds([slot.end for slot in slots]),
            "thumbnail": [slot.thumbnail.jpeg for slot in slots],
            "thumbnail_time": _seconds([slot.thumbnail.time for slot in slots]),
            "text": [text.encode() for _, text in texts],
            "frame": [frame.jpeg for _, frame in frames],
            "frame_time": _seconds([frame.time for _, frame in frames]),
            "nearby_speech": [text.encode() for _, text in nearby],
        },
        integers={
            "text_slot": [at.slot for at, _ in texts],
            "text_channel": [at.channel for at, _ in texts],
            "frame_slot": [at.slot for at, _ in frames],
            "frame_channel": [at.channel for at, _ in frames],
            "nearby_speech_slot": [s for s, _ in nearby],
        },
    )


def decode_evidence(payload: bytes) -> Evidence:
    message = _Message(payload)
    channels = tuple(message.texts("channel"))
    texts = message.grouped(message.texts("text"), "text_slot", "text_channel")
    frames = message.grouped(message.frames("frame"), "frame_slot", "frame_channel")
    nearby = message.grouped(message.texts("nearby_speech"), "nearby_speech_slot")
    spans = zip(message.seconds("start"), message.seconds("end"), strict=True)
    thumbnails = message.frames("thumbnail")
    slots = []
    for s, (start, end) in enumerate(spans):
        cells = tuple(Cell(texts[s, c], frames[s, c]) for c in range(len(channels)))
        slots.append(Slot(start, end, thumbnails[s], cells, nearby[s,]))
    return Evidence(tuple(slots), channels)


def _seconds(times: Sequence[float]) -> list[bytes]:
    return [np.asarray(times, "<f8").tobytes()]


def _encode(strings: Mapping[str, list[bytes]], integers: Mapping[str, list[int]]) -> bytes:
    message = tf_example_pb2.Example()
    for name, values in strings.items():
        message.features.feature[name].bytes_list.value.extend(values)
    for name, numbers in integers.items():
        message.features.feature[name].int64_list.value.extend(numbers)
    return message.SerializeToString(deterministic=True)


class _Message:
    def __init__(self, payload: bytes) -> None:
        self._features = tf_example_pb2.Example.FromString(payload).features.feature

    def integers(self, name: str) -> list[int]:
        return list(self._features[name].int64_list.value)

    def texts(self, name: str) -> list[str]:
        return [value.decode() for value in self._features[name].bytes_list.value]

    def seconds(self, name: str) -> list[float]:
        return np.frombuffer(self._features[name].bytes_list.value[0], "<f8").tolist()

    def frames(self, name: str) -> list[Frame]:
        jpegs = self._features[name].bytes_list.value
        return list(map(Frame, jpegs, self.seconds(f"{name}_time")))

    def grouped(self, items: Sequence[Any], *keys: str) -> dict[tuple[int, ...], tuple[Any, ...]]:
        """`items` by their values in the lists named `keys`; empty for any other values."""
        groups: dict[tuple[int, ...], tuple[Any, ...]] = collections.defaultdict(tuple)
        for item, *key in zip(items, *map(self.integers, keys), strict=True):
            groups[tuple(key)] += (item,)
        return groups
