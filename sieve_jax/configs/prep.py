"""Settings of preparation, and of the data that it reads."""

from typing import Any

__all__ = ["GENERATED"]

GENERATED = ("synthetic", "search")  # The datasets that need no files: the demo's, and search's.


def data_defaults() -> dict[str, Any]:
    return {
        # "fakesv", "fakett", "fakevv" or one of GENERATED. --manifest replaces it.
        "dataset": "synthetic",
        "synthetic": {"train": 2000, "val": 100, "test": 400, "seed": 0},  # For all of those.
        # Gives a manifest without splits 70/15/15 ones, by video, in the order of its `time`.
        "make_splits": False,
        # Or "position": even rows are fake, which fits the paper's FakeVV metrics.
        "fakevv_labels": "file",
    }


def prep_defaults() -> dict[str, Any]:
    """The paper's settings. Those marked "ours" are choices that the paper leaves open."""
    return {
        # Each model is a folder, or a name on the Hugging Face hub.
        "ocr_models": "PaddlePaddle/PP-OCRv6_medium",  # Ours: the version.
        "speech_model": "openai/whisper-large-v3",
        "frame_model": "facebook/dinov2-small",
        "shot_weights": "",  # TransNetV2's, as a file.
        "needs_shot_weights": True,  # If not, and none are given, frame differences cut shots.
        "samples_per_second": 2.0,
        "slots": {"most": 10, "min_seconds": 0.8, "split_seconds": 6.0, "most_parts": 4},
        "ocr": {
            "min_seconds": 0.5,
            "min_area": 0.015,
            "min_confidence": 0.5,  # Ours.
            "min_lone_confidence": 0.98,  # Ours: for a line of one character.
            "min_item_confidence": 0.75,  # Ours: the mean over an item's lines and samples.
            "detector_side": 640,  # Ours: pixels, along the frame's long side.
            "weights": {
                "seconds": 0.25,
                "area": 0.30,
                "confidence": 0.20,
                "stability": 0.15,
                "chars": 0.10,
            },
            "full_marks": {"seconds": 5.0, "area": 0.1, "chars": 20},
        },
        "speech": {"language": "", "nearby_seconds": 1.0},  # No language: detect each stretch's.
        "frames": {"context": 3, "pixels": 262_144, "thumbnail_pixels": 65_536},  # Ours: sizes.
        "cell_chars": 2000,  # Ours.
        # Input past these is refused. They change no evidence, so changing them redoes nothing.
        "limits": {
            "seconds": 1800.0,
            "pixels": 8192 * 4320,
            "gigabytes": 8.0,
            "text_chars": 20_000,
            "stall_seconds": 60,
        },
    }


def smol_prep() -> dict[str, Any]:
    """What the `smol` preset changes: `config.prep.update(smol_prep())`."""
    return {
        "ocr_models": "PaddlePaddle/PP-OCRv6_small",
        "speech_model": "openai/whisper-base",
    }
