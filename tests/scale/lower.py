"""Lowers the paper's models from shapes alone, on 8 simulated devices, and prints what it finds."""

import json
import re
import sys
import tempfile
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
from jax._src.cudnn import fused_attention_stablehlo as cudnn

from sieve_jax import grpo
from sieve_jax.configs.load import load_config
from sieve_jax.models import budget, decoding, kernels, sharding
from sieve_jax.models.cache import Cache, cache_shape
from sieve_jax.models.decoder import Inputs
from sieve_jax.models.images import _run_tower
from sieve_jax.models.lora import Lora, projection_shapes
from sieve_jax.models.spec import read_spec
from sieve_jax.models.stand_ins import write_stand_in
from sieve_jax.models.towers import Patches
from sieve_jax.models.weight_names import leaf_name
from sieve_jax.models.weights import abstract_weights
from sieve_jax.stages.grpo_step import Objective, grpo_loss
from sieve_jax.training.batches import Batch
from sieve_jax.training.learner import Part, _placement, accumulator

LENGTH, RUNTIME = 32_768, load_config("fakesv").runtime
EXTRAS = ("old", "has_old", "reference", "has_reference", "advantage", "sampled")


def shaped(placed, dtype, *shape):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=placed)


def weights_on(mesh, spec, dtype):
    def place(path, leaf):
        return shaped(sharding.sharding_of(leaf_name(path), leaf.shape, mesh), dtype, *leaf.shape)

    def half(*shape):
        return shaped(sharding.replicated(mesh), jnp.float32, spec.decoder.layers, *shape)

    shapes = projection_shapes(spec.decoder).items()
    adapters = {name: Lora(half(32, i), half(o, 32), 64.0, 0.05) for name, (i, o) in shapes}
    return jax.tree.map_with_path(place, abstract_weights(spec)), adapters


def inputs(placed, spec, dtype, *shape):
    """Image features have room at every token, so this is also the program for 24 images."""
    visual = shaped(placed, dtype, *shape, 1 + len(spec.tower.taps), spec.decoder.width)
    return Inputs(shaped(placed, jnp.int32, *shape), shaped(placed, jnp.int32, *shape, 3), visual)


def update(spec, dtype, mesh, kernel, rows=1, length=LENGTH):
    (weights, adapters), placed = weights_on(mesh, spec, dtype), sharding.by_row(mesh)
    rows *= mesh.shape["data"]
    batch = Batch(
        inputs(placed, spec, dtype, rows, length),
        shaped(placed, bool, rows, length),
        shaped(placed, jnp.float32, rows),
        shaped(placed, jnp.uint32, rows),
        dict.fromkeys(EXTRAS, shaped(placed, jnp.float32, rows, length)),
    )
    trained, sayable = Part(None, adapters), shaped(None, bool, spec.decoder.vocabulary)
    step = accumulator(grpo_loss, kernels.Kernel(kernel, mesh), _placement(trained))
    fixed = sayable, 1.0, Objective(grpo.ClipRange(), 0.0)
    return step.trace(trained, trained, Part(weights.decoder, None), batch, fixed)


def sampler(spec, dtype, mesh):
    replica, page, wave = sharding.replicas(mesh)[0], RUNTIME.page_tokens, RUNTIME.wave
    (weights, adapters), width = weights_on(replica, spec, dtype), LENGTH // page
    pool = cache_shape(spec.decoder, 1 + 4 * width, page, dtype, replica)
    first = weights.decoder, adapters, Cache(*[shaped(pool.sharding, dtype, *pool.shape)] * 2)
    whole, real = shaped(None, jnp.int32, wave), shaped(None, jnp.float32, wave)
    table, uniforms = shaped(None, jnp.int32, wave, width), shaped(None, jnp.float32, wave, 128)
    rows = decoding.Rows(table, whole, whole, whole, real, real, uniforms)
    segments = RUNTIME.prefill_tokens // (page // 4), page // 4
    places = shaped(None, jnp.int32, segments[0], width), shaped(None, jnp.int32, *segments)
    patches = Patches(shaped(None, dtype, 1, 1024, 1536), shaped(None, jnp.int32, 1, 1024, 2))
    return {
        "prefill": decoding.prefill.trace(*first, inputs(None, spec, dtype, *segments), *places),
        "decode": decoding.decode.trace(*first, rows, shaped(None, bool, 151_936), 1, None),
        "tower": _run_tower.trace(weights.tower, patches),
    }


def lowered(traced, platform):
    """Whether a kernel is called, and the arrays with two axes as long as the context or longer."""
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    shapes = {tuple(map(int, s.split("x"))) for s in re.findall(r"tensor<(\d+(?:x\d+)+)x", text)}
    return {
        "kernel": "__cudnn$fmha" in text or "tpu_custom_call" in text,
        "huge": [s for s in shapes if sum(n >= LENGTH for n in s) > 1],
    }


def temporaries(traced):
    return traced.lower().compile().memory_analysis().temp_size_in_bytes


def main():
    found = {"programs": {}, "memory": {}}
    for size, shards in (("8B", 1), ("8B", 4), ("2B", 1)):
        with tempfile.TemporaryDirectory() as folder:
            spec = read_spec(
                write_stand_in(Path(folder), f"Qwen/Qwen3-VL-{size}-Instruct") / "config.json"
            )
        mesh, name = sharding.make_mesh(shards), f"{size}/{shards}"
        for platform, kernel in (("cuda", "cudnn"), ("tpu", "splash")):
            programs = sampler(spec, jnp.bfloat16, mesh)
            programs["update"] = update(spec, jnp.bfloat16, mesh, kernel)
            for program, traced in programs.items():
                found["programs"][f"{name}/{platform}/{program}"] = lowered(traced, platform)
        # In float32: for bfloat16, the CPU's compiler counts conversions that no GPU makes.
        ours = budget.update_bytes(spec, 1, LENGTH, 4, shards)
        found["memory"][f"{name}/update"] = (
            ours,
            temporaries(update(spec, jnp.float32, mesh, "blockwise")),
        )
        programs = sampler(spec, jnp.float32, mesh)
        theirs = max(temporaries(programs[program]) for program in ("prefill", "decode"))
        found["memory"][f"{name}/sampler"] = budget.sampler_bytes(spec, RUNTIME, 4), theirs
    json.dump(found, sys.stdout)


if __name__ == "__main__":
    kernels._INTERPRET_ON_CPU = False
    # Lowering asks the machine for its cuDNN. This answers as an A100 would.
    with mock.patch.multiple(
        cudnn,
        check_cudnn_version=lambda: 91_000,
        check_compute_capability=lambda wanted: float(wanted) <= 8,
        is_cuda_compute_capability_equal=lambda wanted: float(wanted) == 8,
    ):
        main()
