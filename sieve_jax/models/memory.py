"""How much of a device the KV cache and the activations may take."""

import math

from jax.sharding import Mesh

from sieve_jax.errors import UserError
from sieve_jax.models.cache import cache_shape
from sieve_jax.models.lora import projection_shapes
from sieve_jax.models.model import Model
from sieve_jax.models.spec import DecoderSpec

# The rest is for both models' weights, the optimiser and the sampler's temporaries. The share is
# of the limit rather than of what is free, so that the cache has one shape, and compiles once.
CACHE_SHARE = 0.45
_CPU_CACHE_BYTES = 2**30
# What a backward pass keeps, by the most projection outputs that a micro-batch may have for it.
_KEEP_UP_TO = {"all": 2**26, "costly": 2**31}


def activations_kept(spec: DecoderSpec, tokens: int) -> str:
    """The decoder's `keep` for a data shard's micro-batch: what about 4 GiB holds in bfloat16."""
    outputs = tokens * spec.layers * sum(size for _, size in projection_shapes(spec).values())
    return next((keep for keep, most in _KEEP_UP_TO.items() if outputs <= most), "inputs")


def cache_pages(model: Model, replica: Mesh, pages_a_row: int) -> int:
    """The size of a replica's page pool, given how many pages the longest rollout needs."""
    runtime = model.runtime
    page = cache_shape(model.spec.decoder, 1, runtime.page_tokens, model.images.dtype, replica)
    page_bytes = 2 * math.prod(page.sharding.shard_shape(page.shape)) * page.dtype.itemsize
    if runtime.cache_tokens:
        pages = runtime.cache_tokens // runtime.page_tokens
    elif limit := (replica.devices.flat[0].memory_stats() or {}).get("bytes_limit"):
        pages = int(CACHE_SHARE * limit) // page_bytes
    else:
        pages = max(_CPU_CACHE_BYTES // page_bytes, pages_a_row)
    if pages < pages_a_row:
        raise UserError(
            f"The KV cache holds {pages * runtime.page_tokens} tokens, less than one rollout. Raise "
            "config.runtime.cache_tokens or runtime.model_shards, or lower protocol.context."
        )
    return 1 + min(pages, runtime.wave * pages_a_row)
