"""TFRecord files without TensorFlow, and an index beside each for random access.

A record is its length, the length's checksum, the payload and the payload's checksum. An index
is the offset of each record, and the file's size last.
"""

import os
import struct
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import google_crc32c

from sieve_jax.errors import UserError

__all__ = ["frame_record", "unframe_record"]

_WORD = struct.Struct("<Q")
_SPAN = struct.Struct("<QQ")


def frame_record(payload: bytes) -> bytes:
    length = _WORD.pack(len(payload))
    return b"".join((length, _checksum(length), payload, _checksum(payload)))


def unframe_record(record: bytes) -> bytes | None:
    """The payload, or None unless `record` is exactly one sound record."""
    payload = record[12:-4]
    return payload if frame_record(payload) == record else None


def _checksum(data: bytes) -> bytes:
    """TensorFlow's masked CRC-32C."""
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def index_path(path: Path) -> Path:
    """Named so that a glob for `*.tfrecord*` does not find it."""
    return path.with_suffix(".index")


class RecordWriter:
    """Appends records to an open file and its index."""

    def __init__(self, records: IO[bytes], index: IO[bytes]) -> None:
        self.count = self.size = 0
        self._records, self._index = records, index
        index.write(_WORD.pack(0))

    def append(self, payload: bytes) -> int:
        """Returns the new record's position."""
        self.size += self._records.write(frame_record(payload))
        self._index.write(_WORD.pack(self.size))
        self.count += 1
        return self.count - 1


class RecordReader:
    """Reads by position. It holds no cursor and no index in memory, so threads can share it."""

    def __init__(self, path: Path, count: int) -> None:
        self._path, self._count = path, count
        self._records, self._index = self._open(path), self._open(index_path(path))
        if os.fstat(self._index).st_size != _WORD.size * (count + 1):
            raise self._damaged(f"{index_path(path)} does not list {count} records")
        (expected,) = _WORD.unpack(os.pread(self._index, _WORD.size, _WORD.size * count))
        self._size = os.fstat(self._records).st_size
        if self._size != expected:
            raise self._damaged(f"{path} has {self._size} bytes, and was written with {expected}")

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, position: int) -> bytes:
        position = range(self._count)[position]
        start, end = _SPAN.unpack(os.pread(self._index, _SPAN.size, _WORD.size * position))
        if not start < end <= self._size:
            raise self._damaged(f"{index_path(self._path)} is corrupt")
        payload = unframe_record(os.pread(self._records, end - start, start))
        if payload is None:
            raise self._damaged(f"{self._path} is corrupt at record {position + 1}")
        return payload

    def __iter__(self) -> Iterator[bytes]:
        return map(self.__getitem__, range(self._count))

    def __reduce__(self) -> tuple[Any, ...]:
        # A data loader's worker process must open its own descriptors.
        return RecordReader, (self._path, self._count)

    def _open(self, path: Path) -> int:
        try:
            descriptor = os.open(path, os.O_RDONLY)
        except FileNotFoundError:
            raise self._damaged(f"{path} is missing") from None
        weakref.finalize(self, os.close, descriptor)
        return descriptor

    @staticmethod
    def _damaged(what: str) -> UserError:
        return UserError(f"{what}. Copy the records again, or rerun `prepare`.")
