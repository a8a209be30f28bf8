"""One step of stage 4: roll out, verify, score, filter, update."""

import contextlib
import dataclasses
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from sieve_jax.agent import credit, results
from sieve_jax.agent.algorithm import algorithm_of, rank
from sieve_jax.agent.episode import Episode
from sieve_jax.agent.model_policy import play_model
from sieve_jax.agent.protocol import Rules
from sieve_jax.agent.results import Result
from sieve_jax.agent.transcript import Transcript
from sieve_jax.agent.turns import possible_pictures
from sieve_jax.models.lora import Adapters
from sieve_jax.models.model import Model
from sieve_jax.parallel import hosts
from sieve_jax.parallel.programs import compiles_ahead
from sieve_jax.reward import RewardWeights
from sieve_jax.stages.grpo_update import objective_of, rollout_row, update
from sieve_jax.stages.trajectories import TrainingSet
from sieve_jax.training import loop
from sieve_jax.training.batches import Row
from sieve_jax.training.learner import Learner

_STREAM = 3  # Keeps these rollouts' randomness apart from other stages'.

Groups = dict[int, list[Episode]]  # This process's, by their places in the step.


def grpo_step(
    number: int,
    learner: Learner,
    verifier: Model,
    reference: Adapters,
    training: TrainingSet,
    config: ConfigDict,
) -> tuple[list[Result], dict[str, float]]:
    """Every process's results, a group after another, and the step's metrics."""
    rules, settings = Rules.from_config(config), config.grpo
    seconds = dict.fromkeys(("rollout", "verify", "update"), 0.0)
    blank = rollout_row(Transcript(), (0,), 0)
    learner.compile_ahead(blank, learner.model.context(rules.context), objective_of(settings))

    groups, judged, means = Groups(), list[Result](), list[dict[str, Any]]()
    full = settings.examples * settings.group
    for fresh in _rounds(training, config, number):
        with _timed(seconds, "rollout"):
            play_model([*fresh.values()], learner.model, rules)
        with _timed(seconds, "verify"):
            scored, of_round = _score(_judge(fresh, verifier, rules, config), config)
        groups, judged, means = groups | fresh, judged + scored, [*means, of_round]
        # Every process has all the results, so all stop at the same round.
        passed = [i for i, result in enumerate(judged) if result.kept]
        if len(passed) >= full:
            break
    judged = [
        dataclasses.replace(r, step=number + 1, group=i // settings.group, kept=i in passed[:full])
        for i, r in enumerate(judged)
    ]

    with _timed(seconds, "update"):
        # Examples come in a random order. A group's rollouts stay together, to share its first turn.
        kept = [i for i, result in enumerate(judged) if result.kept and result.tokens]
        rows = _rows(groups, judged, kept)
        if compiles_ahead() and number + 1 < settings.steps:  # The host is idle as cards update.
            _resize_ahead(next(_rounds(training, config, number + 1)), rows, learner.model, rules)
        most_tokens = rules.limits.reads * rules.reply_tokens
        metrics = update(learner, rows, kept, reference, settings, most_tokens)

    metrics |= {name: float(np.mean([each[name] for each in means])) for name in means[0]}
    metrics |= {f"seconds_{phase}": spent for phase, spent in seconds.items()}
    metrics["rounds"] = len(means)
    metrics["kept_groups"] = len(passed[:full]) / len(judged)
    metrics["tokens_per_second"] = sum(result.tokens for result in judged) / seconds["rollout"]
    return judged, {name: float(value) for name, value in metrics.items()}


def _rounds(training: TrainingSet, config: ConfigDict, number: int) -> Iterator[Groups]:
    """The new groups of each round that the algorithm allows step `number`.

    A step has a stretch of the examples' order to itself, used or not, so it depends on no other.
    """
    settings, count = config.grpo, config.grpo.examples
    most = count * algorithm_of(settings).rounds
    drawn = loop.order(len(training), config.seed, number * most, (number + 1) * most)
    for start in range(0, most, count):
        groups = Groups()
        for place in hosts.share(range(start, start + count)):
            example, seed = training.examples[drawn[place]], (config.seed, _STREAM, number, place)
            groups[place] = [
                Episode(example, (*seed, i), settings.temperature) for i in range(settings.group)
            ]
        yield groups


def _resize_ahead(coming: Groups, rows: dict[int, Row], agent: Model, rules: Rules) -> None:
    """Starts on every frame that the next step could show, so that no rollout waits for one."""
    agent.images.expect_later(
        (p for first, *_ in coming.values() for p in possible_pictures(first.evidence, rules)),
        (placed.picture for row in rows.values() for placed in row.transcript.tokens.pictures),
    )


def _judge(groups: Groups, verifier: Model, rules: Rules, config: ConfigDict) -> list[Result]:
    """Each process judges its own groups, and gets everyone's results."""
    episodes, size = [episode for group in groups.values() for episode in group], config.grpo.group
    probes = frozenset(credit.probes_for(algorithm_of(config.grpo).credit))
    reward = dataclasses.replace(results.reward_of(config), also_probes=probes)
    with hosts.failing_together():
        mine = results.judge_episodes(episodes, verifier, rules, reward)
    return results.gather_results([mine[at : at + size] for at in range(0, len(mine), size)])


def _score(judged: Sequence[Result], config: ConfigDict) -> tuple[list[Result], dict[str, Any]]:
    """The results with their rewards, advantages and the filter's choice; and means over them."""
    scored = results.score(judged, results.reward_of(config))
    parts, terms = results.explain(judged, config)
    keep, advantages = rank(scored, config.grpo)
    columns = judged, scored.reward.tolist(), parts, advantages.tolist(), keep.tolist()
    judged = [
        dataclasses.replace(result, reward=reward, reward_parts=own, advantage=advantage, kept=kept)
        for result, reward, own, advantage, kept in zip(*columns, strict=True)
    ]
    if for_each_read := algorithm_of(config.grpo).credit:
        turns = zip(judged, credit.turn_advantages(for_each_read, judged), strict=True)
        judged = [dataclasses.replace(result, turn_advantages=own) for result, own in turns]
    stats, _ = results.stacked(judged)
    values = {
        "reward": scored.reward,
        "paper_reward": results.score(judged, RewardWeights()).reward,
        "coverage": scored.coverage,
        **{f"penalty_{name}": cost for name, cost in scored.penalties._asdict().items()},
        **{f"term/{name}": term for name, term in terms.items()},
        "accuracy": [result.verdict == result.label for result in judged],
        "reads": stats.reads,
        "visual_reads": stats.visual_reads,
        "invalid_rate": stats.invalid,
        "repeat_rate": stats.repeats,
        "stop_rate": [result.stop_reason == "stop" for result in judged],
        "cut_rate": [bool(result.cut_cells) for result in judged],
        "cut_cells": [result.cut_cells for result in judged],
    }
    return judged, {name: np.mean(np.asarray(value)) for name, value in values.items()}


def _rows(groups: Groups, judged: Sequence[Result], kept: Sequence[int]) -> dict[int, Row]:
    """Of the rollouts numbered in `kept`, those that this process played."""
    return {
        at: rollout_row(
            episode.transcript, episode.seed, _advantage(judged[at], episode.transcript)
        )
        for place, group in groups.items()
        for at, episode in enumerate(group, place * len(group))
        if at in kept and episode.transcript
    }


def _advantage(result: Result, transcript: Transcript) -> Any:
    turns = result.turn_advantages
    return credit.by_token(turns, transcript) if turns else result.advantage


@contextlib.contextmanager
def _timed(seconds: dict[str, float], phase: str) -> Iterator[None]:
    started = time.monotonic()
    yield
    seconds[phase] += time.monotonic() - started
