"""The sampler's two compiled programs: read a prompt into the cache, and sample a whole reply."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from sieve_jax.models.cache import Cache, attend_cached
from sieve_jax.models.decoder import Decoder, Inputs
from sieve_jax.models.grammar import Grammars, Progress
from sieve_jax.models.lora import Adapters
from sieve_jax.models.scoring import policy_logits


class Rows(NamedTuple):
    """Where each row's reply begins, and how to draw it. R is the longest reply."""

    table: Int[Array, "B N"]
    token: Int[Array, " B"]  # The prompt's last token, which is not in the cache yet.
    place: Int[Array, " B"]  # Its place in the rollout; -1 for a row of padding.
    position: Int[Array, " B"]
    temperature: Float[Array, " B"]  # 0 is greedy.
    top_p: Float[Array, " B"]
    uniforms: Float[Array, "B R"]  # The row's randomness, one number a token.


class _Loop(NamedTuple):
    step: Array
    token: Array
    running: Array
    replies: Array
    logps: Array
    progress: Progress | None
    cache: Cache


@functools.partial(jax.jit, donate_argnames="cache")
def prefill(
    decoder: Decoder, adapters: Adapters, cache: Cache, inputs: Inputs, table: Array, index: Array
) -> Cache:
    return decoder(inputs, adapters, functools.partial(attend_cached, table, index), cache)[1]


@functools.partial(jax.jit, donate_argnames="cache")
def decode(
    decoder: Decoder,
    adapters: Adapters,
    cache: Cache,
    rows: Rows,
    sayable: Bool[Array, " V"],
    end_of_turn: int,
    grammars: Grammars | None,
) -> tuple[Cache, Int[Array, "B R"], Float[Array, "B R"]]:
    """Samples until every row has ended its turn. Gives the ids, then -1, and their log-probs."""
    count, longest = rows.uniforms.shape
    temperature = jnp.where(rows.temperature > 0, rows.temperature, 1)[:, None]

    def advance(loop: _Loop) -> _Loop:
        index = jnp.where(loop.running, rows.place + loop.step, -1)[:, None]
        positions = jnp.broadcast_to((rows.position + loop.step)[:, None, None], (count, 1, 3))
        attend = functools.partial(attend_cached, rows.table, index)
        inputs = Inputs(loop.token[:, None], positions, None)
        hidden, cache = decoder(inputs, adapters, attend, loop.cache)

        logits = policy_logits(decoder, hidden[:, 0], sayable, temperature)
        allowed, progress = logits, loop.progress
        if grammars is not None and progress is not None:
            allowed = jnp.where(grammars.allowed(progress, loop.step), logits, -1e30)
        drawn = draw(jax.nn.softmax(allowed), rows.top_p, rows.uniforms[:, loop.step])
        token = jnp.where(rows.temperature > 0, drawn, allowed.argmax(-1))
        if grammars is not None and progress is not None:
            progress = grammars.advance(progress, loop.step, token)

        logp = logits[jnp.arange(count), token] - jax.nn.logsumexp(logits, axis=-1)
        return _Loop(
            loop.step + 1,
            token,
            loop.running & (token != end_of_turn),
            loop.replies.at[:, loop.step].set(jnp.where(loop.running, token, -1)),
            loop.logps.at[:, loop.step].set(logp),
            progress,
            cache,
        )

    start = _Loop(
        jnp.int32(0),
        rows.token,
        rows.place >= 0,
        jnp.full((count, longest), -1, jnp.int32),
        jnp.zeros((count, longest)),
        None if grammars is None else grammars.start(),
        cache,
    )
    end = jax.lax.while_loop(lambda s: s.running.any() & (s.step < longest), advance, start)
    return end.cache, end.replies, end.logps


def draw(
    probs: Float[Array, "B V"], top_p: Float[Array, " B"], uniform: Float[Array, " B"]
) -> Int[Array, " B"]:
    """Samples each row's nucleus by inverting its distribution function."""
    probs = jax.lax.cond((top_p < 1).any(), _nucleus, lambda probs, _: probs, probs, top_p)
    # Rounding may lift a running sum at a token of probability 0, which must never be drawn.
    reached = jnp.where(probs > 0, jnp.cumsum(probs, axis=-1), -1)
    return (reached >= uniform[:, None] * reached.max(-1, keepdims=True)).argmax(-1)


def _nucleus(probs: Array, top_p: Array) -> Array:
    """Keeps the fewest likeliest tokens that hold `top_p` of the mass.

    Positive floats order as their bits do, so the cut is found a bit at a time, without a sort.
    """
    bits = probs.view(jnp.int32)

    def try_bit(step: Array, cut: Array) -> Array:
        raised = cut | (1 << (29 - step))
        mass = jnp.where(bits >= raised[:, None], probs, 0).sum(-1)
        return jnp.where((mass >= top_p) & (top_p < 1), raised, cut)

    cut = jax.lax.fori_loop(0, 30, try_bit, jnp.zeros(len(probs), jnp.int32))
    return jnp.where(bits >= cut[:, None], probs, 0)
