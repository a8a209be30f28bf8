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
        *("--json", "--quick", "--uneven", "--transcript=compact"),
        f"--config.agent.model={qwen_folder}",
        f"--config.verifier.model={write_qwen(tmp_path, tied=True)}",
        "--config.protocol.frame_pixels=4096",
        "--config.protocol.thumbnail_pixels=2048",
        "--config.protocol.reply_tokens=256",  # Nearly every letter is a token here.
        "--config.protocol.context=16384",
    )
    assert done.returncode == 0, done.stderr[-3000:]
    found = json.loads(done.stdout)
    for peer in ("usual", "tuned"):
        assert found["sides"][peer]["logp_gap"] < 0.015
        assert found["sides"][peer]["gradient_gap"] < 0.05
        assert found["speedup"][peer].keys() >= {"rollout", "verify", "update", "step"}


@pytest.mark.slow
def test_the_peers_agree_with_us_on_smolvlm():
    done = benchmark("--json", "--quick", "--reads=2", "--dtype=float32")
    assert done.returncode == 0, done.stderr[-3000:]
    sides = json.loads(done.stdout)["sides"]
    for peer in ("usual", "tuned"):
        assert sides[peer]["logp_gap"] < 1e-3
        assert sides[peer]["gradient_gap"] < 1e-3


def test_random_weights_name_a_model_whose_shape_is_not_known():
    done = benchmark("--random_weights")
    assert done.returncode == 2
    assert f"not {SMOLVLM}" in done.stderr


def card(out, *flags):
    command = [sys.executable, str(ROOT / "benchmarks/card.py"), f"--out={out}", "--small", *flags]
    done = subprocess.run(command, capture_output=True, text=True)
    return done, json.loads(out.read_text())


@pytest.mark.slow
def test_the_card_s_rehearsal_takes_the_gpu_s_path_and_has_one_set_of_random_weights(tmp_path):
    done, found = card(tmp_path / "card.json")
    assert done.returncode == 0, done.stderr[-3000:]
    assert found["finished"]
    assert found["sides"]["ours"]["kernels"]["sampler"] == "cudnn_emulated"
    assert found["sides"]["tuned"]["logp_gap"] < 0.015
    assert found["sides"]["tuned"]["gradient_gap"] < 0.02


@pytest.mark.slow
def test_the_card_s_command_stops_in_time_with_what_it_has(tmp_path):
    done, found = card(tmp_path / "card.json", "--minutes=0.02")
    assert done.returncode == 2 and "Stopped after" in done.stderr
    assert found == {"finished": False}
