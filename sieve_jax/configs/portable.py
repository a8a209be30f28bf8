"""The settings that travel in a bundle. None names code, an endpoint or a place on a disk."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sieve_jax.configs import PRESETS

__all__ = ["BUNDLE_FILE", "is_bundle", "is_local", "portable"]

BUNDLE_FILE = "bundle.json"
_PORTABLE = re.compile(
    r"seed|(data|prep|env|prompts|novelty|eval)\..*|protocol\.(?!prompts).*|reward\.(?!terms).*"
    r"|(agent|verifier)\.(?!adapter).*"
)
_OF_A_MODEL = re.compile(r".*[._](models?|weights)")


def is_bundle(folder: Path | None) -> bool:
    return folder is not None and (folder / BUNDLE_FILE).is_file()


def portable(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Applied when a bundle is written and again when one is read. The rest are the preset's."""
    name = settings.get("name")
    kept = {k: v for k, v in settings.items() if _PORTABLE.fullmatch(k) and not is_local(k, v)}
    return {"name": name if name in PRESETS else "fakesv", **kept, "eval.zero_shot": "verifier"}


def is_local(setting: str, value: Any) -> bool:
    """Whether it names a model by a path, and not by a name on the hub."""
    if not (value and isinstance(value, str) and _OF_A_MODEL.fullmatch(setting)):
        return False
    on_hub = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", value)
    return value != "scratch" and (not on_hub or Path(value).exists())
