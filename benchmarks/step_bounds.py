"""The least work that each phase of `step.py` needs, and the most that this device can do."""

import math
import time
from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp

from sieve_jax.agent.transcript import Transcript
from sieve_jax.diagnostics.memory import adapter_parameters
from sieve_jax.models.chat import Tokens
from sieve_jax.models.layers import einsum
from sieve_jax.models.lora import projection_shapes
from sieve_jax.models.model import Model
from sieve_jax.sampling.cache import cache_bytes_a_token


def decoder_flops(model: Model, tokens: int, sampled: int = 0, attention: float = 1) -> float:
    """Of a forward pass over one row, with no padding and no masked attention."""
    spec = model.spec.decoder
    attended = attention * tokens * spec.layers * spec.heads * spec.head_size
    return 2 * (tokens * (_dense(model) + attended) + sampled * spec.width * spec.vocabulary)


def tower_flops(model: Model, rows: Iterable[Tokens]) -> float:
    """Of encoding each of the rows' pictures once."""
    spec = model.spec.tower
    sizes = {p.picture: p.rows * p.columns * spec.merge**2 for row in rows for p in row.pictures}
    return sum(
        2 * patches * spec.layers * spec.width * (4 * spec.width + 2 * spec.mlp + 2 * patches)
        for patches in sizes.values()
    )


def decode_bytes(model: Model, chats: list[Transcript], passes_a_token: float) -> float:
    """What decoding reads, in bfloat16: in each pass the weights, and each row's keys and values."""
    spec = model.spec.decoder
    steps = max(len(chat.generated) for chat in chats) * math.ceil(len(chats) / model.runtime.wave)
    weights = _dense(model) + spec.width * spec.vocabulary
    attended = sum(place for chat in chats for place in chat.generated)
    return passes_a_token * (2 * steps * weights + attended * cache_bytes_a_token(spec, 2, 1))


def peak_flops() -> float:
    side = 2048 if jax.default_backend() == "cpu" else 8192
    square, product = jnp.ones((side, side), jnp.bfloat16), jax.jit(einsum, static_argnums=0)
    return 2 * side**3 / _least_seconds(lambda: product("ij,jk->ik", square, square))


def peak_bandwidth() -> float:
    """Bytes a second, summing an array that no cache holds."""
    large = jnp.ones((2**14, 2**14 if jax.default_backend() == "cpu" else 2**16), jnp.float32)
    return large.nbytes / _least_seconds(lambda: large.sum(1))


def _dense(model: Model) -> int:
    spec = model.spec.decoder
    frozen = spec.layers * sum(map(math.prod, projection_shapes(spec).values()))
    return frozen + adapter_parameters(spec, model.adapters["q_proj"].a.shape[1])


def _least_seconds(work: Callable[[], jax.Array]) -> float:
    seconds = []
    for _ in range(20):
        started = time.perf_counter()
        work().block_until_ready()
        seconds.append(time.perf_counter() - started)
    return min(seconds)
