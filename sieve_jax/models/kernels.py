"""Which attention kernel scores whole rows: cuDNN on GPUs, splash on TPUs, blockwise elsewhere."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from absl import logging
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import AbstractMesh, Mesh, PartitionSpec
from jaxtyping import Array

from sieve_jax.errors import UserError
from sieve_jax.models import cudnn
from sieve_jax.models.attention import blockwise
from sieve_jax.models.delta import Signals
from sieve_jax.models.delta_rows import recur_rows
from sieve_jax.models.layout import Layout, attend_rows
from sieve_jax.models.spec import DecoderSpec, DeltaSpec
from sieve_jax.parallel import sharding

__all__ = ["Kernel", "checked_kernel", "choose_kernel", "kernel_error", "relative_error"]

# "cudnn_emulated" takes the GPU's path on any device, with plain JAX in place of the kernel.
_CUDNN = "cudnn", "cudnn_emulated"
_NATIVE = {"gpu": "cudnn", "tpu": "splash"}
_SPLASH_BLOCK = 128  # The least that the kernel takes.
_WIDEST_BEFORE_HOPPER = 128  # Of the heads that cuDNN takes. Qwen3.5's are 256.
_TOLERANCE = 0.03  # Of the error's norm over the result's; bfloat16 alone gives under 0.01.


@dataclasses.dataclass(frozen=True)
class Kernel:
    """With a layout bound, a `decoder.Attend` for whole rows.

    Each of the mesh's data shards has a part of the tokens. They trade tokens for heads to attend.
    """

    name: str
    mesh: AbstractMesh
    block: int

    @classmethod
    def on(cls, name: str, mesh: Mesh) -> "Kernel":
        return cls(name, mesh.abstract_mesh, 256 if sharding.platform(mesh) == "cpu" else 1024)

    def __call__(
        self, layout: Layout, q: Array, k: Array, v: Array, *_: object
    ) -> tuple[Array, None]:
        kernels: dict[str, Callable[..., Array]] = {
            "blockwise": functools.partial(blockwise, block=self.block),
            "cudnn": _cudnn,
            "cudnn_emulated": functools.partial(blockwise, block=self.block),
            "splash": _splash,
        }

        def local(layout: Layout, *qkv: Array) -> Array:
            found = attend_rows(kernels[self.name], layout, *(self._trade(x, 2, 1) for x in qkv))
            return self._trade(found, 1, 2)

        spec = PartitionSpec("data", None, sharding.model_axis(self.mesh, k.shape[2]))
        return self._on_each(local, spec, spec, spec)(layout, q, k, v), None

    def recur(
        self, layout: Layout, delta: DeltaSpec, signals: Signals, *_: object
    ) -> tuple[Array, None]:
        """With a layout bound, a `decoder.Recur` for whole rows. It is plain JAX on every device."""

        def local(layout: Layout, mixed: Array, gates: Array, filters: Array) -> Array:
            traded = Signals(self._trade(mixed, 2, 1), self._trade(gates, 2, 1), filters)
            return self._trade(recur_rows(delta, layout, traded), 1, 2)

        model = sharding.model_axis(self.mesh, delta.key_heads)
        spec = PartitionSpec("data", None, model)
        by_head = PartitionSpec((model, "data") if model else "data")
        return self._on_each(local, spec, spec, by_head)(layout, *signals), None

    def _trade(self, x: Array, split: int, join: int) -> Array:
        if self.mesh.shape["data"] == 1:
            return x
        return checkpoint_name(jax.lax.all_to_all(x, "data", split, join, tiled=True), "traded")

    def _on_each(self, local: Callable[..., Array], *specs: PartitionSpec) -> Callable[..., Array]:
        """`local` takes the whole layout and three arrays. Its result is split as the first is."""
        every = PartitionSpec(), *specs
        return jax.shard_map(
            local, mesh=self.mesh, in_specs=every, out_specs=specs[0], check_vma=False
        )


def keeps_layers_apart(kernel: str, dtype: jnp.dtype) -> bool:
    """Whether to keep a decoder's weights by layer, which the GPU's sampler reads without a copy.

    A decoder in float32 may be trained, and a trained one is stacked.
    """
    return kernel in _CUDNN and dtype != jnp.float32


def choose_kernel(wanted: str, mesh: Mesh, spec: DecoderSpec, dtype: jnp.dtype) -> str:
    """`wanted`, or for "auto" the device's own kernel, provided that it agrees with blockwise."""
    name = _NATIVE.get(sharding.platform(mesh), "blockwise") if wanted == "auto" else wanted
    too_wide = name == "cudnn" and spec.head_size > _WIDEST_BEFORE_HOPPER and not _is_hopper(mesh)
    if name == "blockwise" or (too_wide and wanted == "auto"):
        return "blockwise"
    setting = sharding.replicas(mesh)[0], spec, dtype
    return checked_kernel(wanted, name, lambda: kernel_error(name, *setting))


