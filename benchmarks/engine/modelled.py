"""The step on a host of cards that can be compiled for and cannot run."""

import collections
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from ml_collections import ConfigDict

from engine import counts
from engine.compiler import audit
from engine.driver import Played, drive
from engine.seconds import ASSUMPTIONS, modelled_seconds
from engine.stand_in_cards import DECODE_LOOP, Call, Cards
from engine.workload import Workload, write_model_folder
from sieve_jax.agent.protocol import Rules
from sieve_jax.diagnostics.cards import Card
from sieve_jax.diagnostics.shapes import blank_model
from sieve_jax.models import images
from sieve_jax.models.chat import Chat
from sieve_jax.models.hub import read_spec
from sieve_jax.models.model import Model
from sieve_jax.parallel.process import GPU_MEMORY_FRACTION
from sieve_jax.stages.grpo_update import grpo_learner

_HOST_STEPS = 3


def model_step(
    config: ConfigDict, workload: Workload, devices: list[Any], card: Card, dump: Path | None
) -> dict[str, Any]:
    """Counts one step, times the host on later ones, and then compiles and audits its programs."""
    cards, small = Cards(devices), list[str]()

    def count(event: str, duration_secs: float, **about: Any) -> None:
        if event.endswith("backend_compile_duration") and about["fun_name"] != DECODE_LOOP:
            small.append(about["fun_name"])  # The environment's and the reward's, on the CPU.

    with cards.standing_in(GPU_MEMORY_FRACTION * card.memory):
        agent, verifier = (_model(config, role, cards.mesh) for role in ("agent", "verifier"))
        learner = grpo_learner(agent, config)
        jax.monitoring.register_event_duration_secs_listener(count)
        step = counts.Step(
            agent, verifier, drive(learner, verifier, config, workload, 0), cards.calls
        )
        programs, cards.replaying = len(cards.variants) + len(small), True
        host = _host_seconds(lambda n: drive(learner, verifier, config, workload, n))
        found = {
            name: _audited(call, name, dump) for name, call in counts.typical_calls(step).items()
        }

    works, counted = (
        list(counts.works(step, found, host["resized_in_rollout"])),
        counts.counts(step),
    )
    rollouts = collections.defaultdict[int, float](float)
    for work in works:
        rollouts[work.card] += work.seconds(card) * (work.phase == "rollout")
    counted["slowest_rollout"] = max(rollouts.values()) / np.mean(list(rollouts.values()))
    phases = modelled_seconds(works, cards.uploaded, counted["replies"], card)
    return found | {
        "counts": counted | {"upload_gb": cards.uploaded / 1e9, "programs": programs},
        "host": host,
        "modelled_seconds": sum(phases.values()),
        "modelled_phases": phases,
        "assumptions": ASSUMPTIONS,
    }


def _host_seconds(step: Callable[[int], Played]) -> dict[str, float]:
    """Of the best of some later steps, and of resizing the next one's frames after it has ended.

    Cards would be updating for most of the latter.
    """
    found = []
    for number in range(1, 1 + _HOST_STEPS):
        started = time.perf_counter()
        images._RESIZERS.submit(int).result()  # It takes its work in order.
        resizing, played = time.perf_counter() - started, step(number)
        found.append((sum(played.seconds.values()), resizing))
    return {
        "cores": os.cpu_count() or 1,
        "seconds": min(own for own, _ in found),
        "seconds_resizing_ahead": min(resizing for _, resizing in found[1:]),
        "resized_in_rollout": played.metrics["resized_in_rollout"],
    }


def _audited(call: Call, name: str, dump: Path | None) -> dict[str, Any]:
    started = time.perf_counter()
    compiled = call.program.lower(*call.arguments).compile()
    seconds, text = time.perf_counter() - started, compiled.as_text()
    if dump:
        dump.mkdir(parents=True, exist_ok=True)
        (dump / f"{name}.txt").write_text(text)
    return audit(text, one_turn=name == "decode") | {
        "fused_attention": "__cudnn$fmha" in text,
        "temporary_bytes": compiled.memory_analysis().temp_size_in_bytes,
        "seconds_compiling": seconds,
    }


def _model(config: ConfigDict, role: str, mesh: Mesh) -> Model:
    settings = config[role]
    with tempfile.TemporaryDirectory() as name:
        write_model_folder(Path(name), settings.model, Rules.from_config(config))
        spec = read_spec(Path(name) / "config.json")
        chat = Chat(Path(name), spec)
    return blank_model(spec, chat, settings, mesh, config.runtime)
