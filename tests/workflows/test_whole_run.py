"""What a whole run may touch, and the ways in and out of one."""

import dataclasses
import json
import subprocess
import sys

import chex
import numpy as np
import pytest

from sieve_jax.agent.results import read_results
from sieve_jax.diagnostics.parity import all_logits, as_messages
from sieve_jax.errors import UserError
from sieve_jax.evidence.records import Label
from sieve_jax.evidence.store import EvidenceStore, write_store
from sieve_jax.models.peft_format import write_peft
from sieve_jax.parallel import sharding
from sieve_jax.pipeline.run import Run
from sieve_jax.runs.sources import Sources
from sieve_jax.stages.trajectories import TrainingSet
from sieve_jax.workflows.export import export
from sieve_jax.workflows.train import train
from support import SMOLVLM, launch, stored_arrays, tiny_config
from tiny_models import SYSTEM, picture


@pytest.mark.slow
def test_no_stage_learns_from_val_or_test(tiny_run, tmp_path):
    """With other claims and labels there, every trained weight comes out the same."""
    store = EvidenceStore(tiny_run / "evidence")
    held_out = [
        dataclasses.replace(example, claim="zebra " * 9, label=Label.FAKE)
        for split in ("val", "test")
        for example in store.split(split)
    ]
    write_store(tmp_path / "records", [*store.split("train"), *held_out], source=store.source)
    train(Run(tiny_config(), tmp_path, Sources(evidence=tmp_path / "records")))
    for stage in ("sft_agent", "sft_verifier", "grpo"):
        runs = (stored_arrays(run / stage / "checkpoints") for run in (tmp_path, tiny_run))
        chex.assert_trees_all_equal(*runs)
    with pytest.raises(UserError, match="not in the training split"):
        TrainingSet(store).find("test-0")


def test_generated_claims_are_never_shared_between_splits(tiny_run):
    store = EvidenceStore(tiny_run / "evidence")
    claims = [example.claim for split in store.splits for example in store.split(split)]
    assert len(set(claims)) == len(claims) == 28


@pytest.mark.parametrize(
    "use",
    [
        "run = sieve_jax.Run(sieve_jax.load_config(folder + '/config.json'), folder);"
        "sieve_jax.train, sieve_jax.evaluate;"
        "sieve_jax.EvidenceStore(run.folder('evidence')).split('train')[0];"
        "run.models.after_sft('agent', run.folder('sft_agent'))",
        "sieve_jax.Predictor(run=folder)._detector.agent",
    ],
    ids=["Run", "Predictor"],
)
def test_using_a_run_from_python_loads_neither_torch_nor_tensorflow(tiny_run, use):
    program = f"""import sys, sieve_jax; folder = sys.argv[1]; {use}
print(sorted({{"torch", "tensorflow", "data_prep", "transformers"}} & set(sys.modules)))"""
    loaded = subprocess.check_output([sys.executable, "-c", program, tiny_run])
    assert loaded == b"['transformers']\n"


def test_an_exported_run_has_the_same_logits_in_transformers(tiny_run, tmp_path):
    import peft

    from data_prep.reference import load_reference, reference_inputs

    run, turn = Run(tiny_config(), tiny_run), ["What is this?", picture(32, 32, 256)]
    folders = export(run, tmp_path)
    assert list(folders) == ["sft_agent", "sft_verifier", "grpo"]
    base = tmp_path / peft.PeftConfig.from_pretrained(folders["grpo"]).base_model_name_or_path
    theirs = peft.PeftModel.from_pretrained(load_reference(base), folders["grpo"])
    logits = theirs(**reference_inputs(base, as_messages(SYSTEM, [turn], []))).logits[0].detach()
    ours = run.models.after_grpo(run.folder("sft_agent"), run.folder("grpo"))
    np.testing.assert_allclose(all_logits(ours, ours.chat.opening(SYSTEM, turn)), logits, atol=1e-3)


@pytest.mark.slow
def test_a_peft_adapter_starts_any_stage(qwen, qwen_folder, tiny_run, tmp_path):
    adapter = tmp_path / "adapter"
    write_peft(adapter, sharding.to_host(qwen.adapters), qwen.spec, str(qwen_folder))
    settings = {"grpo__steps": 1, "runtime__validate_every": 0, "protocol__context": 4096}
    for role in ("agent", "verifier"):
        settings |= {f"{role}__model": qwen_folder, f"sft_{role}__trains": "adapters"}

    sources = Sources(evidence=tiny_run, agent=adapter, verifier=adapter)
    run = Run(tiny_config(**settings), tmp_path / "grpo", sources)
    assert len(read_results(train(run) / "rollouts/step_00001.jsonl")) == 8
    # Its replies are noise, so all rewards are equal, and the adapter is left as it was.
    trained = run.models.after_grpo(adapter, run.folder("grpo")).adapters
    chex.assert_trees_all_close(trained["q_proj"].b[...], qwen.adapters["q_proj"].b[...], atol=1e-5)

    still = {"sft_agent__epochs": 0.01, "sft_agent__learning_rate": 0, "agent__adapter": adapter}
    sources = Sources(evidence=tiny_run, trajectories=tiny_run)
    run = Run(tiny_config(**settings, **still), tmp_path / "sft", sources)
    trained = run.models.after_sft("agent", train(run, "sft_agent")).adapters
    chex.assert_trees_all_equal(trained["q_proj"].b[...], qwen.adapters["q_proj"].b[...])


def test_after_fetch_a_model_is_found_offline(sieve):
    found = sieve("fetch", "--config=smol", "--noprep", "--json")
    offline = launch("fetch", "--config=smol", "--noprep", "--json", env={"HF_HUB_OFFLINE": "1"})
    assert list(found) == [SMOLVLM] and json.loads(offline.stdout) == found


@pytest.mark.slow
def test_doctor_checks_parity_on_a_checkpoint(qwen_folder):
    found = json.loads(
        launch("doctor", "--config=demo", f"--parity={qwen_folder}", "--json").stdout
    )
    assert found["parity"]["ok"] and found["parity"]["largest_difference"] < 1e-3
    assert found["devices"] and found["packages"]["training"]["jax"]


@pytest.mark.slow
def test_grpo_learns_the_search_that_imitation_does_not(tmp_path):
    launch("grpo", "--config=search", f"--workdir={tmp_path}")
    launch("eval", f"--workdir={tmp_path}", "--conditions=evidence_only")
    scores = json.loads((tmp_path / "eval/test/metrics.json").read_text())
    right = {name: each["accuracy"] for name, each in scores.items()}
    assert max(right["claim_only"], right["evidence_only"]) < 0.6
    assert right["grpo"] > max(0.85, right["sft"] + 0.1, right["random"] + 0.1)
