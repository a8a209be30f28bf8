"""Stored files: written whole or not at all, and stamped with a format version."""

import contextlib
import functools
import hashlib
import json
import os
import re
import uuid
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from sieve_jax.errors import UserError

__all__ = [
    "atomic_write", "check_format", "checksum", "local_path", "read_json", "read_rows",
    "write_json", "write_rows",
]  # fmt: skip


def local_path(given: str | Path) -> Path:
    """A user's path. `Path` alone would take gs://bucket for a folder named `gs:`."""
    if re.match(r"[A-Za-z][\w+.-]+:/", str(given)):
        raise UserError(
            f"{given} is a URL, and only files and folders are supported. For a bucket, mount it "
            "(as gcsfuse does) and give the folder."
        )
    return Path(given).expanduser()


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[IO[bytes]]:
    """Opens a file that replaces `path` only if the block finishes."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    with atomic_write(path) as file:
        file.write(json.dumps(value, ensure_ascii=False, indent=2).encode() + b"\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError:
        raise UserError(f"{path} does not exist.") from None
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from None


def write_rows(path: Path, rows: Iterable[Mapping[str, Any]], version: int) -> None:
    """Writes JSON Lines, each row stamped with `version`."""
    with atomic_write(path) as file:
        for row in rows:
            file.write(json.dumps({"format": version, **row}, ensure_ascii=False).encode() + b"\n")


def read_rows(path: Path, version: int) -> Iterator[dict[str, Any]]:
    """Reads what `write_rows` wrote, without the stamps."""
    if not path.is_file():
        raise UserError(f"{path} does not exist.")
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if not line.strip():
                continue
            try:
                row = json.loads(line)
            except ValueError as error:
                raise UserError(f"{path}, line {number}, is not valid JSON: {error}.") from None
            check_format(row.pop("format", None) if isinstance(row, dict) else None, version, path)
            yield row


def checksum(path: Path) -> str:
    """The SHA-256 of a file. It is read again only once it has changed."""
    found = path.stat()
    return _checksum(path.resolve(), found.st_size, found.st_mtime_ns, found.st_ctime_ns)


@functools.lru_cache(maxsize=4096)
def _checksum(path: Path, *state: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def check_format(found: object, version: int, path: Path) -> None:
    """Refuses stored data of a format that this release cannot read."""
    if found is None:
        raise UserError(f"{path} has no format version, so SIEVE-JAX did not write it.")
    if found != version:
        raise UserError(
            f"{path} has format version {found}, and this release reads version {version}. "
            "Upgrade SIEVE-JAX."
        )
