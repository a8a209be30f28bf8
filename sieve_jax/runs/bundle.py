"""Finds a bundle: a detector in one folder, here or on the Hugging Face hub."""

import re
from pathlib import Path

from sieve_jax import files
from sieve_jax.configs.portable import BUNDLE_FILE, is_bundle
from sieve_jax.errors import UserError

__all__ = ["BUNDLE_FORMAT", "EXTRACTOR_SETTINGS", "bundle_warnings", "find_run"]

BUNDLE_FORMAT = 1
EXTRACTOR_SETTINGS = "ocr_models", "speech_model", "frame_model", "shot_weights"
_DATA_FILES = ["*.json", "*.jinja", "*.txt", "*.safetensors", "README.md"]


def find_run(name: str | Path) -> Path:
    """The folder that --run means. `owner/name` is on the hub, unless there is a folder `owner`."""
    folder = files.local_path(name)
    if re.fullmatch(r"\w[\w.-]*/[\w.-]+", str(name)) and not folder.parent.exists():
        folder = _download(str(name))
    if is_bundle(folder):
        _read(folder)
    return folder


def bundle_warnings(folder: Path) -> tuple[str, ...]:
    """Those that its steps' records do not give."""
    local = _read(folder).get("local_extractors", ()) if is_bundle(folder) else ()
    return tuple(
        f"This bundle's run took config.prep.{name} from a folder that did not travel with it. "
        "Unless you give the same, videos may be read otherwise."
        for name in EXTRACTOR_SETTINGS
        if name in local
    )


def _read(folder: Path) -> dict:
    stored = files.read_json(path := folder / BUNDLE_FILE)
    version = stored.get("format") if isinstance(stored, dict) else None
    files.check_format(version, BUNDLE_FORMAT, path)
    return stored


def _download(name: str) -> Path:
    import huggingface_hub

    try:
        # Its mark comes first, so that a model's name given by mistake downloads no weights.
        huggingface_hub.hf_hub_download(name, BUNDLE_FILE)
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=_DATA_FILES))
    except Exception as error:  # The client raises its own, the OS's and its HTTP library's.
        raise UserError(
            f"{name} is not a run's folder, and no bundle of that name could be had from the "
            f"Hugging Face hub ({type(error).__name__})."
        ) from None
