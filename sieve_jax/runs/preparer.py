"""The child that prepares a predictor's videos, so that torch and JAX never share a process."""

import contextlib
import json
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from sieve_jax import files
from sieve_jax.configs.load import hand_over
from sieve_jax.errors import UserError
from sieve_jax.evidence.records import Example
from sieve_jax.evidence.store import EvidenceStore

__all__ = ["Preparer"]


class Preparer:
    """The child starts at the first request, and keeps its extractors until `close`."""

    def __init__(self, cache: Path) -> None:
        self._cache, self._lock = cache, threading.Lock()
        self._children: list[subprocess.Popen[str]] = []  # One at most.
        weakref.finalize(self, _end, self._children)

    @contextlib.contextmanager
    def prepared(
        self, config: ConfigDict, request: dict[str, str]
    ) -> Iterator[Iterator[tuple[dict[str, Any], Example | None]]]:
        """Each row, with its example if it has one."""
        with tempfile.TemporaryDirectory(prefix="sieve-") as name:
            hand_over(config, folder := Path(name))
            request = request | {"cache": str(self._cache), "from": str(Path.cwd())}
            (folder / "request.json").write_text(json.dumps(request))
            with self._lock:
                self._ask(name)
            answer = files.read_json(folder / "answer.json")
            if "mistake" in answer:
                raise UserError(answer["mistake"])
            examples = iter(EvidenceStore(folder).split("test"))
            yield ((row, None if row["error"] else next(examples)) for row in answer["rows"])

    def close(self) -> None:
        _end(self._children)

    def _ask(self, folder: str) -> None:
        if not self._children or self._children[0].poll() is not None:
            # Without -P, a data_prep.py of the user's in the working folder would be run instead.
            command = [sys.executable, "-P", "-m", "data_prep.for_predict"]
            pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            self._children[:] = [subprocess.Popen(command, text=True, **pipes)]
        child = self._children[0]
        assert child.stdin and child.stdout
        try:
            print(json.dumps(folder), file=child.stdin, flush=True)
            answered = child.stdout.readline()
        except BaseException:  # Its answer would be taken for the next request's.
            self.close()
            raise
        if not answered:
            raise UserError(
                f"Preparation ended with status {child.wait()}. The same command resumes it."
            )


def _end(children: list[subprocess.Popen[str]]) -> None:
    while children:
        with children.pop() as child:
            child.terminate()
