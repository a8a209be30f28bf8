"""A checkpoint or an adapter loads as transformers and PEFT would load it, or is refused by name."""

import dataclasses
import shutil

import chex
import numpy as np
import peft
import pytest
import safetensors.numpy

from sieve_jax import UserError, files
from sieve_jax.models.hub import model_spec
from sieve_jax.models.peft_format import read_peft, write_peft
from sieve_jax.parallel import sharding
from tiny_models import load, write_qwen

NORM = "model.language_model.norm.weight"
# The fields of `LoraConfig` that we read, and those that cannot change what a loaded LoRA computes.
READ = "r lora_alpha target_modules exclude_modules"
HARMLESS = """task_type auto_mapping peft_version base_model_name_or_path revision inference_mode
    lora_dropout fan_in_fan_out layers_pattern megatron_core qalora_group_size eva_config
    runtime_config ensure_weight_tying"""


def edit(path, **changes):
    files.write_json(path, files.read_json(path) | changes)


@pytest.fixture
def adapter(qwen, tmp_path):
    write_peft(tmp_path, sharding.to_host(qwen.adapters), qwen.spec, "base")
    return tmp_path


@pytest.fixture
def checkpoint(qwen_folder, tmp_path):
    return shutil.copytree(qwen_folder, tmp_path / "model")


def test_every_other_field_of_peft_s_config_is_refused_when_set(adapter, qwen):
    path, names = adapter / "adapter_config.json", dataclasses.fields(peft.LoraConfig)
    plain = files.read_json(path)
    others = {field.name for field in names} - set(f"{READ} {HARMLESS}".split())
    assert {"alora_invocation_tokens", "use_dora", "lora_bias", "layer_replication"} <= others
    for name in [*others, "of_a_later_peft"]:
        files.write_json(path, plain | {name: "set"})
        with pytest.raises(UserError, match=f"its {name} is"):
            read_peft(adapter, qwen.spec, 0.0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        *(
            ({"init_lora_weights": n}, "init_lora_weights")
            for n in ("pissa_niter_4", "olora", "corda")
        ),
        ({"layers_to_transform": 0}, "layers_to_transform"),
        ({"target_modules": ["q_proj"]}, "target_modules"),
        ({"exclude_modules": ["layers.1.mlp.up_proj"]}, "exclude_modules"),
    ],
)
def test_a_config_under_which_peft_would_use_the_weights_otherwise(adapter, qwen, changes, message):
    edit(adapter / "adapter_config.json", **changes)
    with pytest.raises(UserError, match=message):
        read_peft(adapter, qwen.spec, 0.0)


def test_a_pickled_adapter_is_refused_with_the_way_to_convert_it(adapter, qwen):
    (adapter / "adapter_model.safetensors").rename(adapter / "adapter_model.bin")
    with pytest.raises(UserError, match=r"adapter_model\.bin.*safe_serialization"):
        read_peft(adapter, qwen.spec, 0.0)


@pytest.mark.parametrize("sharded", [True, False])
def test_a_stray_weights_file_is_not_read(checkpoint, tmp_path, sharded):
    folder = checkpoint if sharded else write_qwen(tmp_path / "single", tied=True)
    before = load(folder).decoder
    safetensors.numpy.save_file({NORM: np.zeros(48, "float32")}, folder / "model_old.safetensors")
    chex.assert_trees_all_equal(load(folder).decoder, before)


def test_a_checkpoint_without_its_tokenizer(checkpoint):
    for path in checkpoint.glob("tokenizer*.json"):
        path.unlink()
    with pytest.raises(UserError, match=r"model lacks tokenizer\.json and tokenizer_config\.json"):
        load(checkpoint)


def test_a_checkpoint_that_transformers_would_run_otherwise(checkpoint):
    path = checkpoint / "config.json"
    stored = files.read_json(path)
    edit(path, tie_word_embeddings=True)
    with pytest.raises(UserError, match=r"lm_head\.weight of its own"):
        load(checkpoint)
    edit(path, text_config=stored["text_config"] | {"hidden_act": "gelu"})
    with pytest.raises(UserError, match="hidden_act"):
        model_spec(str(checkpoint))
    files.write_json(path, stored)
    (checkpoint / "adapter_config.json").write_text("{}")
    with pytest.raises(UserError, match=r"adapter_config\.json"):
        model_spec(str(checkpoint))
