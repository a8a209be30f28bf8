"""The sampler's compiled programs: read prompts into the cache, and sample replies."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from sieve_jax.models.decoder import Caches, Decoder, Inputs
from sieve_jax.models.lora import Adapters
from sieve_jax.models.scoring import sampling_logits
from sieve_jax.parallel.programs import program
from sieve_jax.sampling import drafts, states
from sieve_jax.sampling.attention import CachedAttention
from sieve_jax.sampling.cache import Segments
from sieve_jax.sampling.draw import draw
from sieve_jax.sampling.grammar import Grammars, Progress


class Rows(NamedTuple):
    """Where each row's reply begins, and how to draw it."""

    table: Int[Array, "B N"]
    token: Int[Array, " B"]  # The prompt's last token, which is not in the cache yet.
    place: Int[Array, " B"]  # Its place in the rollout.
    position: Int[Array, " B"]
    temperature: Float[Array, " B"]  # 0 is greedy.
    top_p: Float[Array, " B"] | None  # None if it is 1 in every row.
    uniforms: Float[Array, "B R"]  # Token k of the reply is drawn with the k-th.
    template: Int[Array, "B M"]
    patience: int  # The passes for which a reply that has ended may wait for others.
    allowed_tokens: Bool[ArrayLike, " V"]
    end_of_turn: int
    grammars: Grammars | None
    slot: Int[Array, " B"] | None = None  # Of the rollout's recurrent states, if it has any.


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
    attend, recur = (functools.partial(mix, segments) for mix in (attention, states.prefill))
    return decoder(inputs, adapters, attend, cache, recur=recur)[1]


@program(static_argnames=("attention", "width"), donate_argnames="cache")
def decode(
    decoder: Decoder,
    adapters: Adapters,
    cache: Any,
    rows: Rows,
    replies: Replies,
    attention: CachedAttention,
    width: int,
) -> tuple[Any, Replies]:
    """Samples on, until every reply has ended or one that has ended can wait no longer.

    A pass reads `width` tokens a row: its last, and guesses at the next. The logits after a guess
    are used only if that guess was drawn. The keys of the others are overwritten by the next pass,
    and what they would write to a recurrent state is dropped.
    """
    count, longest = rows.uniforms.shape
    temperature = jnp.where(rows.temperature > 0, rows.temperature, 1)[:, None]

    def one_pass(carry: tuple[Any, Replies, Array]) -> tuple[Any, Replies, Array]:
        (pages, held), before, waited = carry
        said, running = before.said, before.running
        last = jnp.where(said > 0, before.ids[jnp.arange(count), said - 1], rows.token)
        guesses = jax.vmap(drafts.guess, (0, 0, None))(rows.template, before.fit, width - 1)
        tokens = jnp.column_stack([last, jnp.maximum(guesses, 0)])
        positions = (rows.position + said)[:, None] + jnp.arange(width)
        inputs = Inputs(tokens, jnp.repeat(positions[..., None], 3, axis=2))
        room = jnp.where(running, jnp.minimum(width, longest - said), 0)
        place = rows.place + said
        attend = functools.partial(attention, Segments(rows.table, place, room))
        cache = Caches(pages, states.blank_drafts(held, width)).whole()
        recur = functools.partial(states.draft, place)
        hidden, cache = decoder(inputs, adapters, attend, cache, recur=recur)
        pages, drafted = Caches.of(cache)

        head, by_place = decoder.output_head, hidden.swapaxes(0, 1)
        logits = sampling_logits(head, by_place, rows.allowed_tokens, temperature)
        guessed = jnp.pad(guesses.T, [(0, 1), (0, 0)], constant_values=drafts.NOTHING)
        after = _say(rows, before, logits, guessed)
        held = drafted and states.settle(drafted, place, after.said - said)
        return (pages, held), after, waited + (after.running != replies.running).any()

    def goes_on(carry: tuple[Any, Replies, Array]) -> Array:
        return carry[1].running.any() & (carry[2] <= rows.patience)

    pages, pool = Caches.of(cache)
    start = (pages, states.take(pool, rows.slot)), replies, jnp.int32(0)
    (pages, held), found, _ = jax.lax.while_loop(goes_on, one_pass, start)
    return Caches(pages, states.put(pool, rows.slot, held)).whole(), found


def _say(
    rows: Rows, replies: Replies, logits: Float[Array, "W B V"], guesses: Int[Array, "W B"]
) -> Replies:
    """Draws at each place as if the guesses before it were right, and keeps those where they were."""
    (count, longest), grammars = replies.ids.shape, rows.grammars
    row, place = jnp.arange(count), jnp.arange(len(logits))[:, None]
    steps = jnp.minimum(replies.said + place, longest - 1)

    def follow(progress: Progress, guessed: tuple[Array, Array]) -> tuple[Progress, Progress]:
        assert grammars is not None
        return grammars.advance(progress, *guessed), progress

    def at_one_place(logits: Array, step: Array, progress: Progress | None) -> Any:
        allowed = logits
        if grammars is not None and progress is not None:
            allowed = jnp.where(grammars.allowed(progress, step), logits, -1e30)
        drawn = draw(jax.nn.softmax(allowed), rows.top_p, rows.uniforms[row, step])
        token = jnp.where(rows.temperature > 0, drawn, allowed.argmax(-1))
        if grammars is not None and progress is not None:
            progress = grammars.advance(progress, step, token)
        return token, logits[row, token] - jax.nn.logsumexp(logits, axis=-1), progress

    progress = replies.progress and jax.lax.scan(follow, replies.progress, (steps, guesses))[1]
    tokens, logps, progress = jax.vmap(at_one_place)(logits, steps, progress)
    running = (tokens != rows.end_of_turn) & (steps + 1 < longest)
    last = (running & (tokens == guesses)).argmin(0)  # The last place has no guess.
    kept = row, jnp.where(place <= last, steps, longest)
    longer = Replies(
        replies.ids.at[kept].set(tokens, mode="drop"),
        replies.logps.at[kept].set(logps, mode="drop"),
        replies.said + last + 1,
        running[last, row],
        replies.passes + 1,
        jax.vmap(drafts.next_fit)(rows.template, replies.fit, last, tokens[last, row]),
        jax.tree.map(lambda each: each[last, row], progress),
    )
    return jax.tree.map(functools.partial(jax.vmap(jnp.where), replies.running), longer, replies)


@program()
def by_layer(decoder: Decoder, adapters: Adapters) -> Adapters:
    """Done once, so that no pass has to join, slice and round the adapters."""
    return decoder.by_layer(adapters)
