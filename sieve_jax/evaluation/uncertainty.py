"""Intervals and paired tests. Examples are what is resampled; seeds are compared in reports."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import scipy.stats

from sieve_jax.agent.results import Result
from sieve_jax.evidence.records import Label

__all__ = ["intervals", "paired_gain", "paired_test"]

_RESAMPLES, _AT_ONCE = 2000, 250


def bootstrap(rows: np.ndarray, statistic: Callable[[np.ndarray], np.ndarray]) -> list[float]:
    """The 95% percentile interval of a statistic of column means. `rows` has a row an example.

    Drawing how often each distinct row occurs is the same as drawing rows, and far cheaper.
    """
    distinct, counts = np.unique(np.asarray(rows, float), axis=0, return_counts=True)
    rng, n = np.random.default_rng(0), len(rows)
    values = [
        statistic(rng.multinomial(n, counts / n, _AT_ONCE) @ distinct / n)
        for _ in range(_RESAMPLES // _AT_ONCE)
    ]
    return np.percentile(np.concatenate(values), [2.5, 97.5]).tolist()


def intervals(results: Sequence[Result], rewards: np.ndarray) -> dict[str, list[float]]:
    """Bootstrap intervals of one condition's main metrics."""
    confusion = _confusion(results)
    means = {"mean_reads": np.array([r.stats["reads"] for r in results]), "mean_reward": rewards}
    return {name: bootstrap(confusion, rate) for name, rate in _RATES.items()} | {
        name: bootstrap(values[:, None], np.ravel) for name, values in means.items()
    }


def paired_test(these: Sequence[Result], others: Sequence[Result]) -> dict[str, Any]:
    """Two conditions on the same examples: gains with their intervals, and McNemar's exact test."""
    assert [r.id for r in these] == [r.id for r in others], "The examples differ."
    both = np.hstack([_confusion(these), _confusion(others)])
    found: dict[str, Any] = {}
    for name in ("accuracy", "macro_f1"):

        def gain(shares: np.ndarray, rate: Callable = _RATES[name]) -> np.ndarray:
            return np.subtract(*map(rate, np.hsplit(shares, 2)))

        low, high = bootstrap(both, gain)
        mean = gain(both.mean(axis=0, keepdims=True)).item()
        found[f"{name}_gain"] = {"mean": mean, "low": low, "high": high}
    difference = np.subtract(*map(_accuracy, np.hsplit(both, 2)))
    wins, losses = int((difference > 0).sum()), int((difference < 0).sum())
    p_value = scipy.stats.binomtest(wins, wins + losses).pvalue if wins + losses else 1.0
    return found | {"wins": wins, "losses": losses, "p_value": float(p_value)}


def paired_gain(after: np.ndarray, before: np.ndarray) -> dict[str, float]:
    """The mean of `after - before` over the same examples, with its 95% t interval."""
    gain = np.asarray(after, float) - np.asarray(before, float)
    margin = scipy.stats.t.ppf(0.975, len(gain) - 1) * scipy.stats.sem(gain)
    return {"mean": gain.mean(), "low": gain.mean() - margin, "high": gain.mean() + margin}


def _confusion(results: Sequence[Result]) -> np.ndarray:
    """For Fake and then Real: whether it is the label, the verdict, and both."""
    truth = np.array([[result.label == label for label in Label] for result in results])
    said = np.array([[result.verdict == label for label in Label] for result in results])
    return np.hstack([truth, said, truth & said]).astype(float)


def _accuracy(shares: np.ndarray) -> np.ndarray:
    return shares[:, 4:].sum(axis=1)


def _f1(shares: np.ndarray) -> np.ndarray:
    truth, said, both = np.hsplit(shares, 3)
    return 2 * both / np.maximum(truth + said, 1e-12)


_RATES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "accuracy": _accuracy,
    "macro_f1": lambda shares: _f1(shares).mean(axis=1),
    "fake_f1": lambda shares: _f1(shares)[:, 0],
}
