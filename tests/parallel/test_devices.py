"""One GRPO step gives the same result on any mesh, and on several processes."""

import dataclasses
import json
import os
import shutil
import socket
import subprocess
from pathlib import Path

import numpy as np
import pytest

from sieve_jax import Run, Sources, train
from sieve_jax.agent.results import read_results
from sieve_jax.evidence.records import Cell, Evidence
from sieve_jax.evidence.store import EvidenceStore, write_store
from sieve_jax.training import loop
from sieve_jax.training.metrics_log import read_metrics
from support import TINY_FLAGS, command_line, devices, launch, stored_arrays, tiny_config

EXAMPLES = 8
ROUNDED = {"p_fake": 1e-4, "advantage": 1e-4, "reward": 1e-6, "reward_parts": 2e-6}


def on_two_processes(name, *flags, each=2):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        cluster = f"--coordinator=127.0.0.1:{probe.getsockname()[1]}", "--processes=2"
    env = os.environ | devices(each)
    started = [
        subprocess.Popen(command_line(name, *flags, *cluster, f"--process_id={i}"), env=env)
        for i in range(2)
    ]
    try:
        return [process.wait(timeout=900) for process in started]
    finally:
        for process in started:
            process.kill()


@pytest.fixture(scope="module")
def flags(tiny_run, tmp_path_factory):
    """The examples that a second process gets have no cell, so its episodes end at turn 1."""
    examples = list(EvidenceStore(tiny_run / "evidence").split("train"))[:EXAMPLES]
    for index in loop.order(EXAMPLES, 42, 0, EXAMPLES)[1::2]:
        slots = examples[index].evidence.slots
        empty = Evidence(tuple(dataclasses.replace(s, cells=(Cell(),) * 4) for s in slots))
        examples[index] = dataclasses.replace(examples[index], evidence=empty, clues=())
    evidence = tmp_path_factory.mktemp("evidence")
    write_store(evidence, examples, source={})
    borrowed = f"--evidence={evidence}", f"--agent={tiny_run}", f"--verifier={tiny_run}"
    # Dropout stays on: its masks do not depend on the mesh either.
    return [*TINY_FLAGS, *borrowed, f"--config.grpo.examples={EXAMPLES}", "--config.grpo.steps=1"]


@pytest.fixture(scope="module")
def alone(flags, tmp_path_factory):
    """In this process, which has most of the programs already."""
    given = dict(flag.removeprefix("--").split("=") for flag in flags)
    lent = Sources(**{name: Path(given[name]) for name in ("evidence", "agent", "verifier")})
    config = tiny_config(grpo__examples=EXAMPLES, grpo__steps=1)
    return train(Run(config, tmp_path_factory.mktemp("alone"), lent)).parent


def assert_close(found, expected, tolerance):
    assert found.keys() == expected.keys()
    apart, size = (
        np.linalg.norm(np.concatenate([np.ravel(tree[name]) for name in expected]))
        for tree in ({name: found[name] - expected[name] for name in expected}, expected)
    )
    assert apart < tolerance * size


def assert_same_run(found, expected):
    for log in sorted((expected / "grpo/rollouts").iterdir()):
        theirs = read_results(found / "grpo/rollouts" / log.name)
        for one, other in zip(theirs, read_results(log), strict=True):
            close = {
                name: pytest.approx(getattr(other, name), abs=x) for name, x in ROUNDED.items()
            }
            assert vars(one) == vars(other) | close
    # B starts at zero, so it is what was learnt. Adam hides a gradient's scale; its moment does not.
    for tree, part, tolerance in (("trained", ".b", 2e-2), ("optimiser", ".mu.", 1e-3)):
        arrays = (stored_arrays(run / "grpo/checkpoints", tree) for run in (found, expected))
        assert_close(*({k: v for k, v in a.items() if part in k} for a in arrays), tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("shards", [1, 2, 4], ids=["8x1", "4x2", "2x4"])
def test_eight_devices(flags, alone, tmp_path, shards):
    mesh = f"--config.runtime.model_shards={shards}"
    launch("grpo", *flags, mesh, f"--workdir={tmp_path}", env=devices(8))
    assert_same_run(tmp_path, alone)


@pytest.fixture(scope="module")
def four_devices(flags, tmp_path_factory):
    folder = tmp_path_factory.mktemp("two_processes")
    assert on_two_processes("grpo", *flags, f"--workdir={folder}") == [0, 0]
    return folder


@pytest.mark.slow
def test_two_processes_of_which_one_stops_at_turn_one(four_devices, alone):
    assert_same_run(four_devices, alone)
    assert len(read_metrics(four_devices / "grpo")) == 1
    reads = [r.stats["reads"] for r in read_results(alone / "grpo/rollouts/step_00001.jsonl")]
    first, second = np.reshape(reads, (-1, 2, 4)).swapaxes(0, 1)
    assert first.max() > 1 and second.max() == 0


@pytest.mark.slow
def test_two_processes_sample_again_as_one_does(flags, tmp_path):
    hot = "--config.grpo.temperature=1.6"  # So that some groups are mixed.
    dapo = *flags, hot, "--config.grpo.algorithm=dapo", "--config.grpo.filter=true"
    launch("grpo", *dapo, f"--workdir={tmp_path / 'one'}", env=devices(1))
    assert on_two_processes("grpo", *dapo, f"--workdir={tmp_path / 'two'}", each=1) == [0, 0]
    assert_same_run(tmp_path / "two", tmp_path / "one")
    assert read_metrics(tmp_path / "two/grpo")[0]["rounds"] > 1


@pytest.mark.slow
def test_a_checkpoint_of_four_devices_resumes_on_one_and_on_two(
    flags, alone, four_devices, tmp_path
):
    def resumed(run, count):
        folder = shutil.copytree(run, tmp_path / f"{run.name}-{count}")
        launch("grpo", *flags, "--config.grpo.steps=2", f"--workdir={folder}", env=devices(count))
        return folder

    expected = resumed(alone, 1)
    for count in (1, 2):
        assert_same_run(resumed(four_devices, count), expected)


@pytest.mark.slow
def test_key_value_heads_split_over_devices_sample_what_the_trainer_scores(qwen_folder):
    models = [f"--config.{role}.model={qwen_folder}" for role in ("agent", "verifier")]
    small = "--config.env.images=3", "--config.grpo.group=2", "--config.runtime.model_shards=2"
    done = launch(
        "doctor", "--config=demo", *models, *small, "--trial=1024", "--json", env=devices(2)
    )
    (step,) = json.loads(done.stdout)["trial"]
    assert step["ok"] and step["sampler_gap"] < 1e-4 and step["tokens"] > 960


@pytest.mark.slow
def test_every_stage_runs_on_two_processes_with_sharded_weights(tmp_path):
    short = "--config.sft_agent.epochs=1", "--config.sft_verifier.epochs=1", "--config.grpo.steps=1"
    launch("grpo", *TINY_FLAGS, *short, f"--workdir={tmp_path / 'one'}", env=devices(1))
    shared = "--config.runtime.model_shards=2", f"--workdir={tmp_path / 'two'}"
    assert on_two_processes("grpo", *TINY_FLAGS, *short, *shared) == [0, 0]
    for stage in ("sft_agent", "sft_verifier"):
        one, two = ([r["loss"] for r in read_metrics(tmp_path / n / stage)] for n in ("one", "two"))
        assert two == pytest.approx(one, rel=1e-3)
    assert (tmp_path / "two/eval/test/metrics.json").exists()
