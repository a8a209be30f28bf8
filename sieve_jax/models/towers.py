"""The frozen vision towers: Qwen3-VL's and Idefics3's (SmolVLM's).

Both take an image as P patches, ordered so that those merged into one token are adjacent.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from sieve_jax.models.layers import Embedding, LayerNorm, Linear, einsum, narrow, rotate
from sieve_jax.models.spec import TowerSpec

_VISION_ROPE_THETA = 10_000.0


class Patches(NamedTuple):
    pixels: Float[Array, "B P X"]
    places: Int[Array, "B P 2"]  # Row and column; -1 for padding.


class _Blocks(nnx.Module):
    """A stack of plain pre-norm ViT blocks."""

    def __init__(self, spec: TowerSpec) -> None:
        stack = (spec.layers,)
        self.heads = spec.heads
        self.norm1 = LayerNorm(spec.width, spec.norm_eps, stack)
        self.qkv = Linear(spec.width, 3 * spec.width, stack)
        self.out = Linear(spec.width, spec.width, stack)
        self.norm2 = LayerNorm(spec.width, spec.norm_eps, stack)
        self.fc1 = Linear(spec.width, spec.mlp, stack)
        self.fc2 = Linear(spec.mlp, spec.width, stack)

    def __call__(self, x: Array, real: Array, angles: Array | None) -> Array:
        qkv = self.qkv(self.norm1(x)).reshape(*x.shape[:2], 3 * self.heads, -1)
        q, k, v = jnp.split(qkv, 3, axis=2)
        if angles is not None:
            q, k = rotate(q, angles), rotate(k, angles)
        x += self.out(_attend(q, k, v, real).reshape(x.shape))
        inner = jax.nn.gelu(self.fc1(self.norm2(x)).astype(jnp.float32), approximate=True)
        return x + self.fc2(narrow(inner, x.dtype))


def _attend(q: Array, k: Array, v: Array, real: Array) -> Float[Array, "B P H E"]:
    """Each patch attends to every real one. A CPU takes a head at a time, which fits its cache."""

    def head(q: Array, k: Array, v: Array) -> Array:
        scores = einsum("bqe,bke->bqk", q, k) * q.shape[-1] ** -0.5
        weights = narrow(jax.nn.softmax(jnp.where(real[:, None], scores, -1e30)), v.dtype)
        return einsum("bqk,bke->bqe", weights, v).astype(v.dtype)

    def in_turn(*heads: Array) -> Array:
        return jax.lax.map(lambda qkv: head(*qkv), heads)

    heads = (jnp.moveaxis(x, 2, 0) for x in (q, k, v))
    attended = jax.lax.platform_dependent(*heads, cpu=in_turn, default=jax.vmap(head))
    return jnp.moveaxis(attended, 0, 2)


def _run_blocks(
    blocks: _Blocks, x: Array, patches: Patches, angles: Array | None, taps: tuple[int, ...]
) -> tuple[Array, list[Array]]:
    """The last layer's output, and the outputs of the layers in `taps`."""
    real = patches.places[..., 0] >= 0

    def run(carry: tuple[Array, list[Array]], scanned: Any) -> tuple[Any, None]:
        (x, tapped), (index, block) = carry, scanned
        x = block(x, real, angles)
        tapped = [jnp.where(index == tap, x, old) for tap, old in zip(taps, tapped, strict=True)]
        return (x, tapped), None

    indices = jnp.arange(blocks.qkv.weight.shape[0])
    return jax.lax.scan(run, (x, [x] * len(taps)), (indices, blocks))[0]


class _Merger(nnx.Module):
    def __init__(self, spec: TowerSpec, outputs: int, norm_merged: bool) -> None:
        self.merged = spec.width * spec.merge**2
        self.norm = LayerNorm(self.merged if norm_merged else spec.width, spec.norm_eps)
        self.fc1 = Linear(self.merged, self.merged)
        self.fc2 = Linear(self.merged, outputs)

    def __call__(self, x: Array) -> Array:
        x = self.norm(x.reshape(len(x), -1, self.norm.weight.shape[0]))
        x = self.fc1(x.reshape(len(x), -1, self.merged))
        return self.fc2(jax.nn.gelu(x, approximate=False))


class QwenTower(nnx.Module):
    def __init__(self, spec: TowerSpec, outputs: int) -> None:
        self.spec = spec
        self.patch = Linear(3 * spec.patch_frames * spec.patch**2, spec.width)
        self.table = Embedding(spec.table_side**2, spec.width)
        self.blocks = _Blocks(spec)
        self.merger = _Merger(spec, outputs, norm_merged=False)
        self.deepstack = nnx.List([_Merger(spec, outputs, norm_merged=True) for _ in spec.taps])

    def __call__(self, patches: Patches) -> Float[Array, "B T F D"]:
        x = self.patch(patches.pixels)
        x += self._learned_positions(patches.places).astype(x.dtype)
        count = self.spec.width // self.spec.heads // 4
        frequencies = 1 / _VISION_ROPE_THETA ** (np.arange(count, dtype=np.float32) / count)
        angles = (patches.places[..., None] * frequencies).reshape(*x.shape[:2], -1)
        x, tapped = _run_blocks(self.blocks, x, patches, angles, self.spec.taps)
        deep = [merger(tap) for merger, tap in zip(self.deepstack, tapped, strict=True)]
        return jnp.stack([self.merger(x), *deep], axis=2)

    def _learned_positions(self, places: Int[Array, "B P 2"]) -> Float[Array, "B P W"]:
        """The square table, stretched bilinearly over each image with the corners aligned."""
        side = self.spec.table_side
        point = places * (side - 1) / jnp.maximum(places.max(axis=1, keepdims=True), 1)
        corners = jnp.floor(point)[:, :, None] + np.array([[0, 0], [0, 1], [1, 0], [1, 1]])
        shares = (1 - jnp.abs(point[:, :, None] - corners)).prod(-1, keepdims=True)
        row, column = jnp.unstack(jnp.clip(corners.astype(int), 0, side - 1), axis=-1)
        return (shares * self.table(row * side + column)).sum(axis=2)


class IdeficsTower(nnx.Module):
    def __init__(self, spec: TowerSpec, outputs: int) -> None:
        self.spec = spec
        self.patch = Linear(3 * spec.patch**2, spec.width)
        self.table = Embedding(spec.table_side**2, spec.width)
        self.blocks = _Blocks(spec)
        self.norm = LayerNorm(spec.width, spec.norm_eps)
        self.connector = Linear(spec.width * spec.merge**2, outputs, bias=False)

    def __call__(self, patches: Patches) -> Float[Array, "B T 1 D"]:
        row, column = jnp.unstack(patches.places, axis=-1)
        x = self.patch(patches.pixels) + self.table(row * self.spec.table_side + column)
        x, _ = _run_blocks(self.blocks, x, patches, None, ())
        merged = self.norm(x).reshape(len(x), -1, self.spec.width * self.spec.merge**2)
        return self.connector(merged)[:, :, None]


Tower = QwenTower | IdeficsTower
