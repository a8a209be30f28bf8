import threading

import pytest
from scripted_endpoint import Server

from sieve_jax import files
from sieve_jax.agent.results import read_results
from sieve_jax.pipeline import lock
from sieve_jax.pipeline.steps import MAKERS
from sieve_jax.stages import grpo as grpo_stage
from sieve_jax.training.metrics_log import read_metrics

pytestmark = pytest.mark.usefixtures("no_figures")


def borrowed(run):
    return files.read_json(run / "borrowed.json")["steps"]


def test_a_sweep_shares_shards_and_resumes(
    sieve, tiny_run, tmp_path, documented_terms, monkeypatch, compiles
):
    before = sorted(tiny_run.rglob("*"))
    chosen = "--variants=outcome_only", "--grid=my_terms.py:wordiness=0,-0.01"
    flags = "--train", tiny_run, f"--workdir={tmp_path}", *chosen, "--json"
    home = tmp_path / "ablate/seed-42"
    assert sieve("ablate", *flags, "--shard=1/3") == {"unfinished": 2}
    assert [path.name for path in home.iterdir()] == ["outcome_only"]

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(grpo_stage, "grpo_step", interrupt)
        sieve("ablate", *flags, status=130)
    trained = (home / "outcome_only/grpo/metrics.jsonl").read_bytes()
    compiles.clear()
    tables = sieve("ablate", *flags)["tables"]
    assert (home / "outcome_only/grpo/metrics.jsonl").read_bytes() == trained
    assert not [name for name in compiles if "accumulate" in name]

    # A weight of 0 is `full` again, so there are three runs. Only GRPO was trained, and only twice.
    (wordy,) = home.glob("my_terms*")
    assert sorted(home.glob("*/*/step.json")) == [
        run / "grpo/step.json" for run in (wordy, home / "outcome_only")
    ]
    assert {borrowed(run)["sft_verifier"] for run in home.iterdir()} == {
        str(tiny_run / "sft_verifier")
    }
    assert sorted(tiny_run.rglob("*")) == before

    # From the same agent and seed, step 1 has the same rollouts, under each variant's reward.
    logged = read_results(tiny_run / "grpo/rollouts/step_00001.jsonl")
    full, outcome, termed = (
        read_metrics(run / "grpo")[0]["reward"] for run in (tiny_run, home / "outcome_only", wordy)
    )
    paid = [0.2 if r.reads and r.verdict == r.label else -1 for r in logged]
    assert outcome == pytest.approx(sum(paid) / 8)
    assert termed == pytest.approx(full - sum(r.tokens for r in logged) / 8 / 1e4, abs=1e-6)

    assert [row["setting"] for row in tables["rewards"]] == ["sft", "outcome_only", "full"]
    assert [row["setting"] for row in tables["grid"]] == [
        "sft",
        "my_terms.py:wordiness=-0.01",
        "full",
    ]
    assert [row["comparison"] for row in tables["variants"]] == [
        "outcome_only minus full",
        "my_terms.py:wordiness=-0.01 minus full",
    ]
    own = files.read_json(tiny_run / "eval/test/metrics.json")["grpo"]
    assert tables["rewards"][-1]["reads"] == own["mean_reads"]
    assert sieve("report", tmp_path, "--json")["tables"]["rewards"] == tables["rewards"]
    named = sieve("report", f"ours={tmp_path}", "--json")["tables"]["rewards"]
    assert [row["setting"] for row in named[1:]] == ["ours outcome_only", "ours"]

    documented_terms.write_text(documented_terms.read_text().replace("100", "50"))
    assert "input.my_terms.py:wordiness" in sieve("ablate", *flags, status=2)


