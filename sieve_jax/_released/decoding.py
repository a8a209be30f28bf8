"""Frozen: `models.decoding`, which sampled one token a pass."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from sieve_jax._released.cache import Cache, attend_cached
from sieve_jax.models.decoder import Decoder, Inputs
from sieve_jax.models.grammar import Grammars, Progress
from sieve_jax.models.lora import Adapters
from sieve_jax.models.scoring import sampling_logits
from sieve_jax.sampling.draw import draw

__all__ = ["Rows", "decode", "draw", "prefill"]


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

        logits = sampling_logits(decoder, hidden[:, 0], sayable, temperature)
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
