"""A prediction as one self-contained page, which runs no script and loads nothing."""

import base64
import functools
from pathlib import Path

import jinja2

from sieve_jax.evaluation.trail import NOTICE, Influence, Prediction
from sieve_jax.evidence.records import Frame
from sieve_jax.files import atomic_write
from sieve_jax.reporting import trail_text

__all__ = ["write_page"]

_CHANNELS = {
    "OCR": "text on screen",
    "ASR": "speech",
    "CTX": "frames across the slot",
    "KEY": "frames that stand out",
}


def write_page(path: Path, found: Prediction, influence: Influence) -> None:
    page = _template().render(
        found=found,
        example=found.example,
        influence=influence,
        order={(read.slot, read.channel): n for n, read in enumerate(found.trail, 1)},
        verdict=trail_text.verdict_name(found),
        summary=trail_text.summary(found),
        notice=NOTICE,
        meanings=_CHANNELS,
    )
    with atomic_write(path) as file:
        file.write(page.encode())


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(percent=trail_text.percent, source=_source, seconds=_seconds)
    return environment.get_template("trail.html.jinja")


def _source(frame: Frame) -> str:
    return f"data:image/jpeg;base64,{base64.b64encode(frame.jpeg).decode()}"


def _seconds(time: float) -> str:
    return f"{time:.0f}" if time >= 100 else f"{round(time, 1):g}"
