"""Sets up a command's process, before JAX touches a device."""

import contextlib
import ctypes
import gc
import logging
import os
import platform
import sys
from pathlib import Path

from sieve_jax.cli.cluster import join
from sieve_jax.parallel.process import GPU_MEMORY_FRACTION, import_without_torch

__all__ = ["start"]

_KEPT_BYTES = 2**30  # Smaller blocks of host memory are kept for reuse.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def start(
    coordinator: str | None = None,
    processes: int | None = None,
    process_id: int | None = None,
) -> None:
    """Joins the other processes, if flags, `srun` or a TPU pod say that there are any."""
    if not {"XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION"} & set(os.environ):
        os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = str(GPU_MEMORY_FRACTION)
    # The update takes half a GPU in one piece, for which JAX's own allocator may have no gap left.
    # This one tells how much memory there is only if it preallocates.
    if "XLA_PYTHON_CLIENT_PREALLOCATE" not in os.environ:
        os.environ.setdefault("XLA_PYTHON_CLIENT_ALLOCATOR", "cuda_async")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    gc.set_threshold(100_000)  # A full collection walks millions of objects, and stops all threads.
    _silence_abandoned_arrays()
    _keep_freed_memory()
    _use_whole_vectors()
    import_without_torch()
    import jax

    _share_compiled_programs()
    # That service would take SIGTERM for itself, and the process would not stop.
    jax.config.update("jax_enable_preemption_service", False)
    join(coordinator, processes, process_id)


def _share_compiled_programs() -> None:
    """One cache serves all of a user's runs. Its entries are native code, so no run holds any."""
    import jax

    if jax.config.values["jax_compilation_cache_dir"]:
        return
    home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    with contextlib.suppress(OSError):  # With nowhere to write, a command compiles for itself.
        (home / "sieve-jax").mkdir(0o700, parents=True, exist_ok=True)
        jax.config.update("jax_compilation_cache_dir", str(home / "sieve-jax/compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def _silence_abandoned_arrays() -> None:
    """When one array of a checkpoint fails, orbax closes its event loop under the others.

    Each of those would print a traceback, at any later time, around the one error that matters.
    """

    def report(unraisable: "sys.UnraisableHookArgs") -> None:
        if str(unraisable.exc_value) != "Event loop is closed":
            sys.__unraisablehook__(unraisable)

    logging.getLogger("asyncio").setLevel(logging.CRITICAL)
    sys.unraisablehook = report


def _keep_freed_memory() -> None:
    """By default glibc hands large blocks back at once, and XLA asks for them again every call."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, _KEPT_BYTES)
        libc.mallopt(_M_TRIM_THRESHOLD, _KEPT_BYTES)


def _use_whole_vectors() -> None:
    """XLA's CPU code uses half of an AVX-512 register unless told."""
    given = os.environ.get("XLA_FLAGS", "")
    if "--xla_cpu_prefer_vector_width" not in given:
        os.environ["XLA_FLAGS"] = f"--xla_cpu_prefer_vector_width=512 {given}"
