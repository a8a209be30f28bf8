"""Runs whole rows through the decoder, and only the generated tokens through the output head."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, ArrayLike, Bool, Float, UInt32

from sieve_jax.models.buckets import power_bucket, row_bucket
from sieve_jax.models.chat import Tokens
from sieve_jax.models.decoder import Decoder, Inputs
from sieve_jax.models.kernels import Kernel
from sieve_jax.models.lora import Adapters
from sieve_jax.models.model import Model, Span
from sieve_jax.parallel import sharding
from sieve_jax.parallel.programs import program

__all__ = ["Scores", "head_chunk", "next_token", "rows_at_once", "sampling_logits", "score_tokens"]

HEAD_CHUNK = 64  # The least of `head_chunk`. It divides every length bucket.


class Scores(NamedTuple):
    """Of each generated token, at that token's index; zero elsewhere."""

    logp: Float[Array, "B T"]
    entropy: Float[Array, "B T"]


def sampling_logits(
    decoder: Decoder,
    hidden: Array,
    allowed_tokens: Bool[ArrayLike, " V"],
    temperature: Array | float,
) -> Array:
    """The one definition of the policy, for the sampler and the trainer alike."""
    return jnp.where(allowed_tokens, decoder.logits(hidden) / temperature, -1e30)


def head_chunk(length: int) -> int:
    """How many tokens of a row have logits at once.

    A row has about 16 chunks, since even a skipped one costs the backward pass a copy of the head.
    """
    return math.gcd(length, min(power_bucket(length // 16, HEAD_CHUNK), 512))


def score_tokens(
    decoder: Decoder,
    adapters: Adapters,
    inputs: Inputs,
    generated: Bool[Array, "B T"],
    allowed_tokens: Bool[Array, " V"],
    temperature: Array | float,
    kernel: Kernel,
    dropout_seeds: UInt32[Array, " B"] | None = None,
    keep: str = "inputs",
    entropy_gradient: bool = False,
) -> Scores:
    """The log-probability of each generated token given those before it.

    The entropy's gradient costs passes over the vocabulary, so it is stopped unless asked for.
    """
    hidden, _ = decoder(inputs, adapters, kernel, dropout_seeds=dropout_seeds, keep=keep)
    rows, length = generated.shape
    size = head_chunk(length)
    # Generated tokens go to the front of their row, so that the chunks behind can be skipped.
    order = jnp.argsort(~generated, axis=1, stable=True)
    before = jnp.take_along_axis(hidden, jnp.maximum(order - 1, 0)[..., None], axis=1)
    targets = jnp.take_along_axis(inputs.tokens, order, axis=1)
    most = generated.sum(axis=1).max()

    def head(hidden: Array, targets: Array) -> Array:
        logp = jax.nn.log_softmax(sampling_logits(decoder, hidden, allowed_tokens, temperature))
        chosen = jnp.where(jnp.arange(logp.shape[-1]) == targets[..., None], logp, 0).sum(-1)
        entropy = -(jnp.exp(logp) * logp).sum(-1)
        entropy = entropy if entropy_gradient else jax.lax.stop_gradient(entropy)
        return jnp.stack([chosen, entropy], axis=-1)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def chunk(scanned: tuple[Array, Array, Array]) -> Array:
        start, hidden, targets = scanned
        nothing = jnp.zeros((rows, size, 2))
        return jax.lax.cond(start < most, head, lambda *_: nothing, hidden, targets)

    def chunks(x: Array) -> Array:
        return x.reshape(rows, -1, size, *x.shape[2:]).swapaxes(0, 1)

    starts = jnp.arange(0, length, size)
    packed = jax.lax.map(chunk, (starts, chunks(before), chunks(targets)))
    rank = jnp.maximum(jnp.cumsum(generated, axis=1) - 1, 0)
    values = jnp.take_along_axis(packed.swapaxes(0, 1).reshape(rows, length, 2), rank[..., None], 1)
    return Scores(*jnp.unstack(jnp.where(generated[..., None], values, 0), axis=-1))


def rows_at_once(length: int, most_tokens: int, most_rows: int) -> int:
    """How many rows of one length bucket a data shard takes. One value a bucket: one compile."""
    return max(1, min(most_tokens // length, most_rows))


def next_token(
    model: Model, prompts: Sequence[Tokens], candidates: Sequence[int]
) -> list[tuple[int, np.ndarray]]:
    """For each prompt, the likeliest next token and the logits of `candidates`."""

    def work(replica: Mesh, prompts: list[Tokens]) -> list[tuple[int, np.ndarray]]:
        weights = sharding.on_replica((model.decoder, model.adapters), replica)
        kernel, calls = Kernel(model.kernel, replica), []
        waiting = sorted(range(len(prompts)), key=lambda index: -len(prompts[index]))
        while waiting:
            length = row_bucket(
                len(prompts[waiting[0]]), sharding.platform(replica), backward=False
            )
            rows = rows_at_once(length, model.runtime.prefill_tokens, model.runtime.wave)
            batch, waiting = waiting[:rows], waiting[rows:]
            spans = [Span(prompts[index], 0, len(prompts[index])) for index in batch]
            last = np.array([span.stop - 1 for span in spans] + [0] * (rows - len(spans)))
            inputs = model.device_inputs(spans, rows, length, replica)
            result = _next_token(
                *weights, inputs, last, model.chat.allowed_tokens, np.array(candidates), kernel
            )
            calls.append((batch, result))
        found = {
            index: (int(best), logits)
            for batch, result in calls
            for index, best, logits in zip(batch, *jax.device_get(result), strict=False)
        }
        return [found[index] for index in range(len(prompts))]

    return sharding.map_replicas(work, prompts, model.mesh)


@program(static_argnames="kernel")
def _next_token(
    decoder: Decoder,
    adapters: Adapters,
    inputs: Inputs,
    last: Array,
    allowed_tokens: Array,
    candidates: Array,
    kernel: Kernel,
) -> tuple[Array, Array]:
    hidden, _ = decoder(inputs, adapters, kernel)
    logits = sampling_logits(decoder, hidden[jnp.arange(len(last)), last], allowed_tokens, 1.0)
    return logits.argmax(-1), logits[:, candidates]
