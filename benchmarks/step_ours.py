"""Our side of `step.py`: the product's own rollout loop, verifier and update."""

from sieve_jax.workflows import startup

startup.start()

# ruff: noqa: E402
import dataclasses
import math
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from sieve_jax.agent.episode import Episode
from sieve_jax.agent.model_policy import ModelPolicy
from sieve_jax.agent.protocol import Rules
from sieve_jax.agent.rollout import play
from sieve_jax.agent.verifier import Case, _question, verify
from sieve_jax.configs.load import load_config
from sieve_jax.evidence.records import Address, Cell, Evidence, Example, Frame, Label, Slot
from sieve_jax.models import sharding
from sieve_jax.models.budget import adapter_parameters
from sieve_jax.models.chat import Tokens
from sieve_jax.models.grammar import Grammar
from sieve_jax.models.images import noise_picture
from sieve_jax.models.layers import einsum
from sieve_jax.models.lora import new_adapters, projection_shapes
from sieve_jax.models.model import Model, load_model
from sieve_jax.models.peft_format import write_peft
from sieve_jax.models.sampler import Request
from sieve_jax.stages.grpo_step import grpo_learner, rollout_row, update

_REPLY_TOKENS = 40
_WORDS = "police said the video was filmed near a bridge last winter after heavy rain".split()  # noqa: SIM905


class _Scripted(ModelPolicy):
    """Decodes as usual, under a grammar that admits only the script's reply, fitted to 40 tokens."""

    scripts: dict[Episode, list[Address]]

    def reply(self, episodes: Sequence[Episode]) -> list[str | None]:
        texts = [self._text(episode) for episode in episodes]
        served = super().reply(episodes)
        return [None if said is None else text for said, text in zip(served, texts, strict=True)]

    def _text(self, episode: Episode) -> str:
        read = [*self.scripts[episode], None][len(episode.package)]
        return episode.say(read, " ".join(_WORDS[:6]), self._rules)

    def _request(self, episode: Episode) -> Request:
        words = self._chat.reply(self._text(episode))[:-1] * _REPLY_TOKENS
        reply = (*words[: _REPLY_TOKENS - 1], self._chat.end_of_turn)
        return dataclasses.replace(super()._request(episode), grammar=Grammar((), [reply]))


def measure(case: dict[str, Any], folder: Path) -> dict[str, Any]:
    """One step, after two rollouts on other frames have compiled it. The adapter goes to `folder`.

    A shape that those two do not reach is compiled in the timed step, and counts against us.
    """
    compiling: list[float] = []

    def listen(event: str, duration_secs: float, **_: Any) -> None:
        if event.startswith("/jax/core/compile/"):
            compiling.append(duration_secs)

    jax.monitoring.register_event_duration_secs_listener(listen)
    overrides = {"protocol.transcript": case["transcript"], "protocol.reply_tokens": _REPLY_TOKENS}
    config = load_config("smol", overrides)
    model = load_model(config.agent.model, "bfloat16", sharding.make_mesh(), config.runtime)
    adapters, rng = (
        new_adapters(model.spec.decoder, 0, **config.agent.lora),
        np.random.default_rng(0),
    )
    for lora in adapters.values():
        lora.b.set_value(1e-3 * rng.standard_normal(lora.b.shape, np.float32))
    write_peft(folder, adapters, model.spec, config.agent.model)

    _step(model.with_adapters(adapters), config, case | {"examples": 1, "group": 2}, seed=0)
    before = sum(compiling)
    found = _step(model.with_adapters(adapters), config, case, seed=1)
    found |= {"compile": before, "compile_while_timed": sum(compiling) - before}
    seconds, peak = found["seconds"], _matmul_peak()
    shares = {phase: flops / seconds[phase] / peak for phase, flops in found["flops"].items()}
    return found | {"peak_gflops": peak / 1e9, "share_of_peak": shares}


