"""What is kept of a judged episode, in rollout logs and predictions, and how it is scored."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from ml_collections import ConfigDict

from sieve_jax import env, files, reward
from sieve_jax.agent.episode import Episode
from sieve_jax.agent.protocol import Rules
from sieve_jax.agent.reward_terms import Reward, Rollout, load_term, term_digest
from sieve_jax.agent.verifier import Case, Verdict, verify
from sieve_jax.configs.variants import parse_terms
from sieve_jax.errors import UserError
from sieve_jax.evidence.records import CHANNELS, Label
from sieve_jax.models.buckets import power_bucket
from sieve_jax.models.model import Model
from sieve_jax.parallel import hosts

__all__ = [
    "Result", "Scored", "gather_results", "judge_episodes", "read_results", "reward_of", "rollouts",
    "score", "stacked", "term_digests", "write_results",
]  # fmt: skip

_FORMAT = 1


@dataclasses.dataclass(frozen=True)
class Result:
    """Plain JSON values only."""

    id: str
    label: str | None
    verdict: str | None  # None if unparsable.
    p_fake: float
    stop_reason: str  # The name of an `env.Ending`, in lower case.
    stats: dict[str, Any]  # The fields of `env.EpisodeStats`; `order` without its padding.
    reads: list[list[Any]]  # [slot from 1, channel's name], in order.
    notes: list[str]
    tokens: int  # How many the agent generated.

    @classmethod
    def of(cls, episode: Episode, verdict: Verdict) -> "Result":
        assert episode.stats is not None, "The episode has not been played."
        stats = {
            name: np.asarray(value).tolist() for name, value in episode.stats._asdict().items()
        }
        return cls(
            id=episode.example.id,
            label=episode.example.label,
            verdict=verdict.label,
            p_fake=verdict.p_fake,
            stop_reason=episode.ending.name.lower(),
            stats=stats | {"order": stats["order"][: stats["reads"]]},
            reads=[[a.slot + 1, episode.evidence.channels[a.channel]] for a in episode.package],
            notes=episode.notes,
            tokens=len(episode.transcript.generated) if episode.transcript else 0,
        )

    @property
    def outcome(self) -> reward.Outcome:
        if self.verdict is None:
            return reward.Outcome.UNPARSABLE
        return reward.Outcome.CORRECT if self.verdict == self.label else reward.Outcome.INCORRECT


class Scored(NamedTuple):
    """One value a result."""

    reward: np.ndarray
    coverage: np.ndarray
    correct: np.ndarray
    penalties: reward.Penalties


def judge_episodes(episodes: Sequence[Episode], verifier: Model, rules: Rules) -> list[Result]:
    """Has the verifier judge what each played episode read."""
    verdicts = verify(verifier, [Case.of(e.example, e.package) for e in episodes], rules)
    return [Result.of(*pair) for pair in zip(episodes, verdicts, strict=True)]


def stacked(results: Sequence[Result]) -> tuple[env.EpisodeStats, np.ndarray]:
    """The results' statistics and outcomes as arrays, for the reward to be vmapped over."""
    fields = {
        name: np.array([result.stats[name] for result in results])
        for name in env.EpisodeStats._fields
        if name != "order"
    }
    order = np.full((len(results), power_bucket(int(fields["reads"].max()), 32)), -1, np.int32)
    for row, result in zip(order, results, strict=True):
        row[: result.stats["reads"]] = result.stats["order"]
    return env.EpisodeStats(**fields, order=order), np.array([int(r.outcome) for r in results])


def rollouts(results: Sequence[Result]) -> Rollout:
    """All that a reward can see of the results, as arrays with a row a result."""
    stats, outcomes = stacked(results)
    slots, channels = np.full((2, *np.shape(stats.order)), -1, np.int32)
    numbers = {name: number for number, name in enumerate(CHANNELS)}
    for row, result in enumerate(results):
        for step, (slot, channel) in enumerate(result.reads):
            slots[row, step], channels[row, step] = slot - 1, numbers.get(channel, len(numbers))
    return Rollout(
        stats,
        slots,
        channels,
        outcomes,
        is_fake=np.array([result.label == Label.FAKE for result in results]),
        p_fake=np.array([result.p_fake for result in results], np.float32),
        tokens=np.array([result.tokens for result in results], np.int32),
    )


def reward_of(config: ConfigDict) -> Reward:
    """The reward that a config describes, as `score` takes it."""
    weights = config.reward.to_dict()
    terms = parse_terms(weights.pop("terms"))
    return Reward(reward.RewardWeights(**weights), (*terms.values(),), (*map(load_term, terms),))


def term_digests(config: ConfigDict) -> dict[str, str]:
    """What a step that uses the reward depends on, beyond its settings."""
    return {name: term_digest(name) for name in parse_terms(config.reward.terms)}


def score(results: Sequence[Result], weights: Reward | reward.RewardWeights) -> Scored:
    whole = weights if isinstance(weights, Reward) else Reward(weights)
    scored = Scored(*jax.device_get(_score(rollouts(results), whole)))
    if not (finite := np.isfinite(scored.reward)).all():
        raise UserError(
            f"The reward of a rollout of {results[finite.argmin()].id!r} is not a finite number. "
            "Check config.reward: a term may divide by a count that is 0, or take the log of 0."
        )
    return scored


@jax.jit
@functools.partial(jax.vmap, in_axes=(0, None))
def _score(rollout: Rollout, whole: Reward) -> Any:
    return (
        whole(rollout),
        reward.coverage(rollout.stats, whole.weights),
        reward.is_correct(rollout.stats, rollout.outcome),
        reward.penalties(rollout.stats, whole.weights),
    )


def gather_results(results: Sequence[Sequence[Result]]) -> list[Result]:
    """Every process's results, given a list of them for each item of this one's `hosts.share`."""
    shares = hosts.gather_shares([[vars(result) for result in item] for item in results])
    return [Result(**row) for item in shares for row in item]


def write_results(path: Path, results: Iterable[Result]) -> None:
    files.write_rows(path, map(vars, results), _FORMAT)


def read_results(path: Path) -> list[Result]:
    try:
        return [Result(**row) for row in files.read_rows(path, _FORMAT)]
    except TypeError as error:
        raise UserError(f"{path} does not hold judged episodes: {error}.") from None
