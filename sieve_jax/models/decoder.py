"""The language model of every family: Llama, with Qwen's additions where its spec has them."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int, UInt32

from sieve_jax.models.decoder_layers import AttentionLayer, DeltaLayer, Layer
from sieve_jax.models.delta import Signals
from sieve_jax.models.layers import Embedding, RMSNorm, from_storage, rotation
from sieve_jax.models.lora import Adapters, by_kind, join_adapters, scramble
from sieve_jax.models.spec import DecoderSpec, DeltaSpec

__all__ = ["Caches", "Decoder", "Inputs"]

# (queries, keys, values, pages, layer) -> (attended values, pages). Scoring has no cache.
Attend = Callable[[Array, Array, Array, Any, Any], tuple[Array, Any]]
# The same for a delta layer and its states. Each kind counts its own layers.
Recur = Callable[[DeltaSpec, Signals, Any, Any], tuple[Array, Any]]


class Caches(NamedTuple):
    """The cache of a model with delta layers. That of any other is its pages alone."""

    pages: Any
    states: Any = None

    @classmethod
    def of(cls, cache: Any) -> "Caches":
        return cache if isinstance(cache, Caches) else cls(cache)

    def whole(self) -> Any:
        """The inverse of `of`."""
        return self.pages if self.states is None else self


def _is_marked(tags: Sequence[str], primitive: Any, *_: Any, **parameters: Any) -> bool:
    """The results of JAX's wrapper of cuDNN carry no mark, so they are known by their primitive."""
    marked = primitive.name == "name" and parameters["name"] in tags
    return marked or primitive.name == "dot_product_attention_fwd_wrapper"


_KEPT = {
    "inputs": None,
    "costly": functools.partial(_is_marked, ["costly"]),
    "traded": functools.partial(_is_marked, ["costly", "traded"]),
}


class Inputs(NamedTuple):
    tokens: Int[Array, "B T"]
    positions: Int[Array, "B T 3"]  # Time, height and width; all equal for text.
    # The tokens of the batch's pictures, for each data shard; and which of them stands at each
    # place, or one past the last for text.
    features: Float[Array, "shards room F D"] | None = None
    shown: Int[Array, "B T"] | None = None

    def visual(self, level: Any) -> Float[Array, "B T D"]:
        """One level of the features at image tokens, and zeros at the rest."""
        assert self.features is not None and self.shown is not None

        def take(features: Array, shown: Array) -> Array:
            return features.at[shown, level].get(mode="fill", fill_value=0)

        found = jax.vmap(take)(self.features, self.shown.reshape(len(self.features), -1))
        return from_storage(found).reshape(*self.shown.shape, -1)


