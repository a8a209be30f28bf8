"""Frames as a model is shown them: resized on the host, and cut into patches."""

import functools
import io
import os
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from sieve_jax.models.families import families
from sieve_jax.models.spec import ModelSpec

__all__ = ["Picture", "noise_picture"]

RESIZED_KEPT = 2048  # A step of the paper's can show 1,920. They take up to 1.5 GB.
_RESIZERS = ThreadPoolExecutor(os.cpu_count(), "resize")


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
    """Resizes as transformers does, then orders the patches. Alike ones share their results."""

    def __init__(self, folder: Path, spec: ModelSpec) -> None:
        import transformers

        self._family, self._tower = families()[spec.family], spec.tower
        self._processor = own = getattr(transformers, self._family.processor).from_pretrained(
            folder
        )
        self._kind = own.to_json_string(), spec.tower.patch, spec.tower.merge
        # What a device does to each colour's bytes: the factor, the mean and the deviation.
        scales = (own.image_mean, own.image_std) if own.do_normalize else (0, 1)
        factor = own.rescale_factor if own.do_rescale else 1
        self.colours = np.array([np.broadcast_to(x, 3) for x in (factor, *scales)], np.float32)

    def __hash__(self) -> int:
        return hash(self._kind)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ImageProcessor) and self._kind == other._kind

    def grid(self, picture: Picture) -> tuple[int, int]:
        """The rows and columns of a picture's tokens, from its header alone."""
        return self._family.grid(self._processor, self._tower, picture)

    def patches(self, picture: Picture) -> tuple[np.ndarray, np.ndarray]:
        """Each patch's bytes by colour, which a device will scale; and its row and column."""
        (rows, columns), merge = self.grid(picture), self._tower.merge
        places = np.indices((rows * merge, columns * merge), np.int32)
        places = places.reshape(2, rows, merge, columns, merge).transpose(1, 3, 2, 4, 0)
        places = places.reshape(-1, 2)
        pixels = self._family.pixels(self._processor, self._tower, picture, places)
        return np.ascontiguousarray(pixels, np.uint8), places


@functools.lru_cache(maxsize=RESIZED_KEPT)
def resized(processor: ImageProcessor, picture: Picture) -> Future[tuple[np.ndarray, np.ndarray]]:
    """The picture's `patches`, made on another core. The verifier finds what the agent was shown."""
    return _RESIZERS.submit(processor.patches, picture)
