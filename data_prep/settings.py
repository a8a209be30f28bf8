"""Refuses settings of preparation that no video could be processed with."""

from ml_collections import ConfigDict

from sieve_jax.configs.load import flatten
from sieve_jax.errors import UserError

__all__: list[str] = []

_MAY_BE_ZERO = ("ocr.min_", "ocr.weights.", "speech.nearby_seconds")


def check_settings(config: ConfigDict) -> None:
    prep = config.prep
    for name, value in flatten(prep).items():
        if type(value) in (int, float) and value <= 0:
            may_be_zero = name.startswith(_MAY_BE_ZERO)
            if value < 0 or not may_be_zero:
                wanted = "0 or more" if may_be_zero else "above 0"
                raise UserError(f"config.prep.{name} is {value}. It must be {wanted}.")
    if prep.slots.split_seconds < 2 * prep.slots.min_seconds:
        raise UserError("config.prep.slots.split_seconds must be twice min_seconds or more.")
    if prep.samples_per_second > 120 or prep.frames.context / prep.slots.min_seconds > 120:
        raise UserError(
            "config.prep.samples_per_second, and frames.context over slots.min_seconds, "
            "must be 120 a second or fewer."
        )
    if config.data.fakevv_labels not in ("file", "position"):
        raise UserError("config.data.fakevv_labels must be file or position.")
