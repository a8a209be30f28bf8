"""A loaded model, and how runs of tokens become its inputs."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from ml_collections import ConfigDict

from sieve_jax.models.buckets import power_bucket
from sieve_jax.models.chat import Chat, Tokens
from sieve_jax.models.decoder import Decoder, Inputs
from sieve_jax.models.hub import model_folder, model_spec
from sieve_jax.models.images import ImageEncoder, Picture
from sieve_jax.models.kernels import choose_kernel, keeps_layers_apart
from sieve_jax.models.layers import from_storage, storage_dtype
from sieve_jax.models.lora import Adapters
from sieve_jax.models.spec import ModelSpec
from sieve_jax.models.weights import Weights, load_weights
from sieve_jax.parallel import sharding
from sieve_jax.parallel.programs import program

__all__ = ["FEATURE_SHARE", "Model", "Span", "assemble", "load_model"]

FEATURE_SHARE = 0.025  # Of a device, at most, for the frames that one model has encoded.


class Span(NamedTuple):
    """The part of a run of tokens that fills one row of a batch."""

    tokens: Tokens
    start: int
    stop: int


@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    """Copies made with `dataclasses.replace` share the base weights and the encoded frames."""

    spec: ModelSpec
    chat: Chat
    images: ImageEncoder
    decoder: Decoder
    adapters: Adapters
    mesh: Mesh
    kernel: str
    runtime: ConfigDict

    def with_adapters(self, adapters: Adapters) -> "Model":
        placed = sharding.put(adapters, sharding.replicated(self.mesh))
        return dataclasses.replace(self, adapters=placed)

    def context(self, wanted: int) -> int:
        """The most tokens that a chat may have."""
        return min(wanted, self.spec.decoder.context)

    def device_inputs(self, spans: Sequence[Span], rows: int, length: int, replica: Mesh) -> Any:
        """`decoder.Inputs`, one span a row, padded to [rows, length].

        Image features never leave the devices: the host only says where they go.
        """
        ids = np.zeros((rows, length), np.int32)
        where = np.zeros((rows, length, 3), np.int32)
        # By a picture and the place of its first token, which of its tokens are shown.
        shown: dict[tuple[Picture, int], list[int]] = collections.defaultdict(list)
        for row, (tokens, start, stop) in enumerate(spans):
            ids[row, : stop - start] = tokens.ids[start:stop]
            where[row, : stop - start] = self.positions(tokens, start, stop)
            for placed in tokens.pictures:
                first, last = max(start, placed.start), min(stop, placed.stop)
                if first < last:
                    key = placed.picture, row * length + placed.start - start
                    shown[key] += range(first - placed.start, last - placed.start)

        # Most batches get the same room, so that `_show` has few shapes.
        room = power_bucket(rows * length, least=8 * self.runtime.prefill_tokens)
        shape = room, 1 + len(self.spec.tower.taps), self.spec.decoder.width
        stored = storage_dtype(self.images.dtype, sharding.platform(replica))
        visual = sharding.zeros(shape, stored, sharding.replicated(replica))
        features = self.images.device_features((picture for picture, _ in shown), replica)
        for (picture, origin), numbers in shown.items():
            places = np.full(len(features[picture]), room, np.int32)
            places[numbers] = np.add(origin, numbers)
            visual = _show(visual, features[picture], places)
        return Inputs._make((ids, where, visual))

    def inputs(self, spans: Sequence[Span], rows: int, length: int, replica: Mesh) -> Any:
        """`device_inputs` on the host, where `visual` is [rows, length, F, D]."""
        inputs = jax.device_get(self.device_inputs(spans, rows, length, replica)).by_row()
        return inputs._replace(visual=from_storage(inputs.visual).copy())

    def positions(self, tokens: Tokens, start: int, stop: int) -> np.ndarray:
        """The time, height and width positions of tokens `start` to `stop`.

        Under M-RoPE an image takes only as many positions as its longer side has tokens.
        """
        positions = np.repeat(np.arange(start, stop)[:, None], 3, axis=1)
        saved = 0
        for placed in tokens.pictures if self.spec.decoder.rope_sections else ():
            if placed.start >= stop:
                break
            if placed.stop > start:
                index = np.arange(max(start, placed.start), min(stop, placed.stop))
                row, column = np.divmod(index - placed.start, placed.columns)
                positions[index - start] = (
                    placed.start - saved + np.stack([0 * row, row, column], 1)
                )
            if saving := placed.rows * placed.columns - max(placed.rows, placed.columns):
                positions[max(placed.stop - start, 0) :] -= saving
                saved += saving
        return positions


@program(donate_argnames="visual")
def _show(visual: jax.Array, features: jax.Array, places: jax.Array) -> jax.Array:
    return visual.at[places].set(features, mode="drop")


def load_model(name: str, dtype: str, mesh: Mesh, runtime: ConfigDict) -> Model:
    """Loads a hub name or a folder of safetensors onto `mesh`, without adapters."""
    spec, folder = model_spec(name), model_folder(name)
    weights = functools.partial(load_weights, folder, spec)
    return assemble(spec, Chat(folder, spec), weights, dtype, mesh, runtime)


def assemble(
    spec: ModelSpec,
    chat: Chat,
    weights: Weights | Callable[[Mesh, jnp.dtype, bool], Weights],
    dtype: str,
    mesh: Mesh,
    runtime: ConfigDict,
) -> Model:
    """A model from weights that are on `mesh`, or from `weights(mesh, dtype, layers apart)`."""
    kind = jnp.dtype(dtype)
    kernel = choose_kernel(runtime.attention, mesh, spec.decoder, kind)
    if callable(weights):
        weights = weights(mesh, kind, keeps_layers_apart(kernel, kind))
    room = runtime.feature_cache_gb * 2**30
    if limit := sharding.memory_limit(mesh):
        room = min(room, FEATURE_SHARE * limit * len(sharding.replicas(mesh)))
    images = ImageEncoder(chat.images, weights.tower, kind, room)
    return Model(spec, chat, images, weights.decoder, {}, mesh, kernel, runtime)
