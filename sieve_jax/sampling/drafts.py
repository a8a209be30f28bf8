"""Guesses a reply's next tokens from a template of its fixed text.

A pass over the weights checks several guesses for the price of one token. Only guesses that are
drawn anyway are kept, so a template changes no reply.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

__all__ = ["GAP", "START"]

# In a template, beside token ids: where a reply begins; text of the model's own; and padding.
START, GAP, NOTHING = -3, -2, -1
_LOOK_BACK = 4


def draft(
    template: Int[Array, " M"], reply: Int[Array, " R"], said: Array, count: int
) -> Int[Array, " count"]:
    """What follows the place in the template that best matches the last of the `said` tokens.

    A guess that is negative is none. Of equal places, the one before the most fixed text wins.
    """
    place, back = jnp.arange(len(template)), jnp.arange(_LOOK_BACK)
    recent = jnp.where(back < said, reply[said - 1 - back], START)
    before = jnp.where(place[:, None] >= back, template[place[:, None] - back], NOTHING)
    points = jnp.where(before == recent, 2, (before == GAP) & (recent >= 0))
    score = (points * jnp.cumprod(points > 0, axis=1)).sum(1)

    padded = jnp.pad(template, (0, count + 1), constant_values=NOTHING)
    following = padded[place[:, None] + 1 + jnp.arange(count + 1)]
    fixed = jnp.cumprod(following >= 0, axis=1).sum(1)
    return following[jnp.argmax(score * (count + 2) + fixed), :count]


drafts = jax.vmap(draft, in_axes=(0, 0, 0, None))
