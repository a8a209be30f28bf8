"""The evidence environment, for one example; callers `vmap`.

An action is a cell, `channels * slot + channel` counted from 0, or one of the negative codes.
Axes: S slots, C channels, N = S * C cells.
"""

import enum
from typing import NamedTuple

import chex
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Int

__all__ = [
    "MALFORMED", "OVERFLOW", "STOP", "Ending", "EpisodeStats", "EvidenceSpace", "Limits", "State",
    "legal_reads", "reset", "stats", "step",
]  # fmt: skip

STOP = -1
MALFORMED = -2  # The reply could not be parsed.
OVERFLOW = -3  # The read would not fit the model's context.


class Ending(enum.IntEnum):
    """Why an episode ended."""

    RUNNING = 0
    STOP = 1
    BUDGET = 2
    OVERFLOW = 3
    REPEAT = 4
    ILLEGAL = 5
    MALFORMED = 6


class EvidenceSpace(NamedTuple):
    """All that the rules need to know about a video's cells. A cell with images is visual."""

    available: Bool[ArrayLike, "S C"]
    images: Int[ArrayLike, "S C"]
    novel_chars: Int[ArrayLike, "S C"]


class Limits(NamedTuple):
    reads: int = 24
    images: int = 24


class State(NamedTuple):
    place: Int[Array, "S C"]  # Each cell's place in the package, from 1; 0 if it is unread.
    reads: Int[Array, ""]
    images: Int[Array, ""]
    ending: Int[Array, ""]

    @property
    def read(self) -> Bool[Array, "S C"]:
        return self.place > 0

    @property
    def done(self) -> Bool[Array, ""]:
        return self.ending != Ending.RUNNING


class EpisodeStats(NamedTuple):
    """All that the reward needs to know about an episode."""

    reads: Int[ArrayLike, ""]
    visual_reads: Int[ArrayLike, ""]
    images: Int[ArrayLike, ""]
    slots: Int[ArrayLike, ""]
    channels: Int[ArrayLike, ""]
    novel_chars: Int[ArrayLike, ""]
    invalid: Int[ArrayLike, ""]
    repeats: Int[ArrayLike, ""]
    forced: Bool[ArrayLike, ""]
    order: Int[ArrayLike, " N"]  # The package: the cells read, in order, then -1.


def reset(space: EvidenceSpace) -> State:
    """The state before the first action."""
    chex.assert_rank(list(space), 2)
    chex.assert_equal_shape(list(space))
    unread = jnp.zeros_like(space.available, dtype=jnp.int16)
    return State(unread, jnp.int32(0), jnp.int32(0), jnp.int32(Ending.RUNNING))


def legal_reads(state: State, space: EvidenceSpace, limits: Limits) -> Bool[Array, "S C"]:
    """The cells that the next action may read."""
    return _legal(state, limits, space.available, state.read, space.images)


def step(state: State, action: Int[ArrayLike, ""], space: EvidenceSpace, limits: Limits) -> State:
    """Applies one action. An ended episode ignores it."""
    action = jnp.asarray(action)
    chex.assert_rank(action, 0)

    def asked(per_cell: ArrayLike) -> Array:
        """The action's cell; zero if there is no such cell."""
        return (
            jnp.ravel(per_cell)
            .at[action]
            .get(mode="fill", fill_value=0, wrap_negative_indices=False)
        )

    repeated, new_images = asked(state.place) > 0, asked(space.images)
    legal = _legal(state, limits, asked(space.available), repeated, new_images)
    reads, images = state.reads + legal, state.images + legal * new_images
    rules: list[tuple[ArrayLike, ArrayLike]] = [
        (state.done, state.ending),
        (legal & (reads >= limits.reads), Ending.BUDGET),
        (legal, Ending.RUNNING),
        (action == STOP, Ending.STOP),
        (action == OVERFLOW, Ending.OVERFLOW),
        (action == MALFORMED, Ending.MALFORMED),
        (repeated, Ending.REPEAT),
    ]
    ending = jnp.select([when for when, _ in rules], [then for _, then in rules], Ending.ILLEGAL)
    taken = jnp.where(legal, action.astype(jnp.int32), state.place.size)
    place = jnp.ravel(state.place).at[taken].set(reads.astype(state.place.dtype), mode="drop")
    place = place.reshape(state.place.shape)
    return State(place, reads, images.astype(jnp.int32), ending.astype(jnp.int32))


def stats(state: State, space: EvidenceSpace) -> EpisodeStats:
    """Counts what the episode has read, and how it ended."""
    invalid = (state.ending == Ending.ILLEGAL) | (state.ending == Ending.MALFORMED)
    return EpisodeStats(
        reads=state.reads,
        visual_reads=_total(jnp.asarray(space.images) > 0, state),
        images=state.images,
        slots=state.read.any(axis=1).sum(),
        channels=state.read.any(axis=0).sum(),
        novel_chars=_total(space.novel_chars, state),
        invalid=jnp.int32(invalid),
        repeats=jnp.int32(state.ending == Ending.REPEAT),
        forced=(state.ending == Ending.BUDGET) | (state.ending == Ending.OVERFLOW),
        order=jnp.full(1 + state.place.size, -1).at[state.place].set(_cells(state))[1:],
    )


def _legal(
    state: State, limits: Limits, available: ArrayLike, read: Array, images: ArrayLike
) -> Array:
    """Whether a cell may be read, for one cell or for all."""
    unread = jnp.logical_and(available, ~read)
    within_budget = state.reads < limits.reads
    within_image_cap = state.images + images <= limits.images
    return unread & within_budget & within_image_cap & ~state.done


def _cells(state: State) -> Int[Array, "S C"]:
    return jnp.arange(state.place.size).reshape(state.place.shape)


def _total(per_cell: Int[ArrayLike, "S C"], state: State) -> Int[Array, ""]:
    return jnp.where(state.read, per_cell, 0).sum()
