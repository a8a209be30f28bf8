"""Frames to image tokens. The towers are frozen, so each frame is encoded once and remembered."""

import collections
import io
import math
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from PIL import Image

from sieve_jax.models.buckets import length_bucket
from sieve_jax.models.families import families
from sieve_jax.models.layers import storage_dtype
from sieve_jax.models.spec import ModelSpec
from sieve_jax.models.towers import Patches, Tower
from sieve_jax.parallel import sharding
from sieve_jax.parallel.programs import program

__all__ = ["Picture", "noise_picture"]

_PATCHES_A_CALL, _PICTURES_A_CALL = 1024, 16


class Picture(NamedTuple):
    """A frame as a model is shown it."""

    jpeg: bytes
    max_pixels: int

    def open(self) -> Image.Image:
        return Image.open(io.BytesIO(self.jpeg))


def noise_picture(width: int, height: int, max_pixels: int = 262_144, seed: int = 0) -> Picture:
    """Something to show a model when checking it."""
    pixels = np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "JPEG")
    return Picture(file.getvalue(), max_pixels)


class ImageProcessor:
    """transformers' own resizing and normalising, then the towers' patch order."""

    def __init__(self, folder: Path, spec: ModelSpec) -> None:
        import transformers

        self._family, self._tower = families()[spec.family], spec.tower
        self._processor = getattr(transformers, self._family.processor).from_pretrained(folder)

    def grid(self, picture: Picture) -> tuple[int, int]:
        """The rows and columns of a picture's tokens, from its header alone."""
        return self._family.grid(self._processor, self._tower, picture)

    def patches(self, picture: Picture) -> tuple[np.ndarray, np.ndarray]:
        """Each patch's pixels, and its row and column."""
        (rows, columns), merge = self.grid(picture), self._tower.merge
        places = np.indices((rows * merge, columns * merge), np.int32)
        places = places.reshape(2, rows, merge, columns, merge).transpose(1, 3, 2, 4, 0)
        places = places.reshape(-1, 2)
        return self._family.pixels(self._processor, self._tower, picture, places), places


class ImageEncoder:
    """Runs a tower, and keeps the most recently used results on the devices that made them."""

    def __init__(
        self, processor: ImageProcessor, tower: Tower, dtype: jnp.dtype, cache_bytes: float
    ) -> None:
        self.processor, self.dtype = processor, dtype
        self.encoded = 0  # How many pictures have been through the tower.
        self._tower, self._room = tower, cache_bytes
        self._cache: collections.OrderedDict[Picture, jax.Array] = collections.OrderedDict()
        self._lock = threading.Lock()

    def features(self, pictures: Iterable[Picture], replica: Mesh) -> dict[Picture, np.ndarray]:
        """Each picture's features on the host, [tokens, F, D]."""
        return {
            picture: np.array(value).view(self.dtype)[: math.prod(self.processor.grid(picture))]
            for picture, value in self.device_features(pictures, replica).items()
        }

    def device_features(
        self, pictures: Iterable[Picture], replica: Mesh
    ) -> dict[Picture, jax.Array]:
        """Each picture's features on `replica`, in their storage dtype, and with tokens of padding."""
        wanted = dict.fromkeys(pictures)
        with self._lock:
            found = {picture: self._cache[picture] for picture in wanted if picture in self._cache}
        found |= self._encode([picture for picture in wanted if picture not in found], replica)
        with self._lock:
            for picture, value in found.items():
                self._room -= 0 if picture in self._cache else value.nbytes
                self._cache[picture] = value
                self._cache.move_to_end(picture)
            while self._room < 0 and self._cache:
                self._room += self._cache.popitem(last=False)[1].nbytes
        return {picture: sharding.to_replica(value, replica) for picture, value in found.items()}

    def _encode(self, pictures: list[Picture], replica: Mesh) -> dict[Picture, jax.Array]:
        if not pictures:
            return {}
        tower, unit = sharding.on_replica(self._tower, replica), self._tower.spec.merge**2
        by_size, found = collections.defaultdict(list), dict[Picture, jax.Array]()
        for picture in pictures:
            count = math.prod(self.processor.grid(picture))
            by_size[unit * (count if count < 16 else length_bucket(count))].append(picture)
        stored = storage_dtype(self.dtype, sharding.platform(replica))
        # No result is awaited, so the host resizes the next pictures meanwhile.
        for size, alike in by_size.items():
            rows = max(1, min(_PATCHES_A_CALL // size, _PICTURES_A_CALL))
            for start in range(0, len(alike), rows):
                batch = alike[start : start + rows]
                encoded = _run_tower(tower, self._patches(batch, rows, size), stored)
                found.update(zip(batch, encoded, strict=False))
        with self._lock:
            self.encoded += len(pictures)
        return found

    def _patches(self, pictures: list[Picture], rows: int, size: int) -> Any:
        pixels = np.zeros((rows, size, self._tower.patch.weight.shape[1]), self.dtype)
        places = np.full((rows, size, 2), -1, np.int32)
        for row, picture in enumerate(pictures):
            found, where = self.processor.patches(picture)
            pixels[row, : len(found)], places[row, : len(found)] = found, where
        return Patches._make((pixels, places))


@program(static_argnames="stored")
def _run_tower(tower: Tower, patches: Patches, stored: jnp.dtype) -> tuple[jax.Array, ...]:
    return jnp.unstack(tower(patches).view(stored))
