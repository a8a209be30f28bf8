"""Runs the product's own GRPO step, with the agent held to a workload's script."""

import contextlib
import dataclasses
import time
from collections.abc import Sequence
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
from ml_collections import ConfigDict

from engine.workload import Workload
from sieve_jax.agent.episode import Episode
from sieve_jax.agent.model_policy import ModelPolicy, play_model
from sieve_jax.agent.protocol import Rules
from sieve_jax.agent.transcript import Transcript
from sieve_jax.models.images import resized
from sieve_jax.models.model import Model
from sieve_jax.sampling.grammar import Grammar
from sieve_jax.sampling.scheduler import Request
from sieve_jax.stages import grpo_step
from sieve_jax.training.learner import Learner

_SCRIPTS: dict[Any, Grammar] = {}  # Writing the script is no work of the product's.


class Played(NamedTuple):
    episodes: list[Episode]  # A group after another.
    seconds: dict[str, float]  # By phase.
    metrics: dict[str, float]

    @property
    def chats(self) -> list[Transcript]:
        return [episode.transcript for episode in self.episodes if episode.transcript]


class _RolledOut(Exception):
    pass


def advantage(rollout: Any) -> Any:
    return 1 - 1.5 * (rollout % 2)


def drive(
    learner: Learner,
    verifier: Model,
    config: ConfigDict,
    workload: Workload,
    number: int,
    rollout_only: bool = False,
) -> Played:
    """Step `number`, on frames of its own, before step `number + 1`. The filter keeps every group.

    A grammar admits only the script's reply, which is still decoded. Drafts never see it.
    """
    config.grpo.update(examples=len(workload.groups), group=workload.rollouts)
    request, rules = ModelPolicy._request, Rules.from_config(config)
    for model in (learner.model, verifier):
        model.chat._line.cache_clear()  # The steps of a real run differ in their text.
    played, videos = Played([], {}, {}), [workload.examples(number + later) for later in (0, 1)]

    def rounds(_: Any, config: ConfigDict, later: int) -> Any:
        training = type("Videos", (list,), {"examples": videos[later]})(videos[later])
        return drawn(training, config, 0)

    def scripted(policy: ModelPolicy, episode: Episode) -> Request:
        if (turn := (workload, policy._chat, episode.seed, len(episode.package))) not in _SCRIPTS:
            _SCRIPTS[turn] = Grammar((), [policy._chat.reply(workload.reply(episode, rules))])
        return dataclasses.replace(request(policy, episode), grammar=_SCRIPTS[turn])

    def play(groups: Sequence[Sequence[Episode]], *given: Any) -> None:
        started, before = time.perf_counter(), resized.cache_info().misses
        play_model(groups, *given)
        played.episodes.extend(episode for group in groups for episode in group)
        played.seconds["rollout"] = time.perf_counter() - started
        played.metrics["resized_in_rollout"] = resized.cache_info().misses - before
        if rollout_only:
            raise _RolledOut

    def rank(*given: Any) -> tuple[np.ndarray, np.ndarray]:
        keep, _ = ranked(*given)
        return keep | True, advantage(np.arange(len(keep)))

    ranked, drawn = grpo_step.rank, grpo_step._rounds
    with (
        mock.patch.object(ModelPolicy, "_request", scripted),
        mock.patch.multiple(grpo_step, play_model=play, rank=rank, _rounds=rounds),
        contextlib.suppress(_RolledOut),
    ):
        given: Any = learner, verifier, learner.model.adapters, None, config
        played.metrics.update(grpo_step.grpo_step(0, *given)[1])
        played.seconds.update(
            {n: played.metrics[f"seconds_{n}"] for n in ("rollout", "verify", "update")}
        )
    assert {episode.ending.name for episode in played.episodes} <= {"STOP", "BUDGET"}, (
        "The context is full."
    )
    return played
