"""Runs the product's decode loop on the CPU, around a stand-in decoder that says the script.

So the passes are those that the real drafts earn, and the keys are those that the real attention
asks its kernel for. Drafts never see the script.
"""

import dataclasses
import functools
from typing import Any, NamedTuple
from unittest import mock

import gpu_workload
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from sieve_jax.agent.episode import Episode
from sieve_jax.agent.protocol import Rules
from sieve_jax.models.chat import Chat
from sieve_jax.sampling import fused, programs
from sieve_jax.sampling.cache import Cache
from sieve_jax.sampling.kernels import Attended
from sieve_jax.sampling.scheduler import Request

__all__ = ["DECODE_LOOP", "KEY_TILE", "Decoded", "ScriptedReplies"]

DECODE_LOOP = "jit(_decode_script)"
KEY_TILE = 128  # cuDNN reads a row's keys a tile at a time, as far as its length.


class Decoded(NamedTuple):
    """The sums over one call's passes."""

    passes: Any
    row_passes: Any
    live_keys: Any  # Of the rows that were still replying.
    fetched_keys: Any


class ScriptedReplies:
    def __init__(self, rules: Rules, shuffled: bool) -> None:
        self.episodes: dict[Episode, None] = {}
        self._say = functools.partial(gpu_workload.scripted_reply, rules=rules, shuffled=shuffled)
        self._replies: dict[tuple[int, np.float32], tuple[int, ...]] = {}

    def note(self, request: Request, chat: Chat) -> Request:
        """Remembers a request's reply, by the place and the first uniform that its row will have."""
        episode, length = request.rollout, len(request.prompt)
        assert isinstance(episode, Episode)
        key = length - 1, np.float32(np.random.default_rng([*request.seed, length]).random())
        self._replies[key] = chat.reply(self._say(episode))
        self.episodes[episode] = None
        return request

    def decode(self, cache: Any, rows: Any, _: Any, width: int) -> tuple[Any, Decoded]:
        """What `programs.decode` would give for these arguments, and the work."""
        script = np.zeros(rows.uniforms.shape, np.int32)
        for row, key in enumerate(zip(rows.place, rows.uniforms[:, 0], strict=True)):
            reply = self._replies.get(key, ())
            script[row, : len(reply)] = reply
        rows = rows._replace(allowed_tokens=rows.allowed_tokens[: gpu_workload.VOCABULARY])
        work, replies = jax.device_get(_decode_script(script, rows, cache[0].keys.shape[:2], width))
        return replies, Decoded(*map(int, work))


@dataclasses.dataclass
class _ScriptedDecoder:
    """Its hidden state is the script's next token, and its "cache" is the work so far."""

    script: Array
    first_position: Array

    def __call__(self, inputs: Any, _: Any, attend: Any, work: Decoded) -> tuple[Array, Decoded]:
        said = inputs.positions[..., 0] - self.first_position[:, None]
        hidden = jnp.take_along_axis(self.script, said, 1, mode="clip")
        return hidden, jax.tree.map(jnp.add, work, attend())

    def logits(self, hidden: Array) -> Array:
        return 100 * jax.nn.one_hot(hidden, gpu_workload.VOCABULARY)


@functools.partial(jax.jit, static_argnames=("pool", "width"))
def _decode_script(script: Array, rows: Any, pool: tuple[int, int], width: int) -> Any:
    def one_pass(segments: Any) -> Decoded:
        def kernel(q: Array, *_: Any) -> Attended:
            return Attended(q, q[..., 0])

        q, keys = jnp.zeros((len(script), width, 1, 1)), jnp.zeros((*pool, 1, 1))
        spy = mock.Mock(side_effect=kernel)
        fused._attend(spy, segments, q, q, q, Cache(keys, keys))
        tiles = sum((-(-call.args[4] // KEY_TILE)).sum() for call in spy.call_args_list)
        running = segments.length > 0
        return Decoded(1, running.sum(), ((segments.start + 1) * running).sum(), tiles * KEY_TILE)

    decoder = _ScriptedDecoder(script, rows.position)
    return programs.decode._function(decoder, {}, Decoded(0, 0, 0, 0), rows, one_pass, width)
