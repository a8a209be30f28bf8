"""The demo run that each release wrote opens whole, and no finished step is redone."""

import json
import tarfile

import pytest

from sieve_jax import (
    EvidenceStore,
    Predictor,
    Run,
    Sources,
    UserError,
    load_config,
    load_run,
    train,
)
from sieve_jax.agent.results import read_results
from sieve_jax.evaluation.episodes import run_agent
from sieve_jax.runs.graph import path_to
from sieve_jax.training.metrics_log import read_metrics
from support import SHARED, needs_shared

pytestmark = [needs_shared, pytest.mark.usefixtures("no_figures")]


@pytest.fixture(scope="module", params=["cfcf048", "a4c9b8c"])
def old(tmp_path_factory, request):
    folder = tmp_path_factory.mktemp(request.param)
    with tarfile.open(SHARED / f"released/{request.param}-demo-run.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder / "demo"


def is_oldest(old):
    return old.parent.name.startswith("cfcf048")


def opened(old, **overrides):
    return Run(load_config(str(old / "config.json"), overrides), old)


def test_it_plays_the_same_episodes(old):
    run, examples = opened(old), list(EvidenceStore(old / "evidence").split("test"))[:64]
    agent = run.models.after_grpo(old / "sft_agent", old / "grpo")
    verifier = run.models.after_sft("verifier", old / "sft_verifier")
    played = run_agent(agent, verifier, examples, run.rules, run.config)
    for now, then in zip(played, read_results(old / "eval/test/grpo.jsonl")[:64], strict=True):
        newer = {"p_fake": pytest.approx(then.p_fake, abs=1e-4), "replies": now.replies}
        assert vars(now) == vars(then) | newer | {"cut_cells": 0}


def test_what_its_logs_lack_is_worked_out(old, sieve):
    table, logged = load_run(old).rollouts(), load_run(old).metrics()
    by_step = table.groupby("step")
    assert by_step.reward.mean().tolist() == pytest.approx(logged.reward.tolist(), abs=1e-5)
    assert by_step.kept.mean().tolist() == pytest.approx(logged.kept_groups.tolist())
    assert logged.paper_reward.tolist() == pytest.approx(logged.reward.tolist(), abs=1e-5)
    assert table.claim.notna().all() and load_run(old).predictions("sft").correct.all()
    shown = sieve("trail", old / "grpo/rollouts/step_00001.jsonl", "--transcript")
    assert ("they are rebuilt" in shown) == is_oldest(old) and table.claim[0] in shown


def test_every_command_reads_it(old, sieve, tmp_path):
    assert sieve("show", old).count("test-399") == 1
    assert sieve("ablate", old, "--json")["rollouts"] == 16 * 64
    chance = 67.5 if is_oldest(old) else 67.75
    rows = {row["setting"]: row for row in sieve("report", old, "--json")["tables"]["main"]}
    assert [rows[name]["accuracy"] for name in ("random", "sft", "grpo")] == [chance, 100, 100]
    logged = read_results(old / "eval/test/grpo.jsonl")[0]
    assert sieve("trail", old / "eval/test/grpo.jsonl", "--json")["p_fake"] == logged.p_fake
    assert len(sieve("export", f"--workdir={old}", "--json")) == 3
    assert sieve("eval", f"--workdir={old}", "--conditions=majority", "--json")["majority"]
    found = sieve("eval", f"--workdir={old}", "--split=val", "--conditions=grpo", "--json")
    assert found["grpo"]["accuracy"] > 0.95

    slots = [{"start": 0, "end": 1, "ocr": "a caption"}]
    (tmp_path / "rows.jsonl").write_text(json.dumps({"id": "a", "claim": "b", "slots": slots}))
    (found,) = Predictor(run=old, workdir=tmp_path).predict_manifest(tmp_path / "rows.jsonl")
    assert [read.text for read in found.trail] == ["a caption"]
    assert len(found.warnings) == 1 and "generated data" in found.warnings[0]
    for bundle in old.parent.glob("detector"):
        theirs = Predictor(run=bundle)._detector
        assert theirs.judge([found.example])[0].p_fake == pytest.approx(found.p_fake, abs=1e-5)
        assert theirs.calibration(constrained=False).examples == 100
        assert not theirs.calibration(constrained=True)


def test_a_cut_file_of_it_is_refused(old, tmp_path):
    path = old / "teacher/trajectories.jsonl"
    whole = path.read_bytes()
    run = Run(opened(old).config, tmp_path, Sources(evidence=old, trajectories=old))
    try:
        path.write_bytes(b"".join(whole.splitlines(keepends=True)[:100]))
        with pytest.raises(UserError, match=r"trajectories\.jsonl (has 100 of its|is damaged)"):
            train(run, "sft_agent")
    finally:
        path.write_bytes(whole)


@pytest.mark.slow
def test_it_trains_on(old):
    def stamps():
        earlier = [old / step / "step.json" for step in path_to("grpo", opened(old).config)[1:-1]]
        return [path.stat().st_mtime_ns for path in (old / "evidence/store.json", *earlier)]

    before, logged = stamps(), read_metrics(old / "grpo")
    train(opened(old, **{"grpo.steps": 17}))
    *earlier, last = read_metrics(old / "grpo")
    assert (earlier, last["step"], stamps()) == (logged, 17, before)
