"""Keeps the modules of earlier releases importable. Nothing in the project uses them.

A module that has moved is made up, when first imported, of the names in its new homes. What has no
successor is frozen in this folder.
"""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

__all__: list[str] = []

# Under `sieve_jax`: each module that is gone, and where its names are now. The first home wins.
_HOMES = {
    "models.budget": ["diagnostics.memory"],
    "models.cache": ["_released.cache"],
    "models.decoding": ["_released.decoding"],
    "models.grammar": ["sampling.grammar"],
    "models.memory": ["models.activations", "sampling.cache"],
    "models.sampler": ["sampling.sampler"],
    "stages.batches": ["_released.batches"],
    "stages.learner": ["training.learner"],
}


class _Importer:
    """A finder and a loader, as `sys.meta_path` takes them."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        package, _dot, old = name.partition(".")
        return ModuleSpec(name, self) if package == "sieve_jax" and old in _HOMES else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        for home in reversed(_HOMES[module.__name__.removeprefix("sieve_jax.")]):
            names = vars(importlib.import_module(f"sieve_jax.{home}"))
            vars(module).update({k: v for k, v in names.items() if not k.startswith("__")})


sys.meta_path.append(_Importer())  # type: ignore[arg-type]
