"""The vmapped environment and reward, beside a plain Python loop over the same episodes.

    python benchmarks/core.py [--json] [--episodes=100000]

Episodes are random legal reads of the paper's 10 x 4 cells, with every kind of ending. Each side
starts from its own natural form of them: arrays on the device, or lists.
"""

import functools
import time
from typing import Any

import jax
import numpy as np
from absl import flags

from sieve_jax import env, reward
from sieve_jax.cli import startup
from sieve_jax.cli.command import Command

command = Command(__doc__)
flags.DEFINE_integer("episodes", 100_000, "How many to play.", 1, flag_values=command.flags)

_LIMITS, _WEIGHTS, _REPEATS = env.Limits(), reward.RewardWeights(), 5


def random_episodes(count: int) -> tuple[env.EvidenceSpace, np.ndarray, np.ndarray]:
    """Spaces, scripts of 24 actions, and the verifier's outcomes. A third use up the budget."""
    rng = np.random.default_rng(0)
    available = rng.random((count, 10, 4)) < [0.8, 0.8, 1, 1]
    images = np.int32(available * [0, 0, 3, 1])
    chars = np.int32(available * rng.integers(90, size=available.shape) * [1, 1, 0, 0])
    ranks = rng.random(available.shape) + 0.4 * (images == 3) + 2 * ~available
    actions = np.argsort(ranks.reshape(count, -1))[:, : _LIMITS.reads]
    endings = rng.choice([env.STOP, env.MALFORMED, 0], count, p=[0.9, 0.05, 0.05])
    last = np.arange(_LIMITS.reads) == rng.integers(36, size=(count, 1))
    actions = np.where(last, endings[:, None], actions).astype(np.int32)
    outcomes = rng.choice(3, count, p=[0.8, 0.18, 0.02]).astype(np.int32)
    return env.EvidenceSpace(available, images, chars), actions, outcomes


@jax.jit
@functools.partial(jax.vmap, in_axes=(0, 0, 0, None, None))
def vmapped(space: Any, actions: Any, outcome: Any, limits: Any, weights: Any) -> jax.Array:
    def act(state: env.State, action: jax.Array) -> tuple[env.State, None]:
        return env.step(state, action, space, limits), None

    state, _ = jax.lax.scan(act, env.reset(space), actions)
    return reward.reward(env.stats(state, space), outcome, weights)


def looped(available: list, images: list, chars: list, actions: list[int], outcome: int) -> float:
    read: list[tuple[int, int]] = []
    shown = invalid = repeats = 0
    for action in actions:
        slot, channel = cell = divmod(action, 4)
        if action == env.STOP:
            break
        if cell in read:
            repeats = 1
            break
        if action < 0 or not available[slot][channel] or shown + images[slot][channel] > 24:
            invalid = 1
            break
        read.append(cell)
        shown += images[slot][channel]
    if not read:
        return -1 - 0.15 * invalid
    behaviour = 0.15 * invalid + 0.08 * repeats
    if outcome:
        return -1 if outcome == 2 else -1 - behaviour
    visual = sum(images[s][c] > 0 for s, c in read)
    variety = len({s for s, _ in read}) + len({c for _, c in read})
    coverage = (
        0.45 * min(1, sum(chars[s][c] for s, c in read) / 180)
        + 0.25 * min(1, max(visual / 2, shown / 4))
        + 0.20 * min(1, variety / 4)
        + 0.10 * min(1, len(read) / 3)
    )
    reading = min(0.15, 0.01 * len(read) + 0.005 * visual)
    return 0.2 + 0.8 * coverage - reading - behaviour - 0.03 * (len(read) == 24)


def timed(work: Any) -> tuple[float, Any]:
    started = time.perf_counter()
    result = work()
    return time.perf_counter() - started, result


def main() -> int:
    startup.start()
    episodes = random_episodes(command.flags.episodes)
    placed, lists = jax.device_put(episodes), [x.tolist() for x in jax.tree.leaves(episodes)]
    ours = [timed(lambda: np.asarray(vmapped(*placed, _LIMITS, _WEIGHTS))) for _ in range(_REPEATS)]
    loop = [timed(lambda: list(map(looped, *lists))) for _ in range(_REPEATS)]
    seconds = {"vmapped": min(s for s, _ in ours), "loop": min(s for s, _ in loop)}
    found = {
        "episodes": command.flags.episodes,
        "seconds": seconds,
        "first_call_seconds": ours[0][0],
        "speedup": seconds["loop"] / seconds["vmapped"],
        "largest_difference": float(np.abs(ours[0][1] - loop[0][1]).max()),
    }
    text = (
        "{episodes:,} episodes: vmapped {seconds[vmapped]:.3f} s, loop {seconds[loop]:.3f} s, "
        "{speedup:.1f}x. Rewards differ by {largest_difference:.0e} at most."
    )
    command.emit(found, text.format(**found))
    return int(found["largest_difference"] > 1e-5)


if __name__ == "__main__":
    command.run(main)
