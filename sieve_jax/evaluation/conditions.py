"""The ways of choosing evidence that an evaluation compares. Each gives one result an example."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence

import numpy as np
from ml_collections import ConfigDict

from sieve_jax.agent.episode import Episode
from sieve_jax.agent.model_policy import play_model
from sieve_jax.agent.protocol import Rules
from sieve_jax.agent.results import Result, judge_episodes
from sieve_jax.agent.reward_terms import Reward
from sieve_jax.agent.rollout import FunctionPolicy, play
from sieve_jax.agent.verifier import Verdict
from sieve_jax.evidence.records import Address, Cell, Evidence, Example, Frame, Label, Slot
from sieve_jax.models.model import Model
from sieve_jax.parallel import hosts

__all__ = [
    "run_agent",
    "run_constant",
    "run_evidence_only",
    "run_exhaustive",
    "run_random",
    "thinned",
]

_EXAMPLES_AT_ONCE = 512
_STREAM = 4  # Keeps evaluation's randomness apart from training's.


def run_agent(
    agent: Model,
    verifier: Model,
    examples: Sequence[Example],
    rules: Rules,
    config: ConfigDict,
    for_reward: Reward | None = None,
) -> list[Result]:
    """The agent samples one episode an example, unconstrained."""

    def finish(episodes: list[Episode]) -> list[Result]:
        play_model([[episode] for episode in episodes], agent, rules)
        return judge_episodes(episodes, verifier, rules, for_reward)

    return run_episodes(finish, examples, config, "agent")


def run_random(
    sizes: dict[str, int],
    verifier: Model,
    examples: Sequence[Example],
    rules: Rules,
    config: ConfigDict,
) -> list[Result]:
    """A random legal package of `sizes[id]` cells. With no size, the claim alone is judged."""

    def finish(episodes: list[Episode]) -> list[Result]:
        _read_at_random(episodes, sizes, rules)
        return judge_episodes(episodes, verifier, rules)

    return run_episodes(finish, examples, config, "random" if sizes else "claim only")


def run_evidence_only(
    played: Sequence[Result],
    verifier: Model,
    examples: Sequence[Example],
    rules: Rules,
    config: ConfigDict,
) -> list[Result]:
    """The packages of `played`, each under the claim of another example, drawn at random."""
    ring = np.random.default_rng([config.seed, _STREAM]).permutation(len(examples)).tolist()
    claims = {played[a].id: examples[b].claim for a, b in itertools.pairwise([*ring, ring[0]])}
    reads = {result.id: result.reads for result in played}

    def choose(episode: Episode) -> Address | None:
        if rest := reads[episode.example.id][len(episode.package) :]:
            return Address(rest[0][0] - 1, episode.evidence.channels.index(rest[0][1]))
        return None

    def finish(fresh: list[Episode]) -> list[Result]:
        swapped = [dataclasses.replace(e.example, claim=claims[e.example.id]) for e in fresh]
        _read(episodes := [Episode(example) for example in swapped], choose, rules)
        judged = judge_episodes(episodes, verifier, rules)
        return [dataclasses.replace(result, claim=claims[result.id]) for result in judged]

    return run_episodes(finish, examples, config, "evidence only")


def run_constant(
    label: Label, examples: Sequence[Example], rules: Rules, config: ConfigDict
) -> list[Result]:
    """Reads nothing, and always answers `label`."""

    def finish(episodes: list[Episode]) -> list[Result]:
        _read_at_random(episodes, {}, rules)
        return [Result.of(e, Verdict(label, float(label == Label.FAKE))) for e in episodes]

    return run_episodes(finish, examples, config, "majority")


def run_exhaustive(
    verifier: Model, examples: Sequence[Example], rules: Rules, config: ConfigDict
) -> list[Result]:
    """Reads every cell of `thinned` evidence, in order of time, whatever the budget of reads."""

    def finish(fresh: list[Episode]) -> list[Result]:
        return judge_episodes(read_whole(fresh, rules), verifier, rules)

    return run_episodes(finish, examples, config, "exhaustive")


def read_whole(fresh: Sequence[Episode], rules: Rules) -> list[Episode]:
    """For each, an episode that has read every cell of its `thinned` evidence."""
    episodes = [Episode(thinned(e.example, rules.limits.images)) for e in fresh]
    cells = max(len(episode.evidence.addresses()) for episode in episodes)
    limits = rules.limits._replace(reads=cells + 1)
    free = dataclasses.replace(rules, limits=limits, notes=False, transcript="compact")
    play(episodes, FunctionPolicy(lambda e: e.say(min(e.legal, default=None), "", free)), free)
    return episodes


def thinned(example: Example, images: int) -> Example:
    """The example with all of its text, and at most `images` of its frames, evenly spaced.

    A frame that two cells hold is kept once.
    """
    evidence = example.evidence
    homes: dict[Frame, Address] = {}
    for address in evidence.addresses():
        for frame in evidence[address].frames:
            homes.setdefault(frame, address)
    frames = sorted(homes, key=lambda frame: frame.time)
    places = np.linspace(0, len(frames) - 1, min(images, len(frames))).round().astype(int)
    kept = [frames[place] for place in places]

    def thin(number: int, slot: Slot) -> Slot:
        cells = [
            Cell(cell.texts, tuple(frame for frame in kept if homes[frame] == (number, channel)))
            for channel, cell in enumerate(slot.cells)
        ]
        return dataclasses.replace(slot, cells=tuple(cells))

    slots = tuple(thin(*numbered) for numbered in enumerate(evidence.slots))
    return dataclasses.replace(example, evidence=Evidence(slots, evidence.channels))


def run_episodes(
    finish: Callable[[list[Episode]], list[Result]],
    examples: Sequence[Example],
    config: ConfigDict,
    name: str,
) -> list[Result]:
    """Has `finish` play and judge a fresh episode of each example, over all processes."""

    def work(indices: Sequence[int]) -> list[dict]:
        sampling = config.eval.temperature, config.eval.top_p
        episodes = [Episode(examples[i], (config.seed, _STREAM, i), *sampling) for i in indices]
        return [vars(result) for result in finish(episodes)]

    rows = hosts.map_shared(work, range(len(examples)), _EXAMPLES_AT_ONCE, name)
    return [Result(**row) for row in rows]


def _read_at_random(episodes: Sequence[Episode], sizes: dict[str, int], rules: Rules) -> None:
    def choose(episode: Episode) -> Address | None:
        done = len(episode.package)
        if done >= sizes.get(episode.example.id, 0) or not episode.legal:
            return None
        choice = np.random.default_rng([*episode.seed, done]).integers(len(episode.legal))
        return episode.legal[choice]

    _read(episodes, choose, rules)


def _read(
    episodes: Sequence[Episode], choose: Callable[[Episode], Address | None], rules: Rules
) -> None:
    """Plays without notes: each reads what `choose` gives, until that is None."""
    rules = dataclasses.replace(rules, notes=False)
    play(episodes, FunctionPolicy(lambda episode: episode.say(choose(episode), "", rules)), rules)
