"""The evidence-aware reward, for one episode; callers `vmap` over episodes or over weights."""

import enum
from typing import NamedTuple

import chex
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from sieve_jax.env import EpisodeStats

__all__ = [
    "Outcome", "Penalties", "RewardWeights", "coverage", "is_correct", "no_coverage",
    "no_penalties", "outcome_only", "parts", "penalties", "reward",
]  # fmt: skip


class Outcome(enum.IntEnum):
    """The verifier's result on an episode's package."""

    CORRECT = 0
    INCORRECT = 1
    UNPARSABLE = 2


class RewardWeights(NamedTuple):
    """Every constant of the reward. The defaults are the paper's."""

    correct: float = 0.2
    wrong: float = -1.0
    coverage: float = 0.8
    # The four terms of coverage, Q, and where each saturates.
    text: float = 0.45
    visual: float = 0.25
    diversity: float = 0.20
    depth: float = 0.10
    novel_chars_target: float = 180.0
    visual_reads_target: float = 2.0
    images_target: float = 4.0
    slots_target: float = 2.0
    channels_target: float = 2.0
    reads_target: float = 3.0
    slots_share: float = 0.5  # Of diversity; channels have the rest.
    # Penalties.
    read_cost: float = 0.01
    visual_read_cost: float = 0.005
    efficiency_cap: float = 0.15
    invalid_cost: float = 0.15
    invalid_cap: float = 0.30
    repeat_cost: float = 0.08
    repeat_cap: float = 0.20
    forced_cost: float = 0.03
    # The range of the result.
    lowest: float = -1.2
    highest: float = 1.0


class Penalties(NamedTuple):
    efficiency: Float[Array, ""]
    invalid: Float[Array, ""]
    repeat: Float[Array, ""]
    forced: Float[Array, ""]


def outcome_only(weights: RewardWeights) -> RewardWeights:
    """The ablation that pays for the verdict alone."""
    return no_coverage(no_penalties(weights))


def no_coverage(weights: RewardWeights) -> RewardWeights:
    """The ablation without Q in the reward. The group filter still sees Q."""
    return weights._replace(coverage=0.0)


def no_penalties(weights: RewardWeights) -> RewardWeights:
    """The ablation without any penalty."""
    return weights._replace(
        read_cost=0.0, visual_read_cost=0.0, invalid_cost=0.0, repeat_cost=0.0, forced_cost=0.0
    )


def coverage(stats: EpisodeStats, weights: RewardWeights) -> Float[Array, ""]:
    """Q: how much new, visual and varied evidence the package holds."""
    chex.assert_rank(stats.reads, 0)
    w = weights
    text = stats.novel_chars / w.novel_chars_target
    visual = jnp.maximum(stats.visual_reads / w.visual_reads_target, stats.images / w.images_target)
    slots, channels = stats.slots / w.slots_target, stats.channels / w.channels_target
    diversity = w.slots_share * slots + (1 - w.slots_share) * channels
    depth = stats.reads / w.reads_target
    return (
        w.text * _saturate(text)
        + w.visual * _saturate(visual)
        + w.diversity * _saturate(diversity)
        + w.depth * _saturate(depth)
    )


def penalties(stats: EpisodeStats, weights: RewardWeights) -> Penalties:
    """The cost of reading, of misbehaving and of never choosing to stop."""
    w = weights
    reading = w.read_cost * stats.reads + w.visual_read_cost * stats.visual_reads
    return Penalties(
        efficiency=jnp.minimum(w.efficiency_cap, reading),
        invalid=jnp.minimum(w.invalid_cap, w.invalid_cost * stats.invalid),
        repeat=jnp.minimum(w.repeat_cap, w.repeat_cost * stats.repeats),
        forced=jnp.where(stats.forced, w.forced_cost, 0.0),
    )


def is_correct(stats: EpisodeStats, outcome: Int[ArrayLike, ""]) -> Bool[Array, ""]:
    """A right verdict counts only if some evidence was read."""
    return jnp.equal(outcome, Outcome.CORRECT) & jnp.greater(stats.reads, 0)


def reward(
    stats: EpisodeStats, outcome: Int[ArrayLike, ""], weights: RewardWeights
) -> Float[Array, ""]:
    """The episode's reward, by the first status that fits."""
    chex.assert_rank([stats.reads, outcome], 0)
    w, cost = weights, penalties(stats, weights)
    behaviour = cost.invalid + cost.repeat
    earned = w.correct + w.coverage * coverage(stats, w)
    statuses: list[tuple[ArrayLike, ArrayLike]] = [
        (jnp.equal(stats.reads, 0), w.wrong - cost.invalid),
        (jnp.equal(outcome, Outcome.UNPARSABLE), w.wrong),
        (jnp.equal(outcome, Outcome.INCORRECT), w.wrong - behaviour),
    ]
    value = jnp.select(
        [when for when, _ in statuses],
        [then for _, then in statuses],
        earned - cost.efficiency - behaviour - cost.forced,
    )
    return jnp.clip(value, w.lowest, w.highest)


def parts(
    stats: EpisodeStats, outcome: Int[ArrayLike, ""], weights: RewardWeights
) -> dict[str, Array]:
    """What `reward` is the sum of, before it is clipped. A part that does not apply is 0."""
    w, cost, correct = weights, penalties(stats, weights), is_correct(stats, outcome)
    read, parsed = jnp.greater(stats.reads, 0), jnp.not_equal(outcome, Outcome.UNPARSABLE)
    return {
        "outcome": jnp.where(correct, w.correct, w.wrong),
        "coverage": jnp.where(correct, w.coverage * coverage(stats, w), 0.0),
        "efficiency": jnp.where(correct, -cost.efficiency, 0.0),
        "invalid": jnp.where(parsed | ~read, -cost.invalid, 0.0),
        "repeat": jnp.where(parsed & read, -cost.repeat, 0.0),
        "forced": jnp.where(correct, -cost.forced, 0.0),
    }


def _saturate(x: ArrayLike) -> Array:
    return jnp.clip(x, 0.0, 1.0)
