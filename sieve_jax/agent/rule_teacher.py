"""A teacher and a judge made of rules, for runs without an endpoint.

Neither looks at the label to decide how much to read or keep. A teacher that stops early only on
Fake lets a verifier learn the label from a package's size.
"""

import itertools
from collections.abc import Sequence

import numpy as np

from sieve_jax.agent.episode import Episode
from sieve_jax.agent.protocol import Rules
from sieve_jax.agent.rollout import FunctionPolicy, Policy
from sieve_jax.evidence.novelty import novel_chars
from sieve_jax.evidence.records import Address, Cell, Example

__all__ = ["rule_judge", "rule_teacher"]

_MOST_READS = 5
_NOTE_WORDS, _NOTE_CHARS = 3, 30


def rule_teacher(rules: Rules) -> Policy:
    """Reads from 1 to 5 cells: around the clue on generated data, by simple signals on real data."""

    def answer(episode: Episode) -> str:
        rng = np.random.default_rng(episode.seed)
        reads, example = rng.integers(1, _MOST_READS + 1), episode.example
        ranked = _around_clue(example, rng) if example.clues else _by_signals(example, rng)
        read = next((address for address in ranked if address in episode.legal), None)
        note = _note(episode.evidence[episode.last_read]) if episode.last_read else ""
        return episode.say(read if len(episode.package) < reads else None, note, rules)

    return FunctionPolicy(answer)


def rule_judge(example: Example, package: Sequence[Address]) -> bool:
    """Keeps a package that holds a clue. On real data rules cannot tell, so any evidence will do."""
    return bool(set(example.clues) & set(package) if example.clues else package)


def _around_clue(example: Example, rng: np.random.Generator) -> list[Address]:
    """The clue, the rest of its slot, then the other slots, each from its frames on."""
    clue, evidence = example.clues[0], example.evidence

    def rank(address: Address) -> tuple[float, ...]:
        elsewhere = address.slot != clue.slot
        text_elsewhere = elsewhere and not evidence[address].frames
        return address != clue, elsewhere, address.slot, text_elsewhere, rng.random()

    return sorted(evidence.addresses(), key=rank)


def _by_signals(example: Example, rng: np.random.Generator) -> list[Address]:
    """Text by how much it adds to the claim, in turn with frames, longer slots' likelier first."""
    evidence = example.evidence
    texts = [address for address in evidence.addresses() if evidence[address].texts]
    frames = [address for address in evidence.addresses() if address not in texts]
    texts.sort(
        key=lambda address: -novel_chars(evidence[address].text, example.claim, fold_scripts=False)
    )
    frames.sort(
        key=lambda a: (evidence.slots[a.slot].start - evidence.slots[a.slot].end) * rng.random()
    )
    return [address for pair in itertools.zip_longest(texts, frames) for address in pair if address]


def _note(cell: Cell) -> str:
    if cell.texts:
        return f"begins {' '.join(cell.text.split()[:_NOTE_WORDS])[:_NOTE_CHARS]}"
    return "frames of the scene"
