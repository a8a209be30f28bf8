"""The paper's reward plus terms of your own, which a config names as `file.py:function=weight`."""

import dataclasses
import functools
import hashlib
import importlib.util
import inspect
import runpy
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from sieve_jax import reward
from sieve_jax.env import EpisodeStats
from sieve_jax.errors import UserError, unknown

__all__ = ["Reward", "Rollout", "load_term"]


class Rollout(NamedTuple):
    """What a term sees of one judged episode. Rollout logs keep all of it."""

    stats: EpisodeStats
    read_slots: Int[ArrayLike, " N"]  # Each read's slot, from 0, in order; then -1.
    read_channels: Int[ArrayLike, " N"]  # Likewise: 0 to 3 for OCR, ASR, CTX, KEY; 4 for any other.
    outcome: Int[ArrayLike, ""]  # A `reward.Outcome`.
    is_fake: Bool[ArrayLike, ""]  # The label.
    p_fake: Float[ArrayLike, ""]  # The verifier's.
    tokens: Int[ArrayLike, ""]  # How many the agent generated.


Term = Callable[[Rollout], ArrayLike]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Reward:
    """A pytree whose leaves are the weights, so changing one never recompiles."""

    weights: reward.RewardWeights = dataclasses.field(default_factory=reward.RewardWeights)
    term_weights: tuple[float, ...] = ()
    terms: tuple[Term, ...] = dataclasses.field(default=(), metadata={"static": True})

    def __call__(self, rollout: Rollout) -> Float[Array, ""]:
        value = reward.reward(rollout.stats, rollout.outcome, self.weights)
        for weight, term in zip(self.term_weights, self.terms, strict=True):
            extra = jnp.asarray(term(rollout), jnp.float32)
            # Clipping would hide an infinity, which is a mistake in the term.
            value += jnp.where(jnp.isfinite(extra), weight * extra, jnp.nan)
        return jnp.clip(value, self.weights.lowest, self.weights.highest)


def load_term(name: str) -> Term:
    """The function that `file.py:function` or `module:function` names, checked on a dummy rollout."""
    path, function = _locate(name)
    return _load(name, path, function, term_digest(name))


def term_digest(name: str) -> str:
    """A short hash of the file that defines a term, by which a run notices that it was edited."""
    return hashlib.sha256(_locate(name)[0].read_bytes()).hexdigest()[:16]


def _locate(name: str) -> tuple[Path, str]:
    source, _, function = name.rpartition(":")
    if not source or not function.isidentifier():
        raise UserError(f"Write the reward term {name!r} as file.py:function or module:function.")
    path = Path(source).expanduser()
    if path.suffix != ".py":
        try:
            spec = importlib.util.find_spec(source)
        except (ImportError, ValueError):
            spec = None
        path = Path(spec.origin) if spec and spec.origin else path
    if not path.is_file():
        raise UserError(f"The reward term {name} needs {source}, which is not found from here.")
    return path.resolve(), function


# One function object for one text, or `jit` would compile it again at every step.
@functools.cache
def _load(name: str, path: Path, function: str, digest: str) -> Term:
    source = name.rpartition(":")[0]
    try:
        as_file = source.endswith(".py")
        defined = runpy.run_path(str(path)) if as_file else vars(importlib.import_module(source))
    except Exception as error:
        raise UserError(f"Loading {path} for the reward term {name} failed: {error!r}") from None
    if not callable(defined.get(function)):
        functions = [key for key, value in defined.items() if inspect.isfunction(value)]
        raise unknown(f"function in {source}:", function, functions)
    _check(name, defined[function])
    return defined[function]


def _check(name: str, term: Term) -> None:
    count, reads, flag = np.int32(0), np.zeros(32, np.int32), np.False_
    counts = dict.fromkeys(EpisodeStats._fields, count)
    stats = EpisodeStats(**counts)._replace(forced=flag, order=reads)
    dummy = Rollout(stats, reads, reads, count, flag, np.float32(0), count)
    try:
        shape = jax.eval_shape(lambda rollout: jnp.asarray(term(rollout), jnp.float32), dummy).shape
    except Exception as error:
        reason = str(error).partition("\n")[0]
        raise UserError(
            f"The reward term {name} failed: {type(error).__name__}: {reason}\nA term takes one "
            "Rollout and is traced by JAX: use jax.numpy, and jnp.where in place of `if`."
        ) from None
    if shape:
        raise UserError(f"The reward term {name} must give one number, not an array of {shape}.")
