"""Which attention kernel scores whole rows: cuDNN on GPUs, splash on TPUs, blockwise elsewhere."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from absl import logging
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from sieve_jax.errors import UserError
from sieve_jax.models.attention import blockwise
from sieve_jax.models.spec import DecoderSpec
from sieve_jax.parallel import sharding

__all__ = ["Kernel", "checked_kernel", "choose_kernel", "kernel_error", "relative_error"]

# "cudnn_emulated" takes the GPU's path on any device, with plain JAX in place of the kernel.
_CUDNN = "cudnn", "cudnn_emulated"
_NATIVE = {"gpu": "cudnn", "tpu": "splash"}
_SPLASH_BLOCK = 128  # The least that the kernel takes.
_TOLERANCE = 0.03  # Of the error's norm over the result's; bfloat16 alone gives under 0.01.


@dataclasses.dataclass(frozen=True)
class Kernel:
    """A `decoder.Attend` for whole rows. Rows are padded on the right, so no mask is needed.

    The mesh's data shards have different rows or, if `splits_rows`, different tokens of each row.
    They then trade tokens for heads to attend, and back.
    """

    name: str
    mesh: Mesh
    splits_rows: bool = False

    def __call__(self, q: Array, k: Array, v: Array, *_: object) -> tuple[Array, None]:
        block = 256 if sharding.platform(self.mesh) == "cpu" else 1024
        kernels: dict[str, Callable[..., Array]] = {
            "blockwise": functools.partial(blockwise, block=block),
            "cudnn": _cudnn,
            "cudnn_emulated": functools.partial(blockwise, block=block),
            "splash": _splash,
        }
        model = sharding.model_axis(self.mesh, k.shape[2])
        outside = spec = PartitionSpec("data", None, model)
        if self.splits_rows:
            outside = PartitionSpec(None, "data", model)
            spec = PartitionSpec(None, None, ("model", "data"))
        local = jax.shard_map(
            kernels[self.name], mesh=self.mesh, in_specs=spec, out_specs=spec, check_vma=False
        )
        place = functools.partial(
            jax.lax.with_sharding_constraint, shardings=NamedSharding(self.mesh, outside)
        )
        return place(local(*place((q, k, v)))), None


def keeps_layers_apart(kernel: str, dtype: jnp.dtype) -> bool:
    """Whether to keep a decoder's weights by layer, which the GPU's sampler reads without a copy.

    A decoder in float32 may be trained, and a trained one is stacked.
    """
    return kernel in _CUDNN and dtype != jnp.float32


def choose_kernel(wanted: str, mesh: Mesh, spec: DecoderSpec, dtype: jnp.dtype) -> str:
    """`wanted`, or for "auto" the device's own kernel, provided that it agrees with blockwise."""
    name = _NATIVE.get(sharding.platform(mesh), "blockwise") if wanted == "auto" else wanted
    if name == "blockwise":
        return name
    setting = sharding.replicas(mesh)[0], spec, dtype
    return checked_kernel(wanted, name, lambda: kernel_error(name, *setting))


def checked_kernel(wanted: str, name: str, measure_error: Callable[[], float]) -> str:
    """`name` if its error is small. Otherwise "blockwise" and a warning, if `wanted` is "auto"."""
    try:
        error = measure_error()
        if error < _TOLERANCE:
            return name
        fault = f"it differs from blockwise attention by {error:.1%}"
    except Exception as failure:  # Drivers and compilers fail in ways of their own.
        fault = str(failure).partition("\n")[0]
    if wanted != "auto":
        raise UserError(f"The {name} kernel fails here: {fault}. Set runtime.attention=auto.")
    logging.warning(
        "Using blockwise attention, which is slower. The %s kernel fails: %s", name, fault
    )
    return "blockwise"


def kernel_error(name: str, mesh: Mesh, spec: DecoderSpec, dtype: jnp.dtype) -> float:
    """A kernel's largest relative difference from blockwise, over its result and gradients."""
    rng = np.random.default_rng(0)
    q, k, v, grad = (
        jax.device_put(
            rng.normal(size=(mesh.shape["data"], 512, heads, spec.head_size)).astype(dtype),
            NamedSharding(mesh, PartitionSpec("data")),
        )
        for heads in (spec.heads, spec.kv_heads, spec.kv_heads, spec.heads)
    )

    @functools.partial(jax.jit, static_argnums=0)
    def results(kernel: Kernel, q: Array, k: Array, v: Array, grad: Array) -> list[Array]:
        out, backward = jax.vjp(lambda *qkv: kernel(*qkv)[0], q, k, v)
        return [out, *backward(grad)]

    return relative_error(
        *(results(Kernel(each, mesh), q, k, v, grad) for each in (name, "blockwise"))
    )


def relative_error(found: Sequence[Array], exact: Sequence[Array]) -> float:
    """The largest over the pairs, by their norms. It is NaN if any number is."""
    pairs = zip(
        *([np.asarray(x, np.float32) for x in side] for side in (found, exact)), strict=True
    )
    return float(np.max([np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs]))


def _cudnn(q: Array, k: Array, v: Array) -> Array:
    return jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation="cudnn")


def _splash(q: Array, k: Array, v: Array) -> Array:
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    _, tokens, heads, size = q.shape
    padded = tokens + -tokens % _SPLASH_BLOCK
    block = min(512, padded & -padded)
    sizes = ("q", "kv", "kv_compute", "q_dkv", "kv_dkv", "kv_dkv_compute", "q_dq", "kv_dq")
    blocks: dict = {f"block_{size}": block for size in sizes}
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([splash.CausalMask((padded, padded))] * heads),
        block_sizes=splash.BlockSizes(**blocks),
        interpret=jax.default_backend() == "cpu" and _INTERPRET_ON_CPU,
    )
    q, k, v = (
        jnp.pad(x, [(0, 0), (0, padded - tokens), (0, 0), (0, 0)]).swapaxes(1, 2)
        for x in (q * size**-0.5, k, v)
    )
    return jax.vmap(kernel)(q, k, v).swapaxes(1, 2)[:, :tokens]


# A CPU can only interpret a TPU kernel. Lowering for a TPU from a CPU turns this off.
_INTERPRET_ON_CPU = True
