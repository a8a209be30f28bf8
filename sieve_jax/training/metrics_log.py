"""A stage's metrics, as JSON Lines and for TensorBoard."""

import contextlib
import json
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from sieve_jax import files
from sieve_jax.parallel import hosts

__all__ = ["read_metrics"]

_FORMAT = 1


def read_metrics(directory: Path) -> list[dict[str, Any]]:
    """One row a step. A last line that a kill cut short is left out."""
    path = directory / "metrics.jsonl"
    lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    rows = [json.loads(line) for line in lines]
    for row in rows:
        files.check_format(row.pop("format", None), _FORMAT, path)
    return rows


@contextlib.contextmanager
def metrics_log(directory: Path, done: int) -> Iterator[Callable[[int, dict[str, float]], None]]:
    """Gives `log(step, metrics)`. Rows after step `done` are dropped: those steps will run again."""
    if not hosts.is_lead():
        yield lambda step, metrics: None
        return
    from tensorboardX import SummaryWriter  # Not at the top: see `import_without_torch`.

    path = directory / "metrics.jsonl"
    files.write_rows(path, [row for row in read_metrics(directory) if row["step"] <= done], _FORMAT)
    board = SummaryWriter(str(directory / "tensorboard"), purge_step=done + 1)
    with path.open("a", encoding="utf-8") as file, board:

        def log(step: int, metrics: dict[str, float]) -> None:
            finite = {name: value for name, value in metrics.items() if math.isfinite(value)}
            print(json.dumps({"format": _FORMAT, "step": step, **finite}), file=file, flush=True)
            for name, value in finite.items():
                board.add_scalar(name, value, step)

        yield log
