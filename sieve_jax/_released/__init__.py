"""Keeps the names of earlier releases working. Nothing in the project uses them.

`homes.py` says where each went. This file applies that as modules are imported, so an old name
costs nothing until it is asked for. The other files adapt changed signatures, and freeze what has
no successor.
"""

import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

from sieve_jax._released.homes import MODULES, NAMES

__all__: list[str] = []


def _find(place: str) -> Any:
    module, _, name = place.partition(":")
    return getattr(importlib.import_module(f"sieve_jax.{module}"), name)


def _add_old_names(module: ModuleType) -> None:
    names = NAMES.get(module.__name__.removeprefix("sieve_jax."), {})

    def old_name(name: str) -> Any:
        if name not in names:
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
        return _find(names[name])

    vars(module)["__getattr__"] = old_name
    for old, new in names.items():
        if "." in old:
            owner, attribute = old.split(".")
            setattr(getattr(module, owner), attribute, _Member(new))


class _Member:
    """A class's old member: a function elsewhere that takes the object, or a renamed member."""

    def __init__(self, new: str) -> None:
        self._new = new

    def __get__(self, instance: object, owner: type) -> Any:
        if ":" in self._new:
            return _find(self._new).__get__(instance, owner)
        return getattr(owner, self._new, self) if instance is None else getattr(instance, self._new)


class _Kept(SourceFileLoader):
    """Loads a module that is still there."""

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _add_old_names(module)


class _Gone:
    """Makes up a module that is gone, of the names in its new homes."""

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        for home in reversed(MODULES[module.__name__.removeprefix("sieve_jax.")].split()):
            names = vars(importlib.import_module(f"sieve_jax.{home}"))
            vars(module).update({k: v for k, v in names.items() if not k.startswith("__")})
        _add_old_names(module)


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, *_: object) -> ModuleSpec | None:
        package, _dot, old = name.partition(".")
        if package == "sieve_jax" and old in MODULES:
            return ModuleSpec(name, _Gone())  # type: ignore[arg-type]
        spec = PathFinder.find_spec(name, path) if package == "sieve_jax" and old in NAMES else None
        if spec and spec.origin:
            spec.loader = _Kept(name, spec.origin)
        return spec


sys.meta_path.insert(0, _Finder())  # type: ignore[arg-type]
