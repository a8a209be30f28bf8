"""The paper's step as a script: 32 groups of 8 uneven episodes on 10-slot videos."""

import io
import itertools
from pathlib import Path

import numpy as np
import tokenizers
from PIL import Image

from sieve_jax.agent import prompts
from sieve_jax.agent.episode import Episode
from sieve_jax.agent.protocol import Rules
from sieve_jax.agent.rollout import FunctionPolicy, play
from sieve_jax.evidence.records import Address, Cell, Evidence, Example, Frame, Label, Slot
from sieve_jax.models.families import qwen3_vl_stand_ins as stand_ins

__all__ = ["VOCABULARY", "examples", "scripted_reply", "write_model_folder"]

VOCABULARY = 2048
# Rollout i of group g makes _GROUP_READS[g % 8] * _ROLLOUT_SHARE[i] reads.
_GROUP_READS = 3, 4, 5, 6, 7, 8, 10, 14
_ROLLOUT_SHARE = 0.5, 0.7, 0.85, 1, 1, 1.15, 1.4, 2
_SLOTS, _CTX, _KEY = 10, 2, 3
_NOTE_WORDS = 17, 25  # A token each, which makes a reply about 41 tokens.
_WORDS = "police said the video was filmed near a bridge last winter after heavy rain".split()  # noqa: SIM905
# Where Qwen's tokenizer cuts text before it merges, but for English contractions.
_QWEN_PIECES = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


def examples(count: int) -> list[Example]:
    """No two share a frame."""
    rng, numbers, file = np.random.default_rng(0), itertools.count(), io.BytesIO()
    Image.new("RGB", (720, 1280)).save(file, "JPEG")

    def frames(count: int) -> tuple[Frame, ...]:
        return tuple(Frame(file.getvalue() + b"%d" % next(numbers), 0) for _ in range(count))

    def slot(at: int) -> Slot:
        texts = (Cell((_text(rng, words),)) for words in (15, 32))
        return Slot(at, at + 1, frames(1)[0], (*texts, Cell((), frames(3)), Cell((), frames(1))))

    videos = [Evidence(tuple(map(slot, range(_SLOTS)))) for _ in range(count)]
    return [Example(str(i), _text(rng, 20), Label.FAKE, "train", v) for i, v in enumerate(videos)]


def scripted_reply(episode: Episode, rules: Rules, shuffled: bool = False) -> str:
    """An episode's next reply. Its seed ends with its group's place in the step, and its own.

    If `shuffled`, a group has the number of its example, and a step draws those in random order.
    """
    *_, group, rollout = episode.seed
    group = int(episode.example.id) if shuffled else group
    done = len(episode.package)
    wanted = np.clip(round(_GROUP_READS[group % 8] * _ROLLOUT_SHARE[rollout % 8]), 2, 24)
    rng = np.random.default_rng([group, rollout, done])
    visual = (3 * (done + 1) + 4) // 8 > (3 * done + 4) // 8  # Three reads in eight.
    fitting = [a for a in episode.legal if (a.channel in (_CTX, _KEY)) == visual] or episode.legal
    read: Address | None = fitting[rng.integers(len(fitting))] if done < wanted else None
    return episode.say(read, _text(rng, int(rng.integers(*_NOTE_WORDS, endpoint=True))), rules)


def write_model_folder(folder: Path, name: str, rules: Rules) -> None:
    """A released Qwen without weights. Its tokenizer cuts as Qwen's does, into a token a piece."""
    episodes = [Episode(example, (7, 7)) for example in examples(1)]
    play(episodes, FunctionPolicy(lambda episode: scripted_reply(episode, rules)), rules)
    texts = [
        prompts.agent_prompt(rules),
        prompts.verifier_prompt(rules),
        "Fake",
        "Real",
        "user",
        "assistant",
    ]
    texts += [
        p for turn in (*episodes[0].turns, episodes[0].replies) for p in turn if type(p) is str
    ]

    cuts, tokenizer = tokenizers.pre_tokenizers, tokenizers.Tokenizer(tokenizers.models.BPE())
    pieces = cuts.Split(tokenizers.Regex(_QWEN_PIECES), "isolated")
    tokenizer.pre_tokenizer = cuts.Sequence([pieces, cuts.ByteLevel(False, use_regex=False)])
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=stand_ins.SPECIAL,
        initial_alphabet=cuts.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    stand_ins.write_folder(folder, stand_ins.released_config(name), tokenizer, (2**16, 2**24))


def _text(rng: np.random.Generator, words: int) -> str:
    return " ".join(rng.choice(_WORDS, words))
