"""Writes a tiny Qwen3-VL with random weights as a model folder, to be loaded like any other.

Its tokenizer is fitted to the training split: a token for each common word, and one for each
fixed phrase of the protocol. Any other text is spelt in bytes.
"""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from sieve_jax.agent import prompts
from sieve_jax.agent.episode import Episode
from sieve_jax.agent.protocol import Rules, plain
from sieve_jax.agent.rollout import play
from sieve_jax.agent.rule_teacher import rule_teacher
from sieve_jax.agent.turns import named_cells, verifier_turn
from sieve_jax.evidence.records import Example
from sieve_jax.models.families.qwen3_vl_stand_ins import byte_tokenizer, write_folder
from sieve_jax.models.hub import read_spec
from sieve_jax.models.weights import write_random_checkpoint

__all__ = ["write_scratch_model"]

_HEAD_SIZE, _PATCH = 32, 8
_SAMPLE, _WORD_TOKENS, _SHORTEST_PHRASE = 400, 900, 3


def write_scratch_model(
    folder: Path, size: ConfigDict, examples: Sequence[Example], rules: Rules, seed: int
) -> None:
    """`size` gives the decoder's `width`, `layers` and `mlp`."""
    tokenizer = _fit_tokenizer([examples[i] for i in range(min(len(examples), _SAMPLE))], rules)
    pixels = (2 * _PATCH) ** 2, rules.frame_pixels
    write_folder(folder, _config(size, tokenizer), tokenizer, pixels)
    write_random_checkpoint(folder, read_spec(folder / "config.json"), seed)


def _config(size: ConfigDict, tokenizer: Any) -> dict[str, Any]:
    heads = max(2, size.width // _HEAD_SIZE)
    rope = {"rope_type": "default", "rope_theta": 10_000.0, "mrope_section": [6, 5, 5]}
    return {
        "model_type": "qwen3_vl",
        "tie_word_embeddings": True,
        "text_config": {
            "vocab_size": tokenizer.get_vocab_size(),
            "hidden_size": size.width,
            "intermediate_size": size.mlp,
            "num_hidden_layers": size.layers,
            "num_attention_heads": heads,
            "num_key_value_heads": heads // 2,
            "head_dim": _HEAD_SIZE,
            "rope_parameters": rope,
        },
        "vision_config": {
            "depth": 1,
            "hidden_size": 32,
            "intermediate_size": 64,
            "num_heads": 2,
            "patch_size": _PATCH,
            "num_position_embeddings": 16,
            "out_hidden_size": size.width,
            "deepstack_visual_indexes": [0],
        },
    }


def _fit_tokenizer(examples: Sequence[Example], rules: Rules) -> Any:
    episodes = [Episode(example, (index,)) for index, example in enumerate(examples)]
    play(episodes, rule_teacher(rules), rules)
    phrases = {
        prompts.agent_prompt(rules),
        prompts.verifier_prompt(rules),
        "system\n",
        "user\n",
        "assistant\n",
    }
    phrases |= {"Fake", "Real", *examples[0].evidence.channels}
    contents = [str(number) for number in range(100)]
    for episode in episodes:
        evidence = episode.evidence
        texts = [evidence[address].text for address in episode.package]
        own = [plain(text) for text in (episode.example.claim, *texts, *episode.notes) if text]
        case = verifier_turn(episode.example.claim, named_cells(evidence, episode.package), rules)
        parts = [part for turn in (*episode.turns, episode.replies, case) for part in turn]
        phrases |= _fixed_phrases((p for p in parts if isinstance(p, str)), own, evidence.channels)
        contents += [*own, *(f" {note}" for note in episode.notes)]

    tokenizer = byte_tokenizer(contents, _WORD_TOKENS)
    tokenizer.add_tokens(sorted(phrases))
    return tokenizer


def _fixed_phrases(texts: Iterable[str], own: list[str], channels: Sequence[str]) -> set[str]:
    """What is left of the texts without the example's own words, numbers and channel names."""
    varying = [f" ?{re.escape(text)}" for text in sorted(own, key=len, reverse=True)]
    varying += [r"\d+", *(rf"{re.escape(channel)}(?![-+xv])" for channel in channels)]
    pieces = {piece for text in texts for piece in re.split("|".join(varying), text)}
    return {piece for piece in pieces if len(piece) >= _SHORTEST_PHRASE}
