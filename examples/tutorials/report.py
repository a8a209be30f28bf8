"""Scores a run on the tutorials beside word overlap, and shows how its agents read.

    python examples/tutorials/report.py RUN

Intervals resample the test videos, since the questions on one video are not independent.
"""

import collections
import math
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from absl import app

import sieve_jax
from sieve_jax import Address, Example


class Overlap:
    """Says Real if cells hold enough of the claim's words, rare words counting for more."""

    def __init__(self, train: Sequence[Example], reads: int) -> None:
        """The weights, and the threshold for so many random reads, come from `train`."""
        slots = {
            example.evidence[at].text for example in train for at in example.evidence.addresses()
        }
        self._slots, self._reads = len(slots), reads
        self._counts = collections.Counter(word for text in slots for word in _words(text))
        self._rng = np.random.default_rng(0)
        shares, real = np.array([[self._share(e), e.label == "real"] for e in train]).T
        self._least = max(np.unique(shares), key=lambda least: np.mean((shares >= least) == real))

    def is_right(self, example: Example) -> bool:
        return (self._share(example) >= self._least) == (example.label == "real")

    def _share(self, example: Example) -> float:
        cells = self._rng.permutation(example.evidence.addresses())[: self._reads]
        heard = _words(" ".join(example.evidence[Address(*cell)].text for cell in cells))
        claimed = _words(example.claim)
        return self._weight(claimed & heard) / max(self._weight(claimed), 1e-9)

    def _weight(self, words: Iterable[str]) -> float:
        return math.fsum(math.log(self._slots / (1 + self._counts[word])) for word in words)


def _words(text: str) -> set[str]:
    return set(re.findall(r"[a-z]+", text.lower()))


def accuracies(right: pd.DataFrame, videos: list[int]) -> pd.DataFrame:
    """`right` has a column a condition. Gains are paired."""
    groups = right.groupby(videos)
    sums, sizes = groups.sum().to_numpy(float), groups.size().to_numpy()
    draws = np.random.default_rng(0).multinomial(len(sizes), [1 / len(sizes)] * len(sizes), 2000)
    drawn = pd.DataFrame(draws @ sums / (draws @ sizes)[:, None], columns=right.columns)
    gains = drawn.sub(drawn.claim_only, axis=0).quantile([0.025, 0.975]).set_axis(["low", "high"])
    means = right.mean()
    return 100 * pd.DataFrame(
        {"accuracy": means, "over claim_only": means - means.claim_only, **gains.T}
    )


def reading(played: pd.DataFrame, test: Sequence[Example]) -> pd.DataFrame:
    """By number of reads. Only a Real example's video holds the answer."""
    real = played.label == "real"
    clues = [f"{example.clues[0].slot + 1} ASR" for example in test]
    found = [clue in trail.split(", ") for clue, trail in zip(clues, played.trail, strict=True)]
    rates = {
        "accuracy": played.correct,
        "reads the answer": pd.Series(found)[real],
        "by chance": (played.reads / [len(example.evidence.slots) for example in test])[real],
    }
    table = 100 * pd.DataFrame(rates).astype(float)
    by_reads = table.groupby(played.reads).mean().assign(examples=played.reads.value_counts())
    return pd.concat([by_reads, table.mean().to_frame("all").T.assign(examples=len(test))])


def main(arguments: list[str]) -> None:
    if len(arguments) != 2:
        raise app.UsageError("Give the run's folder.")
    run, store = (
        sieve_jax.load_run(arguments[1]),
        sieve_jax.EvidenceStore(Path(arguments[1], "evidence")),
    )
    train, test = list(store.split("train")), list(store.split("test"))
    played = {name: run.predictions(name) for name in ("claim_only", "random", "sft", "grpo")}
    right = pd.DataFrame({name: table.correct for name, table in played.items()})
    for reads in (1, run.config.env.reads, run.config.prep.slots.most):
        right[f"word overlap, {reads} read"] = list(map(Overlap(train, reads).is_right, test))
    videos = [hash(example.evidence) for example in test]
    print(accuracies(right, pd.factorize(pd.Series(videos))[0].tolist()).round(1).to_string())
    for agent in ("sft", "grpo"):
        print(f"\n{agent}, by reads\n{reading(played[agent], test).round(1).to_string()}")


if __name__ == "__main__":
    app.run(main)
