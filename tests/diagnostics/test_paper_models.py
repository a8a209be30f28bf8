"""Qwen3-VL and Qwen3.5 at their released sizes, from shapes alone."""

import json
import math
import os
import subprocess
import sys
from pathlib import Path

import pytest

from sieve_jax.configs.load import load_config
from sieve_jax.memory.footprint import adapter_parameters
from sieve_jax.models.families.qwen3_vl_stand_ins import RELEASED, write_stand_in
from sieve_jax.models.hub import read_spec
from sieve_jax.models.weight_names import checkpoint_keys, layer_numbers, named_leaves
from sieve_jax.models.weights import abstract_weights
from support import devices, launch


def spec_of(name, folder):
    return read_spec(write_stand_in(folder, name) / "config.json")


@pytest.mark.parametrize(
    ("role", "parameters", "adapters"),
    [("agent", 8_767_123_696, 87_293_952), ("verifier", 2_127_532_032, 34_865_152)],
)
def test_parameter_counts(tmp_path, role, parameters, adapters):
    settings = load_config("fakesv")[role]
    spec = spec_of(settings.model, tmp_path)
    leaves = named_leaves(abstract_weights(spec)).values()
    assert sum(math.prod(leaf.shape) for leaf in leaves) == parameters
    assert adapter_parameters(spec.decoder, settings.lora.rank) == adapters
    assert (spec.decoder.rope_theta, spec.decoder.rope_sections) == (5e6, (24, 20, 20))


@pytest.mark.parametrize(
    ("size", "parameters"),
    [
        ("0.8B", 852_985_920),
        ("2B", 2_213_241_664),
        ("4B", 4_539_265_536),
        ("9B", 9_409_813_744),
        ("27B", 27_356_728_560),
    ],
)
def test_qwen3_5_has_its_published_counts_without_the_drafting_layer(tmp_path, size, parameters):
    leaves = named_leaves(abstract_weights(spec_of(f"Qwen/Qwen3.5-{size}", tmp_path))).values()
    assert sum(math.prod(leaf.shape) for leaf in leaves) == parameters


@pytest.mark.parametrize("name", RELEASED)
def test_every_tensor_of_a_transformers_checkpoint_has_its_place(tmp_path, name):
    import torch
    import transformers

    spec = spec_of(name, tmp_path)
    with torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(tmp_path)
        model = transformers.AutoModelForImageTextToText.from_config(config)
    ours = {}
    for ours_name, leaf in named_leaves(abstract_weights(spec)).items():
        (key,) = checkpoint_keys(spec.family, ours_name)
        layers = layer_numbers(spec, ours_name) if "#" in key else [0]
        shape = leaf.shape[1:] if "#" in key else leaf.shape
        ours |= {key.replace("#", str(i)): (shape[0], math.prod(shape)) for i in layers}
    assert ours == {key: (len(p), p.numel()) for key, p in model.named_parameters()}


@pytest.fixture(scope="module")
def lowered():
    env = devices(8)
    script = Path(__file__).with_name("lower.py")
    return json.loads(subprocess.check_output([sys.executable, script], env=os.environ | env))


@pytest.mark.slow
def test_every_program_lowers_for_cuda_and_tpu_with_no_quadratic_array(lowered):
    assert len(lowered["programs"]) == 24
    for name, program in lowered["programs"].items():
        fused = name.endswith(("update", "cuda/prefill", "cuda/decode", "1/cuda/tower"))
        assert program == {"kernel": fused, "huge": []}, name


@pytest.mark.slow
def test_the_budget_bounds_what_the_compiler_allocates(lowered):
    for name, (budget, compiler) in lowered["memory"].items():
        assert compiler <= budget, name
        assert name.endswith("sampler") or budget < 1.3 * compiler, name


@pytest.mark.slow
@pytest.mark.parametrize(
    ("preset", "card", "cards"),
    [("small", "rtx4090", 1), ("fakesv", "h100", 1), ("fakesv", "a100_40", 8)],
)
def test_the_gpu_compiler_finds_that_every_step_fits_as_estimated(preset, card, cards):
    flags = f"--config={preset}", f"--card={card}", f"--cards={cards}", "--compile", "--json"
    found = json.loads(launch("doctor", *flags, env={"XLA_FLAGS": ""}).stdout)
    assert found["fits"] and "grpo" in found["steps"]
    for step, row in found["steps"].items():
        compiled, estimated = row["compiled_gib"]["peak"], row["memory_gib"]["peak"]
        assert compiled <= estimated + 0.1, step  # Both are rounded.
        assert step != "grpo" or estimated < 1.25 * compiled
