"""PaddleOCR, on ONNX Runtime: the lines of text in a picture."""

import logging
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import onnxruntime
import paddleocr
import yaml
from ml_collections import ConfigDict
from PIL import Image

from data_prep.layout import Box, Detection
from data_prep.ocr import credible

__all__ = ["TextModel"]


def open_pipeline(detector: Path, recogniser: Path, **options: Any) -> paddleocr.PaddleOCR:
    """With local folders, and its optional models off, PaddleOCR downloads nothing."""
    logging.getLogger("paddlex").setLevel(logging.ERROR)
    return paddleocr.PaddleOCR(
        text_detection_model_name=_model_name(detector),
        text_detection_model_dir=str(detector),
        text_recognition_model_name=_model_name(recogniser),
        text_recognition_model_dir=str(recogniser),
        use_doc_orientation_classify=False,
        use_doc_unwarping=False,
        use_textline_orientation=False,
        engine="onnxruntime",
        **options,
    )


def _model_name(folder: Path) -> str:
    return yaml.safe_load((folder / "inference.yml").read_bytes())["Global"]["model_name"]


def detections(result: Any, rules: ConfigDict) -> list[Detection]:
    """The credible lines of one of the pipeline's results."""
    found = zip(result["rec_texts"], result["rec_boxes"], result["rec_scores"], strict=True)
    lines = (Detection(text.strip(), Box(*map(float, box)), score) for text, box, score in found)
    return [line for line in lines if credible(line, rules)]


class TextModel:
    def __init__(
        self, detector: Path, recogniser: Path, rules: ConfigDict, gpu: int | None, threads: int
    ) -> None:
        on_gpu = gpu is not None and onnxruntime.get_device() == "GPU"
        if gpu is not None and not on_gpu:
            logging.getLogger(__name__).warning(
                "OCR runs on the CPU. For the GPU, replace onnxruntime with onnxruntime-gpu."
            )
        self._rules = rules
        cv2.setNumThreads(threads)
        self._pipeline = open_pipeline(
            detector,
            recogniser,
            # Only detection is shrunk; lines are still cut from the full picture to be read.
            text_det_limit_type="max",
            text_det_limit_side_len=rules.detector_side,
            # A batch is padded to its longest line, which only a GPU gets for free.
            text_recognition_batch_size=16 if on_gpu else 1,
            device=f"gpu:{gpu}" if on_gpu else "cpu",
            engine_config={"intra_op_num_threads": threads},
        )

    def lines(self, picture: Image.Image) -> list[Detection]:
        (result,) = self._pipeline.predict(np.ascontiguousarray(np.asarray(picture)[..., ::-1]))
        return detections(result, self._rules)
