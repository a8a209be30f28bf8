"""A preset's name or a file, plus overrides, becomes a checked config."""

import copy
import importlib
import math
import runpy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from sieve_jax.configs import PRESETS
from sieve_jax.configs.base import BEFORE_THEY_EXISTED, paper_config
from sieve_jax.configs.checks import check_config
from sieve_jax.errors import UserError, unknown
from sieve_jax.files import read_json

__all__ = ["flatten", "load_config", "old_behaviour", "with_overrides"]

_TRUTH = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}
_EXPECTED = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}


def load_config(source: str, overrides: Mapping[str, Any] | None = None) -> ConfigDict:
    """Loads a preset, a Python file with `get_config()`, or a run's `config.json`.

    `overrides` maps dotted names to values, or to their text as typed on a command line.
    """
    config = _from_source(source)
    _override(config, overrides or {})
    check_config(config)
    return config


def with_overrides(config: ConfigDict, overrides: Mapping[str, Any]) -> ConfigDict:
    """A checked copy of `config`, with `overrides` as `load_config` takes them."""
    config = copy.deepcopy(config)
    _override(config, overrides)
    check_config(config)
    return config


def old_behaviour() -> dict[str, Any]:
    """The value that each setting counts as having had, in what was stored before it existed."""
    return flatten(paper_config("")) | BEFORE_THEY_EXISTED


def flatten(config: ConfigDict | Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Every setting by its dotted name."""
    flat = {}
    for key, value in config.items():
        if isinstance(value, ConfigDict | Mapping):
            flat.update(flatten(value, f"{prefix}{key}."))
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def _from_source(source: str) -> ConfigDict:
    if source.lower() in PRESETS:
        return importlib.import_module(f"sieve_jax.configs.{source.lower()}").get_config()
    path = Path(source).expanduser()
    if path.suffix not in (".py", ".json"):
        raise unknown("preset", source, PRESETS)
    if not path.is_file():
        raise UserError(f"The config file {path} does not exist. Presets: {', '.join(PRESETS)}.")
    return _from_json(path) if path.suffix == ".json" else _from_python(path)


def _from_json(path: Path) -> ConfigDict:
    """The file's settings, over those of the preset that its `name` gives, or the paper's."""
    stored = read_json(path)
    if not isinstance(stored, dict):
        raise UserError(f'{path} must hold settings, like {{"name": "demo", "seed": 1}}.')
    config = _from_source(stored["name"] if stored.get("name") in PRESETS else "fakesv")
    of_a_run = path.with_name("borrowed.json").exists()
    _override(config, (old_behaviour() if of_a_run else {}) | flatten(stored))
    return config


def _from_python(path: Path) -> ConfigDict:
    try:
        config = runpy.run_path(str(path))["get_config"]()
    except Exception as error:
        raise UserError(f"Calling get_config() in {path} failed: {error!r}") from None
    if not isinstance(config, ConfigDict):
        raise UserError(f"get_config() in {path} must return a preset's ConfigDict.")
    return config


def _override(config: ConfigDict, overrides: Mapping[str, Any]) -> None:
    fields = flatten(config)
    for name, value in overrides.items():
        if name not in fields:
            inside = [field for field in fields if field.startswith(f"{name}.")]
            raise unknown("config field", name, inside or fields)
        config.update_from_flattened_dict({name: _convert(name, value, fields[name])})


def _convert(name: str, value: Any, current: Any) -> Any:
    if isinstance(current, tuple):
        listed = isinstance(value, list | tuple)
        items = value if listed else str(value).strip("()[], ").split(",")
        return tuple(
            _convert(name, item, current[0] if current else "") for item in items if item != ""
        )
    text = str(value).strip()
    try:
        if isinstance(current, bool):
            return _TRUTH[text.lower()]
        if isinstance(current, str):
            return text
        number = float(text)
        if math.isfinite(number) and (isinstance(current, float) or number.is_integer()):
            return type(current)(number)
    except (KeyError, ValueError):
        pass
    raise UserError(f"config.{name} must be {_EXPECTED[type(current)]}, not {value!r}.")
