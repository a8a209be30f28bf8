"""Every setting has a valid range or set, and a mistake in one is named."""

import json

import pytest

from sieve_jax import UserError, files, load_config
from sieve_jax.configs import PRESETS
from sieve_jax.configs.base import flatten
from sieve_jax.configs.checks import faults, rule_for

FIELDS = flatten(load_config("fakesv"))


def test_every_setting_has_a_rule_that_the_presets_keep():
    assert [name for name in FIELDS if not rule_for(name)] == []
    assert [fault for preset in PRESETS for fault in faults(load_config(preset))] == []


def test_no_count_rate_or_size_may_be_negative():
    signed = "reward.correct", "reward.wrong", "reward.lowest", "grpo.thresholds."
    for name, value in FIELDS.items():
        if type(value) in (int, float) and not name.startswith(signed):
            with pytest.raises(UserError, match=f"config.{name}"):
                load_config("fakesv", {name: -5})


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"grpo.clip.low": 0.2, "grpo.clip.high": 0.28}, "one of 0.28 is high=1.28"),
        ({"reward.lowest": 2}, "must be under config.reward.highest"),
        ({"agent.lora.dropout": 1, "grpo.group": 1}, r"(?s)dropout is 1.*grpo\.group is 1"),
        ({"judge.extra_body": "thinking=off"}, "must be a JSON object"),
        ({"judge.extra_body": '{"stream": true}'}, "without model, messages or stream"),
        ({"grpo.lr": 1}, r"^Unknown config field 'grpo.lr'. Did you mean [^,]{9,99}\?$"),
        ({"kl_weight": 1}, "Did you mean 'grpo.kl_weight'"),
        ({"grpo.clip": 0.2}, "is a section"),
    ],
)
def test_a_mistake_is_named(overrides, message):
    with pytest.raises(UserError, match=message):
        load_config("fakesv", overrides)


def test_a_json_config_takes_an_object_as_the_extra_body_and_no_null(tmp_path):
    files.write_json(path := tmp_path / "c.JSON", {"judge": {"extra_body": {"a": {"b": None}}}})
    assert json.loads(load_config(str(path)).judge.extra_body) == {"a": {"b": None}}
    files.write_json(path, {"agent": {"adapter": None}})
    with pytest.raises(UserError, match=r"agent\.adapter is null"):
        load_config(str(path))


def test_a_run_that_trained_with_a_value_now_refused_still_opens(tmp_path, caplog):
    files.write_json(path := tmp_path / "config.json", {"grpo": {"weight_decay": -1}})
    files.write_json(tmp_path / "borrowed.json", {"format": 1, "steps": {}})
    assert load_config(str(path), {"seed": 1}).grpo.weight_decay == -1
    assert "now refused" in caplog.text
