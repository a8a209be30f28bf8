"""The first part of `card.py`: each use of the fused attention kernel, against blockwise attention."""

from sieve_jax.cli import startup

startup.start()

# ruff: noqa: E402
import functools
from typing import Any

import jax
import jax.numpy as jnp
from ml_collections import ConfigDict

from sieve_jax.models.kernels import _TOLERANCE, kernel_error
from sieve_jax.models.spec import DecoderSpec
from sieve_jax.parallel import sharding
from sieve_jax.sampling.attention import cached_attention_error

__all__ = ["check"]


def check(specs: dict[str, DecoderSpec], runtime: ConfigDict) -> list[dict[str, Any]]:
    """A kernel that fails is reported, and the step then runs on whatever the product falls back to."""
    kernel = "cudnn" if runtime.attention == "auto" else runtime.attention
    if kernel == "cudnn" and jax.default_backend() != "gpu":
        raise SystemExit("error: JAX sees no GPU. Rehearse with --small.")
    mesh, found = sharding.make_mesh(devices=jax.devices()[:1]), []
    cached = {"page": runtime.page_tokens, "width": 1 + runtime.draft_tokens}
    uses = {
        "whole rows and their gradients": kernel_error,
        "prefill and decoding": functools.partial(cached_attention_error, **cached),
    }
    for model, spec in specs.items():
        for use, measure in uses.items():
            try:
                error = measure(kernel, mesh, spec, jnp.dtype(jnp.bfloat16))  # type: ignore[operator]
                result = {"ok": error < _TOLERANCE, "verdict": f"{error:.1e} from blockwise"}
            except Exception as failure:  # Drivers and compilers fail in ways of their own.
                result = {"ok": False, "verdict": f"failing: {failure}"}
            found.append({"model": model, "use": use, "kernel": kernel, **result})
    return found
