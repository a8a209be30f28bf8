"""Our side of `step.py`: the product's own rollout loop, verifier and update."""

from sieve_jax.cli import startup

startup.start()

# ruff: noqa: E402
import dataclasses
import functools
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np
import step_bounds as bounds
from ml_collections import ConfigDict
from step_work import NOTE, REPLY_TOKENS, scripted_episodes

from sieve_jax.agent.episode import Episode
from sieve_jax.agent.model_policy import ModelPolicy
from sieve_jax.agent.protocol import Rules
from sieve_jax.agent.rollout import play
from sieve_jax.agent.transcript import Transcript
from sieve_jax.agent.verifier import Case, _question, verify
from sieve_jax.evidence.records import Address
from sieve_jax.models.chat import Tokens
from sieve_jax.models.lora import new_adapters
from sieve_jax.models.model import Model, load_model
from sieve_jax.models.peft_format import write_peft
from sieve_jax.parallel import sharding
from sieve_jax.sampling.attention import sampling_kernel
from sieve_jax.sampling.grammar import Grammar
from sieve_jax.sampling.sampler import Sampler
from sieve_jax.sampling.scheduler import Reply, Request
from sieve_jax.stages.grpo_step import grpo_learner, rollout_row, update


class _Scripted(ModelPolicy):
    """Decodes as usual, under a grammar that admits only the script's reply, fitted to 40 tokens.

    Drafts come from the request's template, which knows nothing of the grammar.
    """

    scripts: dict[Episode, list[Address]]

    def reply(self, episodes: Sequence[Episode]) -> list[str | None]:
        texts = [self._text(episode) for episode in episodes]
        served = super().reply(episodes)
        return [None if said is None else text for said, text in zip(served, texts, strict=True)]

    def _text(self, episode: Episode) -> str:
        read = [*self.scripts[episode], None][len(episode.package)]
        return episode.say(read, NOTE, self._rules)

    def _request(self, episode: Episode) -> Request:
        words = self._chat.reply(self._text(episode))[:-1] * REPLY_TOKENS
        reply = (*words[: REPLY_TOKENS - 1], self._chat.end_of_turn)
        return dataclasses.replace(super()._request(episode), grammar=Grammar((), [reply]))


def measure(case: dict[str, Any], settings: dict[str, Any], folder: str) -> dict[str, Any]:
    """Steps on one device, each on new frames, after a warm-up.

    A shape that the warm-up does not reach is compiled in the first timed step, and counts against
    us. The adapters go to `folder`.
    """
    compiling: list[float] = []

    def listen(event: str, duration_secs: float, **_: Any) -> None:
        if event.startswith("/jax/core/compile/"):
            compiling.append(duration_secs)

    jax.monitoring.register_event_duration_secs_listener(listen)
    config, device = ConfigDict(settings), jax.devices()[0]
    config.protocol.update(transcript=case["transcript"], reply_tokens=REPLY_TOKENS)
    load = functools.partial(_load, config, case["dtype"], Path(folder))
    agent, agent_files = load("agent")
    one = config.agent.model == config.verifier.model
    verifier, its_files = (agent, agent_files) if one else load("verifier")

    small = {} if case["rehearse"] else {"examples": 1, "reads": case["reads"][:2]}
    _step(agent, verifier, config, case | small, seed=0)
    before = sum(compiling)
    runs = [_step(agent, verifier, config, case, 1 + i) for i in range(case["repeats"])]
    found: dict[str, Any] = runs[-1] | {"runs": [run["seconds"] for run in runs]}
    found |= {"compile": before, "compile_while_timed": sum(compiling) - before}
    found["device_peak_bytes"] = (device.memory_stats() or {}).get("peak_bytes_in_use", 0)
    found["work"] |= {"agent": agent_files, "verifier": its_files}
    found["work"]["device"] = "cuda" if device.platform == "gpu" else device.platform

    peak, bandwidth = bounds.peak_flops(), bounds.peak_bandwidth()
    decoding = found["decoding"]
    decoding["share_of_bound"] = decoding["bytes"] / bandwidth / decoding["seconds"]
    decoding["peak_gb_a_second"] = bandwidth / 1e9
    found |= {"kernel": agent.kernel, "sampling_kernel": sampling_kernel(agent)}
    return found | {"device": device.device_kind, "peak_gflops": peak / 1e9}


def _load(config: ConfigDict, dtype: str, folder: Path, role: str) -> tuple[Model, dict[str, str]]:
    """A model under an adapter that changes it, and where the peers find the same."""
    name, mesh = config[role].model, sharding.make_mesh(devices=jax.devices()[:1])
    model, rng = load_model(name, dtype, mesh, config.runtime), np.random.default_rng(0)
    adapters = new_adapters(model.spec.decoder, 0, **config[role].lora)
    for lora in adapters.values():
        lora.b.set_value(1e-3 * rng.standard_normal(lora.b.shape, np.float32))
    write_peft(folder / role, adapters, model.spec, name)
    return model.with_adapters(adapters), {"model": name, "adapter": str(folder / role)}


