"""The child process of `predict`, which thereby keeps torch apart from JAX.

`python -m data_prep.for_predict DIR` reads DIR/request.json and DIR/config.json. It writes records
to DIR, and DIR/answer.json: every row, in order, with its error if it has one; or the user's mistake.
"""

import sys
from pathlib import Path
from typing import Any

from data_prep import pipeline
from data_prep.datasets.manifest import read_manifest
from data_prep.datasets.rows import Place, Row, Video, check_rows
from data_prep.datasets.sources import Dataset
from data_prep.datasets.tables import as_text
from data_prep.errors import printable
from sieve_jax.configs.load import load_config
from sieve_jax.errors import UserError
from sieve_jax.files import read_json, write_json

__all__: list[str] = []


def _rows(folder: Path) -> list[dict[str, Any]]:
    request, config = read_json(folder / "request.json"), load_config(str(folder / "config.json"))
    if "manifest" in request:
        # Nothing is trained or scored here, so splits mean nothing.
        rows = [r._replace(split="test") for r in read_manifest(Path(request["manifest"]), config)]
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


def _main(folder: Path) -> None:
    answer: dict[str, Any]
    try:
        answer = {"rows": _rows(folder)}
    except (UserError, OSError) as error:
        answer = {"mistake": printable(str(error))}
    except KeyboardInterrupt:
        sys.exit(130)
    write_json(folder / "answer.json", answer)


if __name__ == "__main__":
    _main(Path(sys.argv[1]))
