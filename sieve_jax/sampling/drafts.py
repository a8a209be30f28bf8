"""Guesses a reply's next tokens from a template of its fixed text.

A pass over the weights checks several guesses for the price of one token. Only guesses that are
drawn anyway are kept, so a template changes no reply.

A reply is followed through its template by a `fit`: for each place, how well the tokens so far
match the template up to there. A tokenizer may merge the edge of a tag into the text beside it, and
a model may leave the template, so a match may skip or jump, at a price.
"""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

__all__ = ["GAP", "NOTHING", "START"]

# In a template, beside token ids: its first place; tokens of the model's own; and no token at all.
START, GAP, NOTHING = -3, -2, -1
_MATCH, _SKIP, _JUMP, _LOST = 2, -1, -3, -(2**20)


def first_fit(template: np.ndarray) -> np.ndarray:
    return np.where(template == START, 0, _LOST).astype(np.int32)


def next_fit(
    template: Int[Array, " M"], fit: Int[Array, " M"], right: Array, token: Array
) -> Int[Array, " M"]:
    """After so many `right` guesses, and then `token`."""
    guessed = jnp.where(jnp.arange(len(fit)) == fit.argmax() + right, 0, _LOST)
    fit = jnp.where(right > 0, guessed, fit)
    behind = jnp.pad(fit, (2, 0), constant_values=_LOST)
    arriving = jnp.maximum(jnp.maximum(behind[1:-1], behind[:-2] + _SKIP), fit.max() + _JUMP)
    in_a_gap = jnp.where(template == GAP, jnp.maximum(arriving, fit), _LOST)
    return jnp.where(template == token, arriving + _MATCH, in_a_gap)


def guess(template: Int[Array, " M"], fit: Int[Array, " M"], count: int) -> Int[Array, " count"]:
    """What follows the best place. A guess that is negative is none."""
    following = fit.argmax() + 1 + jnp.arange(count)
    return jnp.take(template, following, mode="fill", fill_value=NOTHING)
