"""A finished evaluation as its folder holds it: all that a report needs, without any model."""

import dataclasses
import urllib.parse
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from sieve_jax import files
from sieve_jax.errors import UserError

__all__ = ["BASELINES", "Evaluated", "in_order", "is_agent", "is_policy", "predictions_file"]

_FORMAT = 1
# The conditions in which a model chooses what to read.
AGENTS = ("base_agent", "endpoint", "sft", "grpo", "grpo_best")
BASELINES = ("majority", "zero_shot", "claim_only", "evidence_only", "random", "exhaustive")
CONDITION_ORDER = (*BASELINES, *AGENTS)


def is_policy(condition: str) -> bool:
    """Whether it is a user's own, named as `file.py:function`."""
    return ":" in condition


def is_agent(condition: str) -> bool:
    return condition in AGENTS or is_policy(condition)


def predictions_file(directory: Path, condition: str) -> Path:
    """In an evaluation's folder. A policy's name may hold a path, which is escaped."""
    return directory / f"{urllib.parse.quote(condition, safe='').replace('%3A', '+')}.jsonl"


def in_order(conditions: Iterable[str]) -> list[str]:
    """The distinct names as tables list them: the paper's order, then any others."""
    names = dict.fromkeys(conditions)
    return [name for name in dict.fromkeys([*CONDITION_ORDER, *names]) if name in names]


@dataclasses.dataclass(frozen=True)
class Evaluated:
    dataset: str  # "fakesv", "fakett", "fakevv", "manifest" or "generated".
    split: str
    settings: dict[str, Any]  # By dotted name: what the models were trained and tested with.
    metrics: dict[str, dict[str, Any]]  # By condition.
    analyses: dict[str, Any]
    stages: dict[str, str]  # Each trained step's folder.
    # Each condition's predictions, if it was read from a folder.
    logs: dict[str, Path] = dataclasses.field(default_factory=dict, compare=False)

    def write(self, directory: Path) -> None:
        """`metrics.json` has only conditions at its top level, so `summary.json` has the version."""
        files.write_json(directory / "metrics.json", self.metrics)
        rest = {
            name: value for name, value in vars(self).items() if name not in ("metrics", "logs")
        }
        files.write_json(directory / "summary.json", {"format": _FORMAT, **rest})

    @staticmethod
    def exists(workdir: Path, split: str) -> bool:
        return (workdir / "eval" / split / "summary.json").exists()

    @classmethod
    def read(cls, workdir: Path, split: str) -> "Evaluated":
        path = workdir / "eval" / split / "summary.json"
        if not path.exists():
            raise UserError(
                f"{workdir} has no evaluation of the `{split}` split. Run `eval --workdir={workdir} "
                f"--split={split}` first."
            )
        summary = files.read_json(path)
        version = summary.pop("format", None) if isinstance(summary, dict) else None
        files.check_format(version, _FORMAT, path)
        summary["stages"] = {step: str(workdir / at) for step, at in summary["stages"].items()}
        metrics = files.read_json(path.with_name("metrics.json"))
        logs = {name: predictions_file(path.parent, name) for name in metrics}
        return cls(**summary, metrics=metrics, logs=logs)
