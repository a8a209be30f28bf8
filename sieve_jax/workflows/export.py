"""`export`: writes what a run trained, in transformers' and PEFT's formats."""

import shutil
from pathlib import Path

from sieve_jax.errors import UserError
from sieve_jax.models.hub import model_folder
from sieve_jax.models.model import Model
from sieve_jax.models.peft_format import write_peft
from sieve_jax.models.weights import write_checkpoint
from sieve_jax.parallel import sharding
from sieve_jax.runs import step_record
from sieve_jax.runs.loader import require_same_agent
from sieve_jax.runs.run import Run

__all__ = ["export"]


def export(run: Run, out: Path, best: bool = False) -> dict[str, str]:
    """The folder of each finished stage: an adapter, or a whole model if SFT trained the decoder."""
    done = [s for s in ("sft_agent", "sft_verifier", "grpo") if step_record.is_done(run.folder(s))]
    if not done:
        raise UserError(f"{run.workdir} has no finished stage to export.")
    if "grpo" in done:
        require_same_agent(run.folder("sft_agent"), run.folder("grpo"))
    for step in done:
        role = "verifier" if step == "sft_verifier" else "agent"
        sft = run.folder(f"sft_{role}")
        base = run.models.base_name(role, sft)
        if step == "grpo":
            model = run.models.after_grpo(sft, run.folder(step), best)
            if (
                step_record.is_done(sft)
                and step_record.settings_of(sft)["sft_agent.trains"] == "decoder"
            ):
                base = str((out / "sft_agent").resolve())
        else:
            model = run.models.after_sft(role, sft)
        _write(out / step, model, base)
    return {step: str(out / step) for step in done}


def _write(folder: Path, model: Model, base: str) -> None:
    if model.adapters:
        write_peft(folder, sharding.to_host(model.adapters), model.spec, base)
    else:
        source = model_folder(base)
        weights = shutil.ignore_patterns("model*.safetensors*")
        shutil.copytree(source, folder, ignore=weights, dirs_exist_ok=True)
        write_checkpoint(folder, source, model.spec, sharding.to_host(model.decoder))
