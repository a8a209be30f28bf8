"""`calibration.json`: a run's calibration, and the models that it holds for."""

from collections.abc import Mapping
from pathlib import Path

from sieve_jax import files
from sieve_jax.errors import UserError
from sieve_jax.evaluation.calibration import Calibration
from sieve_jax.runs import step_record

__all__ = ["read_calibration", "write_calibration"]

_FILE, _FORMAT = "calibration.json", 1


def write_calibration(workdir: Path, calibration: Calibration, models: Mapping[str, Path]) -> None:
    """`models` has the folder of each step behind the verdicts."""
    record = {"format": _FORMAT, **calibration._asdict(), "models": _identities(models)}
    files.write_json(workdir / _FILE, record)


def read_calibration(workdir: Path, models: Mapping[str, Path]) -> Calibration | None:
    """None unless one was fitted to just these models."""
    if not (path := workdir / _FILE).exists():
        return None
    stored = files.read_json(path)
    files.check_format(stored.get("format") if isinstance(stored, dict) else None, _FORMAT, path)
    values = [stored.get(name) for name in Calibration._fields]
    if not all(isinstance(value, int | float) for value in values):
        raise UserError(f"{path} is damaged. Delete it; `eval` writes it again.")
    return Calibration(*values) if stored.get("models") == _identities(models) else None


def _identities(models: Mapping[str, Path]) -> dict[str, str]:
    return {step: step_record.identity(folder) for step, folder in models.items()}
