"""How work is shared between replicas changes no result."""

import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from sieve_jax.parallel import sharding
from sieve_jax.parallel.programs import Program
from sieve_jax.training.batches import MicroBatch, deal
from support import devices


@pytest.fixture(scope="module")
def on_two_devices(qwen_folder):
    script = Path(__file__).with_name("two_devices.py")
    env = devices(2) | {"PYTHONPATH": str(script.parents[1])}
    command = [sys.executable, script, qwen_folder]
    return json.loads(subprocess.check_output(command, env=os.environ | env))


def test_the_gpu_s_path_samples_the_same_with_heads_split_over_devices(on_two_devices):
    blockwise, fused = on_two_devices["ids"]
    assert fused == blockwise


def test_splitting_long_rows_between_replicas_changes_no_gradient(on_two_devices):
    whole, split = on_two_devices["updates"]
    assert (whole["split"], split["split"]) == (0, 2)
    assert split["loss"] == pytest.approx(whole["loss"], rel=1e-5)
    apart = np.linalg.norm(np.subtract(split["gradient"], whole["gradient"]))
    assert apart < 1e-5 * np.linalg.norm(whole["gradient"])


def test_rows_are_dealt_by_cost_and_not_by_count(qwen, monkeypatch):
    monkeypatch.setattr(sharding, "replicas", lambda _: range(2))
    shares = deal(qwen, [MicroBatch({}, (1, length)) for length in (512, 512, 1024, 512, 512)])
    # Attention makes the long row cost more than three short ones.
    assert [[batch.shape[1] for batch in share] for share in shares] == [[1024], [512] * 4]


def test_the_other_replicas_wait_while_the_first_compiles(monkeypatch):
    entered, compiled, order = threading.Event(), threading.Event(), []

    def waited_for(replica, _):
        entered.set()
        if replica == 0:
            compiled.wait(60)
        order.append(replica)

    program = Program(waited_for)
    monkeypatch.setattr(Program, "jitted", staticmethod(waited_for))
    with ThreadPoolExecutor(3) as pool:
        pool.submit(program, 0, np.zeros(1))
        entered.wait(60)
        pool.submit(program, 1, np.zeros(1))
        pool.submit(program, 2, np.zeros(2)).result(60)  # Another shape is another program.
        compiled.set()
    assert order == [2, 0, 1]
