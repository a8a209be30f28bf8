"""A loaded model, and how runs of tokens become its inputs."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from ml_collections import ConfigDict

from sieve_jax.models.chat import Chat, Tokens
from sieve_jax.models.decoder import Decoder, Inputs
from sieve_jax.models.features import ImageEncoder
from sieve_jax.models.hub import model_folder, model_spec
from sieve_jax.models.images import Picture
from sieve_jax.models.kernels import choose_kernel, keeps_layers_apart, takes_packed_rows
from sieve_jax.models.lora import Adapters
from sieve_jax.models.spec import ModelSpec
from sieve_jax.models.weights import Weights, load_weights
from sieve_jax.parallel import sharding

__all__ = ["FEATURE_SHARE", "Model", "Span", "assemble", "load_model"]

FEATURE_SHARE = 0.025  # Of a device, at most, for the frames that one model has encoded.


class Span(NamedTuple):
    """A part of a run of tokens."""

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
    packs: bool  # Whether the kernel takes rows end to end.
    runtime: ConfigDict

    def with_adapters(self, adapters: Adapters) -> "Model":
        placed = sharding.put(adapters, sharding.replicated(self.mesh))
        return dataclasses.replace(self, adapters=placed)

    def context(self, wanted: int) -> int:
        """The most tokens that a chat may have."""
        return min(wanted, self.spec.decoder.context)

    def device_inputs(
        self, placed: Sequence[tuple[int, Span]], shape: tuple[int, int], mesh: Mesh
    ) -> Any:
        """`decoder.Inputs` of `shape`, with each span from its place on, counted row after row.

        The mesh's data shards take equal parts. Image features never leave the devices: the host
        only says where they go.
        """
        size, replicas = math.prod(shape), sharding.replicas(mesh)
        ids, where, part = (
            np.zeros(size, np.int32),
            np.zeros((size, 3), np.int32),
            size // len(replicas),
        )
        # For each shard and picture: the places that show it, and the place of its first token.
        showing: list[dict[Picture, list[Any]]] = [collections.defaultdict(list) for _ in replicas]
        for at, (tokens, start, stop) in placed:
            ids[at : at + stop - start] = tokens.ids[start:stop]
            where[at : at + stop - start] = self.positions(tokens, start, stop)
            for each in (p for p in tokens.pictures if p.start < stop and p.stop > start):
                first, last = max(start, each.start) + at - start, min(stop, each.stop) + at - start
                while first < last:
                    end = min(last, (first // part + 1) * part)
                    showing[first // part][each.picture].append(
                        (first, end, each.start + at - start)
                    )
                    first = end

        features, starts = self.images.side_by_side([list(each) for each in showing], mesh)
        shown = np.full(size, features.shape[1], np.int32)
        for pictures, start_of in zip(showing, starts, strict=True):
            for picture, stretches in pictures.items():
                for first, end, origin in stretches:
                    shown[first:end] = np.arange(first, end) + (start_of[picture] - origin)
        return Inputs._make(
            (ids.reshape(shape), where.reshape(*shape, 3), features, shown.reshape(shape))
        )

    def positions(self, tokens: Tokens, start: int, stop: int) -> np.ndarray:
        """The time, height and width positions of tokens `start` to `stop`.

        Under M-RoPE an image takes only as many positions as its longer side has tokens.
        """
        positions = np.repeat(np.arange(start, stop)[:, None], 3, axis=1)
        saved = saved_before = 0  # By the pictures in the span, and by those before it.
        for _, first, rows, columns in tokens.pictures if self.spec.decoder.rope_sections else ():
            if first >= stop:
                break
            end, saving = first + rows * columns, rows * columns - max(rows, columns)
            if end > start:
                shown = _grid_positions(rows, columns)[max(start - first, 0) : stop - first]
                positions[max(first - start, 0) : end - start] = shown + (first - saved)
                positions[end - start :] -= saving
                saved += saving
            else:
                saved_before += saving
        return positions - saved_before


@functools.cache
def _grid_positions(rows: int, columns: int) -> np.ndarray:
    return np.indices((1, rows, columns)).reshape(3, -1).T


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
    with ThreadPoolExecutor(1) as pool:  # The second check compiles while the weights load.
        packs = pool.submit(takes_packed_rows, kernel, mesh, spec.decoder, kind)
        if callable(weights):
            weights = weights(mesh, kind, keeps_layers_apart(kernel, kind))
    room = runtime.feature_cache_gb * 2**30
    if limit := sharding.memory_limit(mesh):
        room = min(room, FEATURE_SHARE * limit * len(sharding.replicas(mesh)))
    fused = kernel == "cudnn" and mesh.shape["model"] == 1  # Checked on one device alone.
    tower = weights.tower.with_attention("cudnn" if fused else None)
    images = ImageEncoder(chat.images, tower, spec.decoder.width, kind, room)
    return Model(spec, chat, images, weights.decoder, {}, mesh, kernel, packs.result(), runtime)
