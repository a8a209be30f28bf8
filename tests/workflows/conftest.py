import json

import pytest
from PIL import Image

from sieve_jax.workflows.predict import Predictor


@pytest.fixture(scope="session")
def manifest(tmp_path_factory):
    """Evidence that needs no extractor, among rows that can have no verdict."""
    folder = tmp_path_factory.mktemp("manifest")
    Image.new("RGB", (90, 160), "teal").save(folder / "frame.png")
    (folder / "empty.mp4").touch()
    slots = [
        {
            "start": i,
            "end": i + 1,
            "ocr": f"<b>字幕</b> {i}",
            "asr": "hello",
            "ctx": ["frame.png"] * 3,
        }
        for i in range(10)
    ]
    rows = [
        {"id": "formula", "claim": '=HYPERLINK("x")', "slots": slots, "split": "train"},
        {"id": "gone", "claim": "a flood", "video": "gone.mp4"},
        {"id": "../中文", "claim": "世界上第一朵蓝色的花 \x1b[2J", "slots": slots},
        {"id": "long", "claim": "很长" * 5000, "slots": slots[:1]},
        {"id": "7312345678901234567", "claim": "", "slots": slots[:2]},
        {"id": "empty", "claim": "a fire", "video": "empty.mp4"},
    ]
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return folder / "rows.jsonl"


@pytest.fixture(scope="session")
def predictor(tiny_run, tmp_path_factory):
    return Predictor(run=tiny_run, workdir=tmp_path_factory.mktemp("predict"))


@pytest.fixture(scope="session")
def predicted(predictor, manifest):
    return list(predictor.predict_manifest(manifest))
