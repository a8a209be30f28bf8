"""Frames to image tokens. The towers are frozen, so each frame is encoded once and remembered."""

import collections
import itertools
import math
import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int, UInt8

from sieve_jax.models.buckets import length_bucket, power_bucket
from sieve_jax.models.images import RESIZED_KEPT, ImageProcessor, Picture, resized
from sieve_jax.models.layers import storage_dtype
from sieve_jax.models.towers import Patches, Tower
from sieve_jax.parallel import sharding
from sieve_jax.parallel.programs import program

__all__ = ["LEAST_ROOM"]

_PATCHES_A_CALL, _PATCHES_A_CPU_CALL, _PICTURES_A_CALL = 3072, 1024, 16
_PLACED_A_CALL = 8
LEAST_ROOM = 12_288  # Image tokens. Most batches show fewer, so their programs have one shape.


class ImageEncoder:
    """Runs a tower, and keeps the most recently used results on the devices that made them."""

    def __init__(
        self, processor: ImageProcessor, tower: Tower, width: int, dtype: jnp.dtype, room: float
    ) -> None:
        """`width` is the decoder's, and `room` the bytes to keep."""
        self.processor, self.dtype = processor, dtype
        self.encoded = 0  # How many pictures have been through the tower.
        self._tower, self._room, self._levels = tower, room, (1 + len(tower.spec.taps), width)
        self._cache: collections.OrderedDict[Picture, Future[Array]] = collections.OrderedDict()
        self._views: dict[Mesh, Tower] = {}
        self._lock = threading.Lock()

    def expect(self, pictures: Iterable[Picture]) -> None:
        """Starts resizing pictures that are about to be shown."""
        for picture in pictures:
            if picture not in self._cache:
                resized(self.processor, picture)

    def expect_later(self, pictures: Iterable[Picture], in_use: Iterable[Picture]) -> None:
        """`expect`, unless that would hold up pictures `in_use` which have to be encoded again."""
        if all(picture in self._cache for picture in in_use):
            self.expect(itertools.islice(pictures, RESIZED_KEPT))

    def side_by_side(
        self, pictures: Sequence[Sequence[Picture]], mesh: Mesh
    ) -> tuple[Float[Array, "shards room F D"], list[dict[Picture, int]]]:
        """The features of each data shard's pictures in one array, and where each picture starts."""
        edges = [np.cumsum([0, *map(self._tokens, each)]).tolist() for each in pictures]
        starts = [dict(zip(*pair, strict=False)) for pair in zip(pictures, edges, strict=True)]
        rooms = power_bucket(-(-max(each[-1] for each in edges) // LEAST_ROOM))
        shape = 1, rooms * LEAST_ROOM, *self._levels
        stored, parts = storage_dtype(self.dtype, sharding.platform(mesh)), []
        for replica, start_of in zip(sharding.replicas(mesh), starts, strict=True):
            part = sharding.zeros(shape, stored, sharding.replicated(replica))
            features = self.device_features(start_of, replica)
            for _, alike in self._batches(start_of, lambda _: _PLACED_A_CALL):
                alike += alike[:1] * (_PLACED_A_CALL - len(alike))
                places = np.array([start_of[picture] for picture in alike], np.int32)
                part = _place(part, [features[picture] for picture in alike], places)
            parts.append(part)
        return parts[0] if len(parts) == 1 else sharding.stack_replicas(parts, mesh), starts

    def device_features(self, pictures: Iterable[Picture], replica: Mesh) -> dict[Picture, Array]:
        """Each picture's features on `replica`, in their storage dtype, and with tokens of padding.

        The first replica to ask for a picture encodes it, and the others wait for that.
        """
        found, mine = dict[Picture, Future[Array]](), dict[Picture, Future[Array]]()
        with self._lock:
            for picture in pictures:
                if picture not in self._cache:
                    self._cache[picture] = mine[picture] = Future()
                    self._room -= self._bytes(picture)
                found[picture] = self._cache[picture]
                self._cache.move_to_end(picture)
            while self._room < 0 and self._cache:
                self._room += self._bytes(self._cache.popitem(last=False)[0])
            self.encoded += len(mine)
        try:
            self._encode(mine, replica)
        except BaseException as error:
            self._give_up(mine, error)
            raise
        return {p: sharding.to_replica(future.result(), replica) for p, future in found.items()}

    def _give_up(self, futures: dict[Picture, Future[Array]], error: BaseException) -> None:
        with self._lock:
            for picture, future in futures.items():
                if not future.done():
                    future.set_exception(error)
                    self._room += self._bytes(picture) if self._cache.pop(picture, None) else 0

    def _encode(self, futures: dict[Picture, Future[Array]], replica: Mesh) -> None:
        if replica not in self._views:
            self._views[replica] = sharding.on_replica(self._tower, replica)
        spec, platform = self._tower.spec, sharding.platform(replica)
        most = (_PATCHES_A_CPU_CALL if platform == "cpu" else _PATCHES_A_CALL) // spec.merge**2
        fixed = self.processor.colours, self.dtype, storage_dtype(self.dtype, platform)
        waiting = {picture: resized(self.processor, picture) for picture in futures}
        for rows, alike in self._batches(
            futures, lambda n: max(1, min(most // n, _PICTURES_A_CALL))
        ):
            shape = rows, self._tokens(alike[0]) * spec.merge**2
            pixels = np.zeros((*shape, 3, spec.patch**2), np.uint8)
            places = np.full((*shape, 2), -1, np.int32)
            for row, (found, where) in enumerate(waiting[picture].result() for picture in alike):
                pixels[row, : len(found)], places[row, : len(found)] = found, where
            encoded = _run_tower(self._views[replica], pixels, places, *fixed)
            for picture, features in zip(alike, encoded, strict=False):
                futures[picture].set_result(features)

    def _batches(
        self, pictures: Iterable[Picture], at_once: Any
    ) -> list[tuple[int, list[Picture]]]:
        """Pictures of one size together, `at_once(tokens)` at most. Each batch follows that number."""
        by_size = collections.defaultdict(list)
        for picture in pictures:
            by_size[self._tokens(picture)].append(picture)
        return [
            (at_once(size), alike[start : start + at_once(size)])
            for size, alike in by_size.items()
            for start in range(0, len(alike), at_once(size))
        ]

    def _tokens(self, picture: Picture) -> int:
        count = math.prod(self.processor.grid(picture))
        return count if count < 16 else length_bucket(count)

    def _bytes(self, picture: Picture) -> int:
        features = self._tokens(picture) * math.prod(self._levels) * self.dtype.itemsize
        return features + len(picture.jpeg)  # Its key keeps that alive.


@program(static_argnames=("dtype", "stored"))
def _run_tower(
    tower: Tower,
    pixels: UInt8[Array, "B P 3 X"],
    places: Int[Array, "B P 2"],
    colours: Float[Array, "3 3"],
    dtype: jnp.dtype,
    stored: jnp.dtype,
) -> tuple[Array, ...]:
    factor, mean, deviation = colours[..., None]
    still = ((pixels * factor - mean) / deviation).astype(dtype)
    frames = jnp.tile(still, tower.spec.patch_frames).reshape(*places.shape[:2], -1)
    return jnp.unstack(tower(Patches(frames, places)).view(stored))


@program(donate_argnames="room")
def _place(room: Array, features: list[Array], starts: Array) -> Array:
    for each, start in zip(features, starts, strict=True):
        room = jax.lax.dynamic_update_slice_in_dim(room, each[None], start, 1)
    return room
