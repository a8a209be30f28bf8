"""`teacher`, `sft_agent`, `judge`, `sft_verifier` and `grpo`: each trains a run up to its step."""

from pathlib import Path

from sieve_jax.errors import unknown
from sieve_jax.models.hub import model_spec
from sieve_jax.runs import costs, step_record
from sieve_jax.runs.graph import STEPS, path_to
from sieve_jax.runs.loader import SCRATCH
from sieve_jax.runs.players import check_player
from sieve_jax.runs.run import Run

__all__ = ["steps_ahead", "train"]


def train(run: Run, step: str = "grpo", limit: int | None = None) -> Path:
    """Runs `step` after whichever earlier steps are missing, and gives its folder.

    With `limit`, the teacher or the judge is tried on so many examples, which finishes no step.
    """
    if step not in STEPS:
        raise unknown("step", step, STEPS)
    ahead = steps_ahead(run, step, limit)
    check_ready(run, ahead)
    with run.locked():
        costs.refuse_unasked(run.estimates([name for name in ahead if name not in run.paid_steps]))
        return run.make(step, limit)


def steps_ahead(run: Run, step: str, limit: int | None = None) -> list[str]:
    """The steps that `train` would run, in order."""
    own = (name for name in path_to(step, run.borrowed) if name not in run.borrowed)
    missing = [name for name in own if not step_record.is_done(run.folder(name))]
    return [*missing, step] if limit and step not in missing else missing


def check_ready(run: Run, ahead: list[str]) -> None:
    """Finds missing keys, data and models before hours are spent on the steps in front of them."""
    for name in ahead:
        if STEPS[name].estimate:
            check_player(name, run.config[name], name in run.paid_steps)
    run.check_data()
    # A borrowed adapter needs the config's model too.
    for name in [*ahead, *(step for step in STEPS if step in run.borrowed and ahead)]:
        role = STEPS[name].base_model
        if role and run.config[role].model != SCRATCH and not step_record.is_done(run.folder(name)):
            model_spec(run.config[role].model)
