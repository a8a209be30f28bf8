"""`borrowed.json`: the steps that a run takes from other folders, and how it finds them again."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from sieve_jax import files
from sieve_jax.errors import UserError
from sieve_jax.evidence.store import EvidenceStore
from sieve_jax.runs import step_record
from sieve_jax.runs.graph import STEPS

__all__ = ["locate", "remembered", "where"]

_FORMAT = 1
FLAGS = {"evidence": "evidence"} | {name: step.flag for name, step in STEPS.items() if step.flag}
_MODELS = [name for name, step in STEPS.items() if step.flag and step.base_model]


def locate(workdir: Path, step: str) -> Path:
    """The folder of a run's step, its own or borrowed."""
    return where(workdir, step, remembered(workdir))


def where(workdir: Path, step: str, borrowed: Mapping[str, Path]) -> Path:
    """As `locate`, given what the run borrows. Raises if the step's folder has gone."""
    if step not in borrowed or borrowed[step].exists():
        return borrowed.get(step, workdir / step)
    gone = [name for name, path in borrowed.items() if name in FLAGS and not path.exists()]
    flags = " ".join(f"--{FLAGS[name]}=FOLDER" for name in gone)
    how = f"Give its new place once, as in `sieve eval --workdir={workdir} {flags}`"
    advice = f"{how}, and the run remembers it." if step in FLAGS else "Run `ablate --train` again."
    raise UserError(f"{workdir} borrows {borrowed[step]}, which is not there any more. {advice}")


def remember(workdir: Path, borrowed: Mapping[str, Path], known: Iterable[str] = ()) -> None:
    """Stores each step's place, both absolute and from the run, and a mark of the `known` ones."""
    marks = _read(workdir).get("marks", {}) | {s: m for s in known if (m := _mark(borrowed[s]))}
    record = {
        "format": _FORMAT,
        "steps": {step: str(path) for step, path in borrowed.items()},
        "relative": {s: os.path.relpath(path, workdir.resolve()) for s, path in borrowed.items()},
        "marks": {step: marks.get(step) for step in borrowed},
    }
    files.write_json(workdir / "borrowed.json", record)


def remembered(workdir: Path, given: Mapping[str, Path] | None = None) -> dict[str, Path]:
    """Where each borrowed step is now. One that has moved to a `given` place is remembered there."""
    record, given, found = _read(workdir), given or {}, {}
    for step, text in record.get("steps", {}).items():
        old, marks = Path(text), _marks(workdir, record, step)
        # The first release stored no relative path. Runs that move together are usually siblings.
        relative = record.get("relative", {}).get(step, f"../{old.parent.name}/{old.name}")
        places = workdir / relative, old
        found[step] = next((p.resolve() for p in places if _mark(p) in marks), old)

    def moved_to(step: str) -> Iterator[Path]:
        places = [given.get(step), *(path.parent / found[step].name for path in given.values())]
        return (path for path in places if path and _mark(path) in _marks(workdir, record, step))

    def replaced(step: str) -> bool:
        """Whether another model has taken its place. Later steps notice other data themselves."""
        mark = record.get("marks", {}).get(step)
        return bool(mark and step in _MODELS and _mark(found[step]) not in ("", mark))

    lost = [step for step, path in found.items() if not path.exists() or replaced(step)]
    if moved := {step: path for step in lost if (path := next(moved_to(step), None))}:
        found |= moved
        if os.access(workdir, os.W_OK):
            remember(workdir, found, moved)
    if others := [step for step in found if step not in given and replaced(step)]:
        flags = " ".join(f"--{FLAGS[step]}=FOLDER" for step in others)
        raise UserError(
            f"{workdir} borrowed {found[others[0]]}, which now holds another model. Say which to "
            f"use, with {flags}."
        )
    return found


def _mark(folder: Path) -> str:
    """Tells one finished step, or one set of records, from another. Empty if there is none."""
    with contextlib.suppress(UserError):  # Damage is reported when the step is used.
        if step_record.is_finished(folder):
            return step_record.identity(folder)
        return EvidenceStore(folder).fingerprint[:16]
    return ""


def _marks(workdir: Path, record: dict[str, Any], step: str) -> list[Any]:
    """What the step's mark may be. The first release stored none, but its steps list their inputs."""
    if mark := record.get("marks", {}).get(step):
        return [mark]
    own = (step_record.read(workdir / name).get("settings", {}) for name in STEPS)
    return [v for settings in own for k, v in settings.items() if k.startswith("input.") and v]


def _read(workdir: Path) -> dict[str, Any]:
    path = workdir / "borrowed.json"
    if not path.exists():
        return {}
    stored = files.read_json(path)
    files.check_format(stored.get("format"), _FORMAT, path)
    return stored