def _step(model: Model, config: ConfigDict, case: dict[str, Any], seed: int) -> dict[str, Any]:
    rules, scripts = Rules.from_config(config), dict[Episode, list[Address]]()
    for index in range(case["examples"]):
        example = _example(case["slots"], 1000 * (2 * index + seed))
        scripts |= {Episode(example): _script(case, rollout) for rollout in range(case["group"])}
    episodes, learner, encoded = list(scripts), grpo_learner(model, config), model.images.encoded
    started = time.perf_counter()
    policy = _Scripted(model, sharding.replicas(model.mesh)[0], rules)
    policy.scripts = scripts
    play(episodes, policy, rules)
    seconds = {"rollout": time.perf_counter() - started}

    assert all(episode.package == scripts[episode] for episode in episodes), "The context is full."
    chats = [episode.transcript for episode in episodes if episode.transcript]
    shared = (len(chats) - case["examples"]) * _flops(model, chats[0].generated[0])
    towers = (model.images.encoded - encoded) * _tower_flops(model)
    whole = sum(_flops(model, len(chat.tokens), len(chat.generated)) for chat in chats)
    flops = {"rollout": whole - shared + towers}
    found = {
        "seconds": seconds,
        "flops": flops,
        "tokens": float(np.mean([len(chat.tokens) for chat in chats])),
        "prefilled": policy.sampler.prefilled,
        "logps": [chat.sampled_logps for chat in chats[: case["group"]]],
        "work": None,
    }
    if case["rollout_only"]:
        return found

    started = time.perf_counter()
    cases = [Case.of(episode.example, episode.package) for episode in episodes]
    verify(model, cases, rules)
    judged = time.perf_counter()
    rows = {i: rollout_row(chat, (i,), 1 - 1.5 * (i % 2)) for i, chat in enumerate(chats)}
    metrics = update(learner, rows, list(rows), model.adapters, config.grpo)
    jax.block_until_ready(learner.trained)
    seconds |= {"verify": judged - started, "update": time.perf_counter() - judged}

    questions = [_question(model, c, rules).tokens for c in cases]
    flops["verify"] = sum(_flops(model, len(question), 1) for question in questions)
    # The backward pass has one product for each of a frozen layer's, and two for attention's.
    flops["update"] = sum(
        2 * _flops(model, len(chat.tokens), len(chat.generated), attention=1.5) for chat in chats
    )
    rollouts = [
        {**_plain(chat.tokens), "generated": chat.generated, "advantage": row.extras["advantage"]}
        for chat, row in zip(chats, rows.values(), strict=True)
    ]
    work = {
        "model": config.agent.model,
        "rollouts": rollouts[: case["group"]],
        "questions": [_plain(question) for question in questions[: case["group"]]],
        "reply_tokens": _REPLY_TOKENS,
        "sayable": model.chat.sayable,
    }
    return found | {"grad_norm": float(metrics["grad_norm"]), "work": work}


def _example(slots: int, seed: int) -> Example:
    rng, seeds = np.random.default_rng(0), iter(range(seed, seed + 1000))

    def text(words: int) -> Cell:
        return Cell((" ".join(rng.choice(_WORDS, words)),))

    def frames(count: int) -> tuple[Frame, ...]:
        return tuple(Frame(noise_picture(288, 512, seed=next(seeds)).jpeg, 0) for _ in range(count))

    made = [
        Slot(i, i + 1, frames(1)[0], (text(10), text(20), Cell((), frames(3)), Cell((), frames(1))))
        for i in range(slots)
    ]
    return Example("", text(20).text, Label.FAKE, "train", Evidence(tuple(made)))


def _script(case: dict[str, Any], rollout: int) -> list[Address]:
    """One CTX read to two KEY reads, among the text reads."""
    rng, visual = np.random.default_rng(rollout), round(case["reads"] * 3 / 8)
    slots = rng.permutation(case["slots"]).tolist()
    seen = [Address(slot, 2 if i % 3 == 2 else 3) for i, slot in enumerate(slots[:visual])]
    texts = rng.permutation(2 * case["slots"])[: case["reads"] - visual].tolist()
    reads = seen + [Address(*divmod(cell, 2)) for cell in texts]
    return [reads[i] for i in rng.permutation(len(reads))]


def _plain(tokens: Tokens) -> dict[str, Any]:
    return {"ids": tokens.ids, "images": [(p.start, p.picture.jpeg) for p in tokens.pictures]}


def _flops(model: Model, tokens: int, sampled: int = 0, attention: float = 1) -> float:
    """Of a forward pass over one row, with no padding and no masked attention."""
    spec = model.spec.decoder
    dense = spec.layers * sum(map(math.prod, projection_shapes(spec).values()))
    dense += adapter_parameters(spec, model.adapters["q_proj"].a.shape[1])
    attended = attention * tokens * spec.layers * spec.heads * spec.head_size
    return 2 * (tokens * (dense + attended) + sampled * spec.width * spec.vocabulary)


def _tower_flops(model: Model) -> float:
    spec = model.spec.tower
    patches = spec.table_side**2
    return 2 * patches * spec.layers * spec.width * (4 * spec.width + 2 * spec.mlp + 2 * patches)


def _matmul_peak() -> float:
    square, product = jnp.ones((2048, 2048), jnp.bfloat16), jax.jit(einsum, static_argnums=0)
    seconds = []
    for _ in range(20):
        started = time.perf_counter()
        product("ij,jk->ik", square, square).block_until_ready()
        seconds.append(time.perf_counter() - started)
    return 2 * 2048**3 / min(seconds)