def takes_packed_rows(name: str, mesh: Mesh, spec: DecoderSpec, dtype: jnp.dtype) -> bool:
    """Whether a kernel attends over rows that lie end to end."""
    if name != "cudnn":
        return name in ("blockwise", "cudnn_emulated")
    if not _is_hopper(mesh):
        return False
    fault = _fault(lambda: kernel_error(name, sharding.replicas(mesh)[0], spec, dtype, True))
    if fault:
        logging.warning("Padding rows, which is slower. cuDNN fails on packed ones: %s", fault)
    return not fault


def _is_hopper(mesh: Mesh) -> bool:
    """Or a later card."""
    return float(getattr(mesh.devices.flat[0], "compute_capability", 0)) >= 9


def checked_kernel(wanted: str, name: str, measure_error: Callable[[], float]) -> str:
    """`name` if its error is small. Otherwise "blockwise" and a warning, if `wanted` is "auto"."""
    if not (fault := _fault(measure_error)):
        return name
    if wanted != "auto":
        raise UserError(f"The {name} kernel fails here: {fault}. Set runtime.attention=auto.")
    logging.warning(
        "Using blockwise attention, which is slower. The %s kernel fails: %s", name, fault
    )
    return "blockwise"


def _fault(measure_error: Callable[[], float]) -> str:
    try:
        error = measure_error()
    except Exception as failure:  # Drivers and compilers fail in ways of their own.
        return str(failure).partition("\n")[0] or type(failure).__name__
    return "" if error < _TOLERANCE else f"it differs from blockwise attention by {error:.1%}"


def kernel_error(
    name: str, replica: Mesh, spec: DecoderSpec, dtype: jnp.dtype, packed: bool = False
) -> float:
    """A kernel's largest relative difference from blockwise, over its result and gradients."""
    rng, array = np.random.default_rng(0), functools.partial(np.array, dtype=np.int32)
    sizes = spec.heads, spec.kv_heads, spec.kv_heads, spec.heads
    given = [rng.normal(size=(1, 512, heads, spec.head_size)).astype(dtype) for heads in sizes]
    layout: Any = [array([512])]
    if packed:  # Two rows that share 100 tokens, two that are unused, and padding.
        source, home = np.r_[:301, :100, 301:500, [512] * 168], np.r_[:301, 401:600, [768] * 12]
        layout = array([301, 299, 1, 1]), array(source).reshape(2, -1), array(home)
    arguments = sharding.put((Layout(*layout), *given), sharding.replicated(replica))
    return relative_error(lambda each: _with_gradients(Kernel.on(each, replica), *arguments), name)


@functools.partial(jax.jit, static_argnums=0)
def _with_gradients(kernel: Kernel, layout: Layout, *given: Array) -> list[Array]:
    out, backward = jax.vjp(lambda *qkv: kernel(layout, *qkv)[0], *given[:3])
    return [out, *backward(given[3])]


def relative_error(results: Callable[[str], Sequence[Array]], kernel: str) -> float:
    """The largest between a kernel's results and blockwise's, by their norms. NaN if any number is."""
    with ThreadPoolExecutor(2) as pool:  # They compile side by side.
        sides = list(pool.map(results, (kernel, "blockwise")))
    pairs = zip(*([np.asarray(x, np.float32) for x in side] for side in sides), strict=True)
    return float(np.max([np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs]))


def _cudnn(q: Array, k: Array, v: Array, lengths: Array | None = None) -> Array:
    if lengths is not None:
        return cudnn.packed(q, k, v, lengths)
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
