"""What stages 1 and 3 would send to an endpoint, counted on real prompts and without a call."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from sieve_jax.agent.episode import Episode
from sieve_jax.agent.protocol import Rules
from sieve_jax.agent.rollout import FunctionPolicy, play
from sieve_jax.endpoints.questions import Question, estimated_tokens
from sieve_jax.evidence.records import Cell, Evidence, Example, Frame, Label, Slot
from sieve_jax.models.images import noise_picture
from sieve_jax.stages.judge import distinct_packages, judge_question
from sieve_jax.stages.selection import Selection
from sieve_jax.stages.teacher import hinted_prompt
from sieve_jax.stages.trajectories import TrainingSet, Trajectory

__all__ = ["TypicalSet", "judge_estimate", "teacher_estimate"]

_TYPICAL_READS = 8  # The paper's agent makes 8.3 to 8.5 after learning from its teacher.
_SAMPLE = 32
_NOTE = "word " * 20
_COUNTS = ("calls", "images", "input_tokens", "output_tokens")


class TypicalSet:
    """Stands in for a training split that is not prepared yet: one full video, so many times."""

    def __init__(self, count: int) -> None:
        frame, text = Frame(noise_picture(576, 1024).jpeg, 0.0), Cell(("word " * 15,))
        slot = Slot(
            0.0, 3.0, frame, (text, text, Cell(frames=(frame,) * 3), Cell(frames=(frame,) * 2))
        )
        self.examples = [
            Example("typical", "word " * 30, Label.FAKE, "train", Evidence((slot,) * 10))
        ] * count

    def __len__(self) -> int:
        return len(self.examples)


def teacher_estimate(
    training: TrainingSet, config: ConfigDict, limit: int | None = None
) -> dict[str, Any]:
    """The counts for episodes of typical length and, under "at_most", for the longest."""
    rules, examples = Rules.from_config(config), len(range(len(training))[:limit])
    system = hinted_prompt(rules)

    def counts(reads: int) -> dict[str, int]:
        episodes = _played(training, examples, reads, rules)
        calls = [
            (Question("", system(e), e.turns[: turn + 1], e.replies[:turn]), reply)
            for e in episodes
            for turn, reply in enumerate(e.replies)
        ]
        return _total(calls, examples * len(config.teacher.temperatures) / len(episodes))

    return counts(_TYPICAL_READS) | {"at_most": counts(rules.limits.reads)}


def judge_estimate(
    training: TrainingSet,
    config: ConfigDict,
    candidates: Sequence[Trajectory] | None,
    limit: int | None = None,
) -> dict[str, Any]:
    """The counts for `candidates` or, while there are none, as for `teacher_estimate`."""
    rules, examples = Rules.from_config(config), len(range(len(training))[:limit])
    if candidates is not None:
        distinct = list(distinct_packages(candidates, Selection(training)))
        sample = [distinct[index] for index in _spread(len(distinct), 8 * _SAMPLE)]
        calls = [
            (judge_question(example, trajectory.package(example.evidence), rules), "Unknown")
            for trajectory in sample
            for example in [training.find(trajectory.id)]
        ]
        return _total(calls, len(distinct) / max(1, len(sample)))

    def counts(reads: int) -> dict[str, int]:
        episodes = _played(training, examples, reads, rules)
        calls = [(judge_question(e.example, e.package, rules), "Unknown") for e in episodes]
        each = len(config.teacher.temperatures) + config.sft_verifier.agent_rollouts
        return _total(calls, examples * each / len(episodes))

    return counts(_TYPICAL_READS) | {"at_most": counts(rules.limits.reads)}


def _played(training: TrainingSet, examples: int, reads: int, rules: Rules) -> list[Episode]:
    """A sample of the first `examples`, each with up to `reads` cells read at random."""
    rng = np.random.default_rng(0)

    def answer(episode: Episode) -> str:
        goes_on = episode.legal and len(episode.package) < reads
        read = episode.legal[rng.integers(len(episode.legal))] if goes_on else None
        return episode.say(read, _NOTE, rules)

    episodes = [Episode(training.examples[index]) for index in _spread(examples, _SAMPLE)]
    play(episodes, FunctionPolicy(answer), rules)
    return episodes


def _spread(count: int, most: int) -> list[int]:
    return np.linspace(0, count - 1, min(count, most)).round().astype(int).tolist()


def _total(calls: Sequence[tuple[Question, str]], scale: float) -> dict[str, int]:
    rows = [
        (1, len(question.pictures()), question.estimated_tokens(), estimated_tokens(reply))
        for question, reply in calls
    ]
    return {name: round(scale * sum(row[i] for row in rows)) for i, name in enumerate(_COUNTS)}
