"""`teacher`, `sft_agent`, `judge`, `sft_verifier` and `grpo`: each trains a run up to its step."""

from pathlib import Path

from absl import logging

from sieve_jax.diagnostics.preflight import Findings, listed, preflight, try_python_terms
from sieve_jax.errors import UserError, collected, unknown
from sieve_jax.parallel import hosts
from sieve_jax.runs import costs, step_record
from sieve_jax.runs.graph import STEPS, path_to
from sieve_jax.runs.run import Run

__all__ = ["examine_run", "steps_ahead", "train"]


def train(run: Run, step: str = "grpo", limit: int | None = None) -> Path:
    """Runs `step` after whichever earlier steps are missing, and gives its folder.

    With `limit`, the teacher or the judge is tried on so many examples, which finishes no step.
    """
    if step not in STEPS:
        raise unknown("step", step, STEPS)
    check_ready(run, ahead := steps_ahead(run, step, limit))
    with run.locked():
        if "grpo" in ahead:  # These need the records, which the preflight does not make.
            try_python_terms(run.config, run.evidence)
        return run.make(step, limit)


def steps_ahead(run: Run, step: str, limit: int | None = None) -> list[str]:
    """The steps that `train` would run, in order."""
    own = (name for name in path_to(step, run.borrowed) if name not in run.borrowed)
    missing = [name for name in own if not _is_current(run, name)]
    return [*missing, step] if limit and step not in missing else missing


def check_ready(run: Run, ahead: list[str]) -> None:
    """Raises with all that would stop the steps `ahead`, and with any cost that was not agreed to."""
    found = examine_run(run, ahead, probe=True)
    if found.has_data:
        unasked = [name for name in ahead if name not in run.paid_steps]
        with collected(found.problems):
            costs.refuse_unasked(run.estimates(unasked, unprepared=found.unprepared))
    if found.problems:
        raise UserError(listed(found.problems))


def examine_run(run: Run, ahead: list[str], probe: bool) -> Findings:
    """The preflight, with its warnings logged."""
    found = preflight(run, ahead, probe)
    for warning in found.warnings if hosts.is_lead() else ():
        logging.warning(warning)
    return found


def _is_current(run: Run, step: str) -> bool:
    """A finished step is ahead again if it may train on. Other changes are refused when it is made."""
    folder, grows = run.folder(step), step == "grpo"
    if not step_record.is_done(folder):
        return False
    return not grows or run.config.grpo.steps <= step_record.settings_of(folder)["grpo.steps"]
