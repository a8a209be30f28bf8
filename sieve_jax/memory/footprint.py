"""How many bytes of a device each kind of work takes, worked out from shapes alone.

The factors on temporaries are upper bounds, which tests hold against the compiler's analysis:
the GPU's for 16-bit models, whose attention is fused, and the CPU's for float32.
"""

import contextlib
import functools
import math
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ml_collections import ConfigDict

from sieve_jax.models.activations import activations_kept, kept_bytes
from sieve_jax.models.buckets import power_bucket
from sieve_jax.models.families.qwen3_vl_stand_ins import RELEASED, write_stand_in
from sieve_jax.models.features import LEAST_ROOM
from sieve_jax.models.hub import model_folder, model_spec, read_spec
from sieve_jax.models.lora import adapter_shapes, projection_shapes
from sieve_jax.models.scoring import head_chunk
from sieve_jax.models.spec import DecoderSpec, ModelSpec
from sieve_jax.models.weight_names import named_leaves
from sieve_jax.models.weights import abstract_weights
from sieve_jax.parallel import sharding
from sieve_jax.sampling.cache import cache_bytes_a_token
from sieve_jax.sampling.states import state_bytes

__all__ = ["adapter_parameters", "shape_of", "weight_bytes", "without_weights"]

# Float32 arrays as wide as the MLP, and as the model, that a layer at work has alive.
_FORWARD_COPIES, _BACKWARD_COPIES, _FUSED_BACKWARD_COPIES = 4, 14, 6
_SCORING_COPIES = 6.5  # Likewise for whole rows with no gradient, in the model's own dtype.
_HISTORIES = 2  # As long as the context, that a fused prefill gathers at once.


def shape_of(name: str) -> ModelSpec:
    """A model's shape. Those of the released Qwen3-VL models need no download."""
    return _released_shape(name) if name in RELEASED else model_spec(name)


@functools.cache
def _released_shape(name: str) -> ModelSpec:
    with without_weights(name) as folder:
        return read_spec(folder / "config.json")


@contextlib.contextmanager
def without_weights(name: str) -> Iterator[Path]:
    """A model's folder or, for a released Qwen3-VL, a stand-in of its shape."""
    with tempfile.TemporaryDirectory() as folder:
        yield write_stand_in(Path(folder), name) if name in RELEASED else model_folder(name, False)


@functools.cache
def weight_bytes(spec: ModelSpec, size: int, shards: int) -> int:
    """`size` is the bytes of one number, here and below."""
    return sum(
        size * math.prod(leaf.shape) // sharding.parts(name, leaf.shape, shards)
        for name, leaf in named_leaves(abstract_weights(spec)).items()
    )


def adapter_parameters(spec: DecoderSpec, rank: int) -> int:
    return rank * sum(layers * sum(sides) for layers, *sides in adapter_shapes(spec).values())


def cache_bytes(spec: DecoderSpec, runtime: ConfigDict, size: int, context: int) -> int:
    """A replica's pool, of `runtime.cache_tokens`."""
    page, token = runtime.page_tokens, cache_bytes_a_token(spec, size, runtime.model_shards)
    return (
        (1 + min(runtime.cache_tokens // page, runtime.wave * -(-context // page))) * page * token
    )


def frame_bytes(model: ModelSpec, size: int) -> int:
    """The array in which a batch is given its frames."""
    return LEAST_ROOM * (1 + len(model.tower.taps)) * model.decoder.width * size


def scoring_bytes(model: ModelSpec, tokens: int, size: int, runtime: ConfigDict) -> int:
    """A layer at work on whole rows, and their frames."""
    spec = model.decoder
    at_work = _SCORING_COPIES * size * (spec.mlp // runtime.model_shards + spec.width)
    return int(tokens * at_work) + frame_bytes(model, size)


def sampler_bytes(model: ModelSpec, runtime: ConfigDict, size: int, context: int = 32_768) -> int:
    """Beside the cache: a layer at work on a prefill, with its keys or scores; a wave's logits."""
    spec, tokens, shards = model.decoder, runtime.prefill_tokens, runtime.model_shards
    logits = 4 * (8 + runtime.draft_tokens) * power_bucket(runtime.wave, 8) * spec.vocabulary
    if size == 2:
        layer = cache_bytes_a_token(spec, size, shards) // len(spec.attention_layers)
        gathered = _HISTORIES * context * layer + tokens * 3 * size * (
            spec.mlp // shards + spec.width
        )
        logits = (logits + logits // shards) // 2  # Half of them stay split by vocabulary.
        return max(logits, gathered) + state_bytes(spec, runtime)
    scores = 4 * 3 * tokens * spec.heads * runtime.page_tokens
    return (
        _at_work(model, tokens, size, shards, _FORWARD_COPIES)
        + scores
        + logits
        + state_bytes(spec, runtime)
    )


@functools.lru_cache(maxsize=4096)  # A search for sizes asks the same many times.
def update_bytes(
    model: ModelSpec,
    tokens: int,
    size: int,
    shards: int,
    room: float | None = None,
    split: bool = False,
) -> int:
    """What the backward pass keeps of every layer, one layer at work, and a chunk of logits."""
    spec = model.decoder
    keeping = activations_kept(spec, tokens, room, size, split)
    kept = sum(kept_bytes(spec, keep, size) for keep in keeping)
    logits = 4 * 4 * head_chunk(tokens) * spec.vocabulary
    copies = _FUSED_BACKWARD_COPIES if size == 2 else _BACKWARD_COPIES
    return tokens * kept + _at_work(model, tokens, size, shards, copies) + logits


def _at_work(model: ModelSpec, tokens: int, size: int, shards: int, copies: int) -> int:
    spec = model.decoder
    images = 2 * size * spec.width * (1 + len(model.tower.taps))  # This batch's and the next's.
    weights = size * sum(map(math.prod, projection_shapes(spec).values())) // shards
    return tokens * (images + 4 * copies * (spec.mlp // shards + spec.width)) + 2 * weights
