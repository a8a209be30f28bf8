"""DINOv2: a unit vector for each picture, whose dot products are likeness."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image

from data_prep.extractors import has_fast_bfloat16

__all__ = ["FrameModel"]

_PATCH, _LONG_SIDE_PATCHES = 14, 16
_MEAN, _STD = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32)


class FrameModel:
    def __init__(self, folder: Path, device: torch.device) -> None:
        transformers.logging.disable_progress_bar()
        network, loading = transformers.Dinov2Model.from_pretrained(
            folder, use_safetensors=True, output_loading_info=True
        )
        if loading["missing_keys"]:  # transformers would go on with random weights.
            raise ValueError(f"{folder} is not a DINOv2 model.")
        self._network, self._device = network.to(device).eval(), device

    @torch.inference_mode()
    def embed(self, pictures: Sequence[Image.Image]) -> np.ndarray:
        # The whole frame, in its own shape: the usual centre crop loses half of a portrait video.
        sides = np.array(pictures[0].size)
        patches = np.maximum((_LONG_SIDE_PATCHES * sides / sides.max()).round().astype(int), 1)
        width, height = _PATCH * patches
        shrunk = np.stack([np.asarray(picture.resize((width, height))) for picture in pictures])
        pixels = torch.from_numpy((shrunk / np.float32(255) - _MEAN) / _STD).permute(0, 3, 1, 2)
        with torch.autocast("cpu", torch.bfloat16, enabled=has_fast_bfloat16(self._device)):
            vectors = self._network(pixels.to(self._device)).pooler_output
        return torch.nn.functional.normalize(vectors.float(), dim=-1).cpu().numpy()