def _step(
    agent: Model, verifier: Model, config: ConfigDict, case: dict[str, Any], seed: int
) -> dict[str, Any]:
    rules, scripts = Rules.from_config(config), scripted_episodes(case, seed)
    chats, found = _roll_out(agent, rules, scripts, case)
    if case["rollout_only"]:
        return found | {"work": {}}

    learner, clock = grpo_learner(agent, config), [time.perf_counter()]
    cases = [Case.of(episode.example, episode.package) for episode in scripts]
    verify(verifier, cases, rules)
    clock.append(time.perf_counter())
    rows = {i: rollout_row(chat, (i,), 1 - 1.5 * (i % 2)) for i, chat in enumerate(chats)}
    if case["uneven"]:  # As `update` does in a step of several batches.
        for row, logps in zip(rows.values(), learner.logps([*rows.values()]), strict=True):
            row.extras.update(old=logps, has_old=1)
    metrics = update(learner, rows, list(rows), agent.adapters, config.grpo)
    jax.block_until_ready(learner.trained)
    clock.append(time.perf_counter())
    found["seconds"] |= zip(("verify", "update"), np.diff(clock).tolist(), strict=True)

    flops, questions = found["flops"], [_question(verifier, c, rules).tokens for c in cases]
    flops["verify"] = sum(bounds.decoder_flops(verifier, len(asked), 1) for asked in questions)
    flops["verify"] += 0 if verifier is agent else bounds.tower_flops(verifier, questions)
    # The backward pass has one product for each of a frozen layer's, and two for attention's.
    flops["update"] = sum(
        2 * bounds.decoder_flops(agent, len(chat.tokens), len(chat.generated), attention=1.5)
        + case["uneven"] * bounds.decoder_flops(agent, len(chat.tokens), len(chat.generated))
        for chat in chats
    )
    rollouts = [
        _plain(chat.tokens, generated=chat.generated, advantage=float(row.extras["advantage"]))
        for chat, row in zip(chats, rows.values(), strict=True)
    ]
    work = {
        "rollouts": rollouts[: len(case["reads"])],
        "questions": [_plain(question) for question in questions[: len(case["reads"])]],
        "reply_tokens": REPLY_TOKENS,
        "clip": (config.grpo.clip.low, config.grpo.clip.high),
        "allowed_tokens": agent.chat.allowed_tokens.tolist(),
    }
    return found | {"grad_norm": float(metrics["grad_norm"]), "work": work}


def _roll_out(
    model: Model, rules: Rules, scripts: dict[Episode, list[Address]], case: dict[str, Any]
) -> tuple[list[Transcript], dict[str, Any]]:
    decode, decoding = Sampler._decode, []

    def timed(sampler: Sampler, requests: Sequence[Request]) -> list[Reply]:
        jax.block_until_ready(sampler._cache)
        started = time.perf_counter()
        replies = decode(sampler, requests)
        decoding.append(time.perf_counter() - started)
        return replies

    started = time.perf_counter()
    policy = _Scripted(model, sharding.replicas(model.mesh)[0], rules)
    policy.scripts = scripts
    with mock.patch.object(Sampler, "_decode", timed):
        play(list(scripts), policy, rules)
    seconds = time.perf_counter() - started

    assert all(episode.package == reads for episode, reads in scripts.items()), "Context is full."
    chats = [episode.transcript for episode in scripts if episode.transcript]
    shared = (len(chats) - case["examples"]) * bounds.decoder_flops(model, chats[0].generated[0])
    whole = sum(bounds.decoder_flops(model, len(c.tokens), len(c.generated)) for c in chats)
    towers = bounds.tower_flops(model, (chat.tokens for chat in chats))
    return chats, {
        "seconds": {"rollout": seconds},
        "flops": {"rollout": whole - shared + towers},
        "decoding": {
            "seconds": sum(decoding),
            "bytes": bounds.decode_bytes(
                model, chats, policy.sampler.passes / policy.sampler.generated
            ),
        },
        "tokens": float(np.mean([len(chat.tokens) for chat in chats])),
        "passes_per_token": policy.sampler.passes / policy.sampler.generated,
        "prefilled": policy.sampler.prefilled,
        "logps": [logp for chat in chats[: len(case["reads"])] for logp in chat.sampled_logps],
    }


def _plain(tokens: Tokens, **more: Any) -> dict[str, Any]:
    images = [(placed.start, tuple(placed.picture)) for placed in tokens.pictures]
    return {"ids": tokens.ids, "images": images, **more}
