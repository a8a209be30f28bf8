"""The work that every side of `step.py` does: the videos, the reads and the replies' words."""

from pathlib import Path
from typing import Any

import numpy as np

from sieve_jax.agent.episode import Episode
from sieve_jax.agent.prompts import agent_prompt, verifier_prompt
from sieve_jax.agent.protocol import Rules
from sieve_jax.evidence.records import Address, Cell, Evidence, Example, Frame, Label, Slot
from sieve_jax.models.families import qwen3_vl_stand_ins as stand_ins
from sieve_jax.models.images import noise_picture

REPLY_TOKENS = 40
_WORDS = "police said the video was filmed near a bridge last winter after heavy rain".split()  # noqa: SIM905
NOTE = " ".join(_WORDS[:6])


def scripted_episodes(case: dict[str, Any], seed: int) -> dict[Episode, list[Address]]:
    """Each rollout, and what it is to read. No two seeds share a frame."""
    numbers = range(seed * case["examples"], (seed + 1) * case["examples"])
    examples = [_example(case["slots"], 1000 * number) for number in numbers]
    return {
        Episode(example): _script(case["slots"], reads, rollout)
        for example in examples
        for rollout, reads in enumerate(case["reads"])
    }


def write_stand_in(folder: Path, name: str, rules: Rules) -> None:
    """A released Qwen's folder without weights. Its tokenizer has a token for each word used here."""
    texts = [
        agent_prompt(rules),
        verifier_prompt(rules),
        " ".join(_WORDS),
        "Fake",
        "Real",
        "user",
        "assistant",
    ]
    tokenizer = stand_ins.byte_tokenizer(texts, size=4096)
    stand_ins.write_folder(folder, stand_ins.released_config(name), tokenizer, (2**16, 2**24))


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


def _script(slots: int, count: int, rollout: int) -> list[Address]:
    """One CTX read to two KEY reads, among the text reads."""
    rng, visual = np.random.default_rng(rollout), round(count * 3 / 8)
    looked_at = rng.permutation(slots).tolist()[:visual]
    seen = [Address(slot, 2 if i % 3 == 2 else 3) for i, slot in enumerate(looked_at)]
    texts = rng.permutation(2 * slots)[: count - visual].tolist()
    reads = seen + [Address(*divmod(cell, 2)) for cell in texts]
    return [reads[i] for i in rng.permutation(len(reads))]
