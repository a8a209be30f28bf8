"""Programs that were written against the first release's names."""

import subprocess
import sys

import pytest

from support import ROOT, SHARED, needs_shared, tiny_config


@needs_shared
def test_every_released_name_flag_and_setting_is_still_there():
    check = [sys.executable, SHARED / "tools/released.py"]
    done = subprocess.run(check, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_program_trains_and_judges_by_the_old_names(own_run, records_stand):
    from sieve_jax.stages.trajectories import FILE, read_trajectories
    from sieve_jax.workflows import paid, steps, teaching, train
    from sieve_jax.workflows.predictions import CONDITIONS
    from sieve_jax.workflows.run import Run
    from sieve_jax.workflows.shelf import Shelf

    shelf = Shelf(tiny_config())
    run = Run(tiny_config(), own_run, shelf=shelf)
    assert run.shelf is shelf and CONDITIONS["sft"] == ("sft_verifier", "sft_agent")
    (own_run / "judge").rename(own_run / "before")
    assert paid.roles_ahead(run, "grpo") == ["judge"]
    train.check_inputs(run)
    assert train.grpo(run) == own_run / "grpo"
    judged = read_trajectories(own_run / "before" / FILE)
    assert read_trajectories(train.judged(run) / FILE) == judged

    def make(folder):
        teaching.run_judge(run, judged, folder, limit=2)

    mine = run.step("mine", "seed", {"made_from": "x"}, make)
    assert steps.is_done(mine) and steps.settings_of(mine)["input.made_from"] == "x"
    assert {t.id for t in read_trajectories(mine / FILE)} == {"train-0", "train-1"}


def test_a_name_that_never_existed_is_still_an_error():
    with pytest.raises(ImportError):
        from sieve_jax.agent.results import concluded  # noqa: F401
