"""`trail`: the trail of a logged episode."""

import json
import shutil

import pytest

from sieve_jax.agent.results import read_results
from sieve_jax.errors import UserError
from sieve_jax.stages.trajectories import read_trajectories
from sieve_jax.workflows.trail import logged_trail
from support import launch

ROLLOUTS = "grpo/rollouts/step_00001.jsonl"


def reads(found):
    return [[read.slot, read.channel] for read in found.trail]


def test_the_command_shows_an_evaluated_episode(tiny_run, tmp_path):
    log = tiny_run / "eval/test/grpo.jsonl"
    logged = max(read_results(log), key=lambda result: len(result.reads))
    done = launch("trail", log, f"--id={logged.id}", f"--html={tmp_path}/t.html", "--json")
    shown = json.loads(done.stdout)
    assert (shown["verdict"], shown["p_fake"]) == (logged.verdict, logged.p_fake)
    assert [[read["slot"], read["channel"]] for read in shown["trail"]] == logged.reads != []
    assert [read["note"] for read in shown["trail"]] == logged.notes
    assert len(shown["warnings"]) == 1  # Of generated data, and not of another verifier.
    assert (tmp_path / "t.html").read_text().count('<li id="read-') == len(logged.reads)


def test_a_training_episode_is_chosen_by_example_and_rollout(tiny_run):
    logged = read_results(tiny_run / ROLLOUTS)[4 + 2]
    found, influence = logged_trail(tiny_run / ROLLOUTS, logged.id, 3)
    assert (found.example.id, reads(found)) == (logged.id, logged.reads)
    assert found.p_fake == influence.after[-1] == logged.p_fake


def test_a_teachers_episode_gets_the_verdict_of_the_verifier(tiny_run):
    log = tiny_run / "teacher/trajectories.jsonl"
    found, influence = logged_trail(log)
    assert [read.note for read in found.trail] == [
        r["note"] for r in read_trajectories(log)[0].reads
    ]
    assert found.p_fake == influence.after[-1]
    assert "This log has no verdicts" in found.warnings[-1]


def test_a_verdict_that_the_verifier_would_not_give_is_pointed_out(tiny_run, tmp_path):
    row = json.loads((tiny_run / "eval/test/sft.jsonl").read_text().splitlines()[0])
    log = tmp_path / "sft.jsonl"
    log.write_text(json.dumps(row | {"p_fake": (row["p_fake"] + 0.5) % 1}))
    with pytest.raises(UserError, match="--run"):
        logged_trail(log)
    with pytest.raises(UserError, match="--evidence"):
        logged_trail(log, run=tiny_run)
    found, influence = logged_trail(log, run=tiny_run, evidence=tiny_run)
    assert "not of the verifier" in found.warnings[-1]
    assert influence.after[-1] == pytest.approx(row["p_fake"], abs=1e-4)


def test_what_the_log_lacks_is_named(tiny_run, tmp_path):
    with pytest.raises(UserError, match="no episode of 'nobody'"):
        logged_trail(tiny_run / ROLLOUTS, "nobody")
    with pytest.raises(UserError, match=r"no rollout 9 .* which has 8"):
        logged_trail(tiny_run / ROLLOUTS, rollout=9)
    other = shutil.copy(tiny_run / "teacher/trajectories.jsonl", tmp_path / "other.jsonl")
    with pytest.raises(UserError, match="does not hold judged episodes"):
        logged_trail(other)
