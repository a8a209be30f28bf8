"""The step benchmark's sides do the same work. Its timings are not tested."""

import json
import subprocess
import sys

import pytest

from support import ROOT, SMOLVLM
from tiny_models import write_qwen


def benchmark(*flags):
    command = [sys.executable, str(ROOT / "benchmarks/step.py"), *flags]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.slow
def test_the_peers_agree_with_us_on_a_qwen_agent_and_verifier(qwen_folder, tmp_path):
    done = benchmark(
        *("--json", "--quick", "--transcript=compact", "--rehearse", "--recompute"),
        f"--config.agent.model={qwen_folder}",
        f"--config.verifier.model={write_qwen(tmp_path, tied=True)}",
        "--config.protocol.frame_pixels=4096",
        "--config.protocol.thumbnail_pixels=2048",
    )
    assert done.returncode == 0, done.stderr[-3000:]
    found = json.loads(done.stdout)
    for peer in ("usual", "tuned"):
        assert found["sides"][peer]["logp_gap"] < 0.015
        assert found["sides"][peer]["gradient_gap"] < 0.02
        assert found["speedup"][peer].keys() == {"rollout", "verify", "update", "step"}


@pytest.mark.slow
def test_the_peers_agree_with_us_on_smolvlm():
    done = benchmark("--json", "--quick", "--reads=2")
    assert done.returncode == 0, done.stderr[-3000:]
    sides = json.loads(done.stdout)["sides"]
    for peer in ("usual", "tuned"):
        assert sides[peer]["logp_gap"] < 0.04
        assert sides[peer]["gradient_gap"] < 0.05


def test_random_weights_name_a_model_whose_shape_is_not_known():
    done = benchmark("--random_weights")
    assert done.returncode == 2
    assert f"not {SMOLVLM}" in done.stderr


@pytest.mark.slow
def test_random_weights_are_the_same_on_every_side():
    with_a_small_release = (
        "from sieve_jax.models.stand_ins import RELEASED\n"
        "RELEASED['Qwen/small'] = (2, 32, 64, 8, True, (2, 64, 64, [0]))\n"
        "import step\n"
        "step.command.run(step.main)"
    )
    flags = (
        *("--json", "--quick", "--reads=2", "--transcript=compact", "--peers=tuned"),
        *("--random_weights", "--config=fakesv"),
        *("--config.agent.model=Qwen/small", "--config.verifier.model=Qwen/small"),
        *("--config.protocol.frame_pixels=65536", "--config.protocol.thumbnail_pixels=65536"),
    )
    command = [sys.executable, "-c", with_a_small_release, *flags]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT / "benchmarks")
    assert done.returncode == 0, done.stderr[-3000:]
    tuned = json.loads(done.stdout)["sides"]["tuned"]
    assert tuned["logp_gap"] < 0.015
    assert tuned["gradient_gap"] < 0.02
