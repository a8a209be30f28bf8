"""`jax.jit` for the programs that replicas run side by side."""

import functools
import threading
from collections.abc import Callable, Hashable
from typing import Any

import jax
from flax import nnx

__all__ = ["Program", "program"]

# Merging the products that share an input would concatenate their weights at every call.
_GPU_OPTIONS = {"xla_gpu_dot_merger_threshold_mb": 0}
_FIRST_CALLS: dict[Hashable, threading.Event] = {}


class Program:
    """A jitted function that one replica compiles while the others wait.

    They then find it in JAX's persistent cache, whose key on GPUs ignores the device.
    """

    def __init__(self, function: Callable[..., Any], **options: Any) -> None:
        functools.update_wrapper(self, function)
        self.name, self._function = function.__name__, function
        self._plain = jax.jit(function, **options)
        self._for_gpus = jax.jit(function, compiler_options=_GPU_OPTIONS, **options)

    @property
    def jitted(self) -> Any:
        return self._for_gpus if jax.default_backend() == "gpu" else self._plain

    def __getattr__(self, name: str) -> Any:
        """`lower`, `trace` and whatever else a jitted function has."""
        return getattr(self.jitted, name)

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        mine = threading.Event()
        first = _FIRST_CALLS.setdefault((self.name, _shapes(arguments)), mine)
        if first is not mine:
            first.wait()
        try:
            return self.jitted(*arguments, **named)
        finally:
            mine.set()


def program(**options: Any) -> Callable[[Callable[..., Any]], Program]:
    """Decorates a function as a `Program`. The options are those of `jax.jit`."""
    return functools.partial(Program, **options)


def _shapes(arguments: Any) -> Hashable:
    """Tells most variants of a program apart. A model's spec stands for its many arrays."""
    leaves = jax.tree.leaves(arguments, is_leaf=lambda x: isinstance(x, nnx.Module))
    return tuple(getattr(x, "shape", None) or getattr(x, "spec", None) for x in leaves)
