"""The language model of both families: Llama, plus Qwen3-VL's head norms, M-RoPE and DeepStack."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int, UInt32

from sieve_jax.models.layers import (
    KEPT_TAG,
    Embedding,
    Linear,
    RMSNorm,
    from_storage,
    keep_for_backward,
    project,
    rotate,
)
from sieve_jax.models.lora import Adapters, projection_shapes, scramble
from sieve_jax.models.spec import DecoderSpec

__all__ = ["Decoder", "Inputs"]

# (queries, keys, values, cache, layer) -> (attended values, cache). Scoring has no cache.
Attend = Callable[[Array, Array, Array, Any, Any], tuple[Array, Any]]


def _is_costly(primitive: Any, *_: Any, **parameters: Any) -> bool:
    """cuDNN's results carry no mark, so they are known by the name of its primitive."""
    marked = primitive.name == "name" and parameters["name"] == KEPT_TAG
    return marked or primitive.name.startswith("dot_product_attention_fwd")


_KEPT = {"costly": _is_costly, "inputs": None}


class Inputs(NamedTuple):
    tokens: Int[Array, "B T"]
    positions: Int[Array, "B T 3"]  # Time, height and width; all equal for text.
    # Zero except at image tokens. B and T may be one axis, with room to spare at its end.
    visual: Float[Array, "... F D"] | None

    def by_row(self) -> "Inputs":
        """With `visual` as [B, T, F, D]."""
        if self.visual is None:
            return self
        levels = self.visual.shape[-2:]
        flat = self.visual.reshape(-1, *levels)[: self.tokens.size]
        return self._replace(visual=flat.reshape(*self.tokens.shape, *levels))


class Layer(nnx.Module):
    def __init__(self, spec: DecoderSpec) -> None:
        stack = (spec.layers,)
        self.spec = spec
        self.attention_norm = RMSNorm(spec.width, spec.norm_eps, stack)
        self.mlp_norm = RMSNorm(spec.width, spec.norm_eps, stack)
        for name, shape in projection_shapes(spec).items():
            bias = spec.attention_bias and name in ("q_proj", "k_proj", "v_proj", "o_proj")
            setattr(self, name, Linear(*shape, stack, bias))
        if spec.head_norm:
            self.q_norm = RMSNorm(spec.head_size, spec.norm_eps, stack)
            self.k_norm = RMSNorm(spec.head_size, spec.norm_eps, stack)

    def __call__(
        self,
        x: Float[Array, "B T D"],
        angles: Float[Array, "B T E/2"],
        attend: Callable[[Array, Array, Array], tuple[Array, Any]],
        adapters: Adapters,
        seeds: UInt32[Array, " B"] | None,
    ) -> tuple[Float[Array, "B T D"], Any]:
        def linear(name: str, x: Array) -> Array:
            y = getattr(self, name)(x)
            if name in adapters:
                salt = sorted(adapters).index(name)
                y += adapters[name](x, None if seeds is None else scramble(seeds + salt))
            return keep_for_backward(y)

        h = self.attention_norm(x)
        heads = (*x.shape[:2], -1, self.spec.head_size)
        q, k, v = (linear(name, h).reshape(heads) for name in ("q_proj", "k_proj", "v_proj"))
        if self.spec.head_norm:
            q, k = self.q_norm(q), self.k_norm(k)
        attended, cache = attend(rotate(q, angles), rotate(k, angles), v)
        x += linear("o_proj", attended.reshape(*x.shape[:2], -1))

        h = self.mlp_norm(x)
        gate, up = (linear(name, h).astype(jnp.float32) for name in ("gate_proj", "up_proj"))
        x += linear("down_proj", (jax.nn.silu(gate) * up).astype(x.dtype))
        return x, cache


class Decoder(nnx.Module):
    """Each parameter of `layers` is a stack, or else a tuple with an array for each layer."""

    def __init__(self, spec: DecoderSpec) -> None:
        self.spec = spec
        self.embedding = Embedding(spec.vocabulary, spec.width)
        self.layers = Layer(spec)
        self.norm = RMSNorm(spec.width, spec.norm_eps)
        self.head = None if spec.tied else Embedding(spec.vocabulary, spec.width)

    def __call__(
        self,
        inputs: Inputs,
        adapters: Adapters,
        attend: Attend,
        cache: Any = None,
        dropout_seeds: UInt32[Array, " B"] | None = None,
        keep: str = "all",
    ) -> tuple[Float[Array, "B T D"], Any]:
        """The final hidden states, and the cache as `attend` left it.

        `keep` says which activations a backward pass keeps: "all", the "costly" ones, or only each
        layer's "inputs". It recomputes the rest.

        Layers are scanned, which compiles quickly but copies each one's weights before use. Given
        a list of caches, one a layer, they are unrolled instead.
        """
        x, visual = self.embedding(inputs.tokens), inputs.by_row().visual
        if visual is not None:
            is_image = (inputs.tokens == self.spec.image_token)[..., None]
            x = jnp.where(is_image, from_storage(visual[:, :, 0]), x)
        angles = _angles(inputs.positions, self.spec)

        def run(x: Array, cache: Any, index: Any, layer: Layer, adapters: Adapters) -> Any:
            seeds = None if dropout_seeds is None else scramble(dropout_seeds ^ scramble(index))
            x, cache = layer(
                x, angles, lambda q, k, v: attend(q, k, v, cache, index), adapters, seeds
            )
            if visual is not None and visual.shape[2] > 1:
                x += from_storage(jnp.take(visual, index + 1, axis=2, mode="fill", fill_value=0))
            return x, cache

        if isinstance(cache, list):
            run, cache = jax.jit(run), list(cache)  # Traced once for all layers.
            for i in range(self.spec.layers):
                x, cache[i] = run(x, cache[i], np.uint32(i), *_layer_of([self.layers, adapters], i))
            return self.norm(x), cache

        # The cache is carried: scanned as inputs and outputs, it would be copied.
        def step(carry: tuple[Array, Any], scanned: Any) -> tuple[tuple[Array, Any], None]:
            index, layer, adapters = scanned
            if layer is None:
                layers = [functools.partial(_layer_of, self.layers, i) for i in range(len(indices))]
                layer = jax.lax.switch(index, layers)
            return run(*carry, index, layer, adapters), None

        indices = jnp.arange(self.spec.layers, dtype=jnp.uint32)
        apart = isinstance(self.layers.mlp_norm.weight.get_value(), tuple)
        (x, cache), _ = jax.lax.scan(
            step if keep == "all" else jax.checkpoint(step, prevent_cse=False, policy=_KEPT[keep]),
            (x, cache),
            (indices, None if apart else self.layers, adapters),
        )
        return self.norm(x), cache

    def logits(self, hidden: Float[Array, "... D"]) -> Float[Array, "... V"]:
        head = self.embedding if self.head is None else self.head
        return project(hidden, from_storage(head.weight.get_value()))


def _layer_of(modules: Any, index: int) -> Any:
    return jax.tree.map(lambda each: each[index], modules, is_leaf=lambda x: isinstance(x, tuple))


def _angles(positions: Int[Array, "B T 3"], spec: DecoderSpec) -> Float[Array, "B T E/2"]:
    """Interleaved M-RoPE: frequencies take turns at time, height and width, then time has the rest."""
    pairs = spec.head_size // 2
    axis = np.zeros(pairs, int)
    for index, section in enumerate(spec.rope_sections):
        axis[index : 3 * section : 3] = index
    frequencies = 1 / spec.rope_theta ** (np.arange(pairs, dtype=np.float32) / pairs)
    return positions[..., axis].astype(jnp.float32) * frequencies
