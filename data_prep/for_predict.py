"""The child process of `predict`, which thereby keeps torch apart from JAX.

For each folder named on standard input, it reads request.json and config.json there. It writes
records, and answer.json: every row, in order, with its error if it has one; or the user's mistake.
Then it prints a line. Its workers keep their models from one request to the next.
"""

import contextlib
import json
import os
import signal
import sys
from pathlib import Path
from typing import Any

from data_prep import pipeline
from data_prep.datasets.manifest import read_manifest
from data_prep.datasets.rows import Place, Row, Video, check_rows
from data_prep.datasets.sources import Dataset
from data_prep.datasets.tables import as_text
from data_prep.errors import printable
from data_prep.workers import kept_warm
from sieve_jax.configs.load import load_config
from sieve_jax.errors import UserError
from sieve_jax.files import read_json, write_json

__all__: list[str] = []


def _rows(folder: Path) -> list[dict[str, Any]]:
    request, config = read_json(folder / "request.json"), load_config(str(folder / "config.json"))
    os.chdir(request["from"])
    if "manifest" in request:
        # Nothing is trained or scored here, so splits mean nothing.
        listed = read_manifest(Path(request["manifest"]), config, uses_splits=False)
        rows = [row._replace(split="test") for row in listed]
        check_rows(rows, config.prep.limits.text_chars)
    else:
        video, place = Video(Path(request["video"])), Place(Path(request["video"]), 1)
        claim = as_text(request["claim"], "claim", place)
        rows = [Row(printable(video.path.stem), claim, None, "test", video, place)]
    dataset, cache = Dataset("manifest", rows, {}), Path(request["cache"])
    failures = pipeline.prepare(dataset, config.prep, folder, cache=cache)["failures"]
    errors = {failure["video"]: failure["error"] for failure in failures}
    return [
        {
            "id": row.id,
            "video": printable(row.video.path),
            "claim": row.claim,
            "error": errors.get(printable(row.video.path)),
        }
        for row in rows
    ]


def _answer(folder: Path) -> dict[str, Any]:
    try:
        return {"rows": _rows(folder)}
    except (UserError, OSError) as error:
        return {"mistake": printable(str(error))}


def _main() -> None:
    answered = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Libraries print.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    with contextlib.suppress(KeyboardInterrupt), kept_warm():
        for line in sys.stdin:
            folder = Path(json.loads(line))
            write_json(folder / "answer.json", _answer(folder))
            print(file=answered, flush=True)


if __name__ == "__main__":
    _main()
