"""The sampler's compiled programs: read prompts into the cache, and sample whole replies."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from sieve_jax.models.decoder import Decoder, Inputs
from sieve_jax.models.lora import Adapters
from sieve_jax.models.scoring import sampling_logits
from sieve_jax.parallel.programs import program
from sieve_jax.sampling import drafts
from sieve_jax.sampling.attention import CachedAttention
from sieve_jax.sampling.cache import Segments
from sieve_jax.sampling.draw import draw
from sieve_jax.sampling.grammar import Grammars, Progress

__all__: list[str] = []


class Rows(NamedTuple):
    """Where each row's reply begins, and how to draw it."""

    table: Int[Array, "B N"]
    token: Int[Array, " B"]  # The prompt's last token, which is not in the cache yet.
    place: Int[Array, " B"]  # Its place in the rollout; -1 for a row of padding.
    position: Int[Array, " B"]
    temperature: Float[Array, " B"]  # 0 is greedy.
    top_p: Float[Array, " B"] | None  # None if it is 1 in every row.
    uniforms: Float[Array, "B R"]  # Token k of the reply is drawn with the k-th.
    template: Int[Array, "B M"]
    allowed_tokens: Bool[ArrayLike, " V"]
    end_of_turn: int
    grammars: Grammars | None


class Replies(NamedTuple):
    """As far as they have come."""

    ids: Int[Array, "B R"]
    logps: Float[Array, "B R"]
    said: Int[Array, " B"]  # How many tokens each has.
    running: Bool[Array, " B"]
    passes: Int[Array, " B"]  # How many passes over the weights they took.
    fit: Int[Array, "B M"]  # To their templates.
    progress: Progress | None


@program(static_argnames="attention", donate_argnames="cache")
def prefill(
    decoder: Decoder,
    adapters: Adapters,
    cache: Any,
    inputs: Inputs,
    segments: Segments,
    attention: CachedAttention,
) -> Any:
    return decoder(inputs, adapters, functools.partial(attention, segments), cache)[1]


@program(static_argnames=("attention", "width"), donate_argnames="cache")
def decode(
    decoder: Decoder,
    adapters: Adapters,
    cache: Any,
    rows: Rows,
    attention: CachedAttention,
    width: int,
) -> tuple[Any, Replies]:
    """Samples until every row has ended its turn.

    A pass reads `width` tokens a row: its last, and guesses at the next. The logits after a guess
    are used only if that guess was drawn. The keys of the others are overwritten by the next pass.
    """
    count, longest = rows.uniforms.shape
    temperature = jnp.where(rows.temperature > 0, rows.temperature, 1)[:, None]

    def one_pass(carry: tuple[Any, Replies]) -> tuple[Any, Replies]:
        cache, replies = carry
        said, running = replies.said, replies.running
        last = jnp.where(said > 0, replies.ids[jnp.arange(count), said - 1], rows.token)
        guesses = jax.vmap(drafts.guess, (0, 0, None))(rows.template, replies.fit, width - 1)
        tokens = jnp.column_stack([last, jnp.maximum(guesses, 0)])
        positions = (rows.position + said)[:, None] + jnp.arange(width)
        inputs = Inputs(tokens, jnp.repeat(positions[..., None], 3, axis=2), None)
        room = jnp.where(running, jnp.minimum(width, longest - said), 0)
        attend = functools.partial(attention, Segments(rows.table, rows.place + said, room))
        hidden, cache = decoder(inputs, adapters, attend, cache)

        logits = sampling_logits(decoder, hidden.swapaxes(0, 1), rows.allowed_tokens, temperature)
        guessed = jnp.pad(guesses.T, [(0, 1), (0, 0)], constant_values=drafts.NOTHING)
        start = replies._replace(passes=replies.passes + running), running
        (replies, _), _ = jax.lax.scan(functools.partial(_say, rows), start, (logits, guessed))
        return cache, replies

    none = jnp.zeros(count, jnp.int32)
    progress = None if rows.grammars is None else rows.grammars.start()
    blank = jnp.zeros((count, longest), jnp.int32), jnp.zeros((count, longest))
    empty = Replies(*blank, none, rows.place >= 0, none, drafts.first_fit(rows.template), progress)
    return jax.lax.while_loop(lambda carry: carry[1].running.any(), one_pass, (cache, empty))


def _say(
    rows: Rows, carry: tuple[Replies, Array], scanned: tuple[Array, Array]
) -> tuple[tuple[Replies, Array], None]:
    """Adds a token to each reply whose guesses have all been right."""
    (replies, right), (logits, guess) = carry, scanned
    (count, longest), grammars, progress = replies.ids.shape, rows.grammars, replies.progress
    row, step = jnp.arange(count), jnp.minimum(replies.said, longest - 1)

    allowed = logits
    if grammars is not None and progress is not None:
        allowed = jnp.where(grammars.allowed(progress, step), logits, -1e30)
    drawn = draw(jax.nn.softmax(allowed), rows.top_p, rows.uniforms[row, step])
    token = jnp.where(rows.temperature > 0, drawn, allowed.argmax(-1))
    logp = logits[row, token] - jax.nn.logsumexp(logits, axis=-1)
    if grammars is not None and progress is not None:
        progress = grammars.advance(progress, step, token)

    running = (token != rows.end_of_turn) & (step + 1 < longest)
    ids, logps = replies.ids.at[row, step].set(token), replies.logps.at[row, step].set(logp)
    fit = jax.vmap(drafts.next_fit)(rows.template, replies.fit, token)
    longer = Replies(ids, logps, step + 1, running, replies.passes, fit, progress)
    replies = jax.tree.map(functools.partial(jax.vmap(jnp.where), right), longer, replies)
    return (replies, right & running & (token == guess)), None


@program(static_argnames="dtype")
def per_layer(adapters: Adapters, dtype: jnp.dtype) -> Adapters:
    """The adapters as each layer multiplies by them, so that no pass has to slice and cast them."""
    return jax.tree.map(lambda stack: jnp.unstack(stack.astype(dtype)), adapters)