class Decoder(nnx.Module):
    """A parameter of either kind of layer is a stack, or else a tuple with an array for each layer."""

    def __init__(self, spec: DecoderSpec, joined: bool = False) -> None:
        """If `joined`, the projections that share an input are one matrix."""
        self.spec = spec
        self.embedding = Embedding(spec.vocabulary, spec.width)
        self.layers = AttentionLayer(spec, joined)
        self.delta_layers = DeltaLayer(spec, joined) if spec.delta else None
        self.norm = RMSNorm(spec.width, spec.norm_eps, centred=spec.centred_norms)
        self.head = None if spec.tied else Embedding(spec.vocabulary, spec.width)

    def __call__(
        self,
        inputs: Inputs,
        adapters: Adapters,
        attend: Attend,
        cache: Any = None,
        dropout_seeds: UInt32[Array, "B T"] | None = None,
        keep: Sequence[str] | None = None,
        *,
        recur: Recur | None = None,
    ) -> tuple[Float[Array, "B T D"], Any]:
        """The final hidden states, and the cache as `attend` and `recur` left it.

        `keep` says which activations of each layer a backward pass keeps: "all", the "costly" ones,
        those and what devices have "traded", or only its "inputs". It recomputes the rest.

        Stacked layers are scanned, which compiles quickly but copies each one's weights before use.
        They all keep what the first does. Layers that are apart, or whose caches are, are unrolled.
        """
        x, keep = self.embedding(inputs.tokens), keep or ["all"] * self.spec.layers
        levels = 0 if inputs.features is None else inputs.features.shape[2]
        if levels:
            x = jnp.where((inputs.tokens == self.spec.image_token)[..., None], inputs.visual(0), x)
        turn = rotation(_angles(inputs.positions, self.spec))

        def run(x: Array, cache: Any, index: Any, layer: Layer, adapters: Adapters) -> Any:
            mix: Any = recur if layer.delta else attend
            salt = ~index if layer.delta else index
            seeds = None if dropout_seeds is None else scramble(dropout_seeds ^ scramble(salt))
            return layer(x, turn, lambda *given: mix(*given, cache, index), adapters, seeds)

        stacks, order = (self.layers, self.delta_layers), _order(self.spec)
        pages, states = Caches.of(cache)
        if _is_apart(self.layers) or isinstance(pages, list):
            owns = by_kind(self.by_layer(adapters))
            apart = [list(each or [None] * self.spec.layers) for each in (pages, states)]
            runs = {kept: jax.jit(_keeping(kept, run)) for kept in set(keep)}  # Each traced once.
            for number, (kept, (kind, i)) in enumerate(zip(keep, order, strict=True)):
                layer, own = _layer_of([stacks[kind], owns[kind]], i)
                if kept != "all":
                    # Or the adapters' gradients may be put off, and every layer's inputs held for them.
                    x, own = jax.lax.optimization_barrier((x, own))
                x, apart[kind][i] = runs[kept](x, apart[kind][i], np.uint32(i), layer, own)
                x = x + inputs.visual(number + 1) if number + 1 < levels else x
            return self.norm(x), Caches(pages and apart[0], states and apart[1]).whole()

        if self.spec.delta:

            def of_kind(kind: int, carry: tuple[Array, list[Any]], i: Array) -> tuple[Any, None]:
                (x, both), modules = carry, [stacks[kind], by_kind(adapters)[kind]]
                x, own = run(x, both[kind], i, *_layer_of(modules, i))
                return (x, [*both[:kind], own, *both[kind + 1 :]]), None

            steps = [_keeping(keep[0], functools.partial(of_kind, kind), False) for kind in (0, 1)]
            x, both = _scan_by_kind(steps, (x, [pages, states]), order)
            return self.norm(x), Caches(*both).whole()

        # The cache is carried: scanned as inputs and outputs, it would be copied.
        def step(carry: tuple[Array, Any], scanned: Any) -> tuple[tuple[Array, Any], None]:
            x, cache = run(*carry, *scanned)
            return (x + inputs.visual(scanned[0] + 1) if levels > 1 else x, cache), None

        scanned = jnp.arange(self.spec.layers, dtype=jnp.uint32), self.layers, adapters
        (x, cache), _ = jax.lax.scan(_keeping(keep[0], step, False), (x, cache), scanned)
        return self.norm(x), cache

    def by_layer(self, adapters: Adapters) -> Adapters:
        """The adapters as unrolled layers multiply by them: joined alike, apart, and rounded."""
        if _is_apart(adapters):
            return adapters
        dtype = from_storage(self.norm.weight.get_value()).dtype
        adapters = {name: lora.prescaled() for name, lora in adapters.items()}
        adapters = join_adapters(adapters, self.spec) if self.layers.joined else adapters
        return jax.tree.map(lambda stack: jnp.unstack(stack.astype(dtype)), adapters)

    @property
    def output_head(self) -> Float[Array, "V D"]:
        return (self.embedding if self.head is None else self.head).weight.get_value()


def _order(spec: DecoderSpec) -> list[tuple[int, int]]:
    """Each layer's kind, 1 for delta, and its index among the layers of that kind."""
    kinds = [int(number not in spec.attention_layers) for number in range(spec.layers)]
    return [(kind, kinds[:number].count(kind)) for number, kind in enumerate(kinds)]


def _scan_by_kind(steps: Sequence[Any], carry: Any, order: list[tuple[int, int]]) -> Any:
    """Scans over the repeats of the layers' pattern, and within it over each run of one kind."""
    kinds, indices = zip(*order, strict=True)
    period = next(n for n in itertools.count(1) if kinds == kinds[:n] * (len(kinds) // n))

    def repeat(carry: Any, indices: Any) -> tuple[Any, None]:
        for kind, places in itertools.groupby(range(period), kinds.__getitem__):
            carry, _ = jax.lax.scan(steps[kind], carry, indices[np.array(list(places))])
        return carry, None

    return jax.lax.scan(repeat, carry, np.array(indices, np.uint32).reshape(-1, period))[0]


def _keeping(kept: str, layer: Callable[..., Any], unrolled: bool = True) -> Callable[..., Any]:
    if kept == "all":
        return layer
    return jax.checkpoint(layer, prevent_cse=unrolled, policy=_KEPT[kept])


def _is_apart(modules: Any) -> bool:
    leaves = jax.tree.leaves(modules, is_leaf=lambda x: isinstance(x, tuple))
    return any(isinstance(leaf, tuple) for leaf in leaves)


def _layer_of(modules: Any, index: Any) -> Any:
    return jax.tree.map(lambda each: each[index], modules, is_leaf=lambda x: isinstance(x, tuple))


def _angles(positions: Int[Array, "B T 3"], spec: DecoderSpec) -> Float[Array, "B T E/2"]:
    """Interleaved M-RoPE: frequencies take turns at time, height and width, then time has the rest."""
    pairs = int(spec.head_size * spec.rope_share) // 2
    axis = np.zeros(pairs, int)
    for index, section in enumerate(spec.rope_sections):
        axis[index : 3 * section : 3] = index
    frequencies = 1 / spec.rope_theta ** (np.arange(pairs, dtype=np.float32) / pairs)
    return positions[..., axis].astype(jnp.float32) * frequencies