@pytest.mark.slow
def test_a_new_seed_and_no_notes_train_only_what_they_change(
    sieve, tiny_run, tmp_path, monkeypatch
):
    made = []

    def pretend(job):
        made.append(str(job.folder.relative_to(tmp_path / "ablate")))
        (job.folder / "trajectories.jsonl").touch()

    # The steps themselves are the trainer's, and are tested with it. This is about which are run.
    for name in MAKERS:
        monkeypatch.setitem(MAKERS, name, pretend)
    monkeypatch.setattr("sieve_jax.workflows.sweep.evaluate", lambda *_, **__: None)
    grid = tmp_path / "grid.json"
    files.write_json(grid, [{"name": "slow", "sft_verifier.learning_rate": 1e-5}])
    flags = "--train", tiny_run, f"--workdir={tmp_path}", f"--evidence={tiny_run}"
    sieve("ablate", *flags, "--seeds=42,7", "--variants=no_notes", f"--grid={grid}")
    own_verifier = ["agent_rollouts", "judge", "sft_verifier"]
    variants = [
        "no_notes/sft_agent",
        "no_notes/grpo",
        *(f"slow/{s}" for s in (*own_verifier, "grpo")),
    ]
    shared = [f"shared/{step}" for step in ("teacher", "sft_agent", *own_verifier)]
    assert made == [
        *(f"seed-42/{step}" for step in variants),
        *(f"seed-7/{step}" for step in (*shared, "full/grpo", *variants)),
    ]
    verifier = borrowed(tmp_path / "ablate/seed-7/no_notes")["sft_verifier"]
    assert verifier == str(tmp_path / "ablate/seed-7/shared/sft_verifier")


def test_a_variant_that_diverges_is_noted_and_the_rest_go_on(sieve, tiny_run, tmp_path):
    grid = "--grid=grpo.learning_rate=9e29,1e-4"
    shown = sieve("ablate", "--train", tiny_run, f"--workdir={tmp_path}", grid, "--json")
    assert len(shown["tables"]["variants"]) == 1 and shown["unfinished"] == 0
    for text in ((tmp_path / "ablate/grid.md").read_text(), sieve("report", tmp_path)):
        assert "learning_rate=9e+29 diverged with seed 42" in text


def test_a_shard_waits_for_the_one_that_trains_a_seeds_stages(tmp_path, monkeypatch):
    order, waiting = [], threading.Event()
    monkeypatch.setattr(lock, "print", lambda *_, **__: waiting.set(), raising=False)

    def second():
        with lock.locked(tmp_path, wait=True):
            order.append("second")

    thread = threading.Thread(target=second)
    with lock.locked(tmp_path, wait=True):
        thread.start()
        assert waiting.wait(30)
        order.append("first")
    thread.join()
    assert order == ["first", "second"]


def test_an_endpoint_is_not_called_unasked(sieve, tiny_run, tmp_path):
    with Server() as server:
        urls = [f"--config.{role}.base_url={server.url}" for role in ("teacher", "judge")]
        flags = "--config=demo", "--config.teacher.kind=endpoint", f"--evidence={tiny_run}", *urls
        refusal = sieve("ablate", "--train", *flags, f"--workdir={tmp_path}", status=2)
    assert "--allow_paid" in refusal


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--shard=2/2", "i from 0 to n-1"),
        ("--shard=", "i from 0 to n-1"),
        ("--seeds=42,x", "whole numbers"),
        ("--variants=no_note", "Did you mean 'no_notes'"),
        ("--grid=grpo.group=1,4", "2 or more"),
        ("--grid=grpo.algorithm=dapo,ppo", "one of sieve, grpo"),
        ("--conditions=absent.py:f", "absent.py, which is not found"),
        ("--grid=read_cost=0:1:2000", "limit of 1,000"),
        ("--grid=absent.py:f=1", "absent.py, which is not found"),
        ("--config.sft_agent.epochs=1", "sft_agent.epochs: "),
        ("--split=tset", "Did you mean 'test'"),
    ],
)
def test_a_bad_sweep_is_refused_before_any_training(sieve, tiny_run, tmp_path, flag, cause):
    assert cause in sieve("ablate", "--train", tiny_run, f"--workdir={tmp_path}", flag, status=2)
    assert not (tmp_path / "ablate").exists()
