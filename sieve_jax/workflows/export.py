"""`export`: writes what a run trained in transformers' and PEFT's formats, or as a bundle."""

import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from absl import logging

from sieve_jax import files
from sieve_jax.configs.load import flatten
from sieve_jax.configs.portable import BUNDLE_FILE, is_local, portable
from sieve_jax.errors import UserError
from sieve_jax.evaluation.stored import Evaluated
from sieve_jax.evidence.store import EvidenceStore
from sieve_jax.models.hub import copy_model, model_folder
from sieve_jax.models.peft_format import write_peft
from sieve_jax.models.weights import write_checkpoint
from sieve_jax.parallel import sharding
from sieve_jax.reporting.model_card import model_card
from sieve_jax.runs import step_record
from sieve_jax.runs.bundle import BUNDLE_FORMAT, EXTRACTOR_SETTINGS, bundle_warnings
from sieve_jax.runs.calibrated import read_calibration, write_calibration
from sieve_jax.runs.graph import settings_for
from sieve_jax.runs.loader import SCRATCH, knows_its_base, require, require_same_agent
from sieve_jax.runs.run import Run
from sieve_jax.runs.trained import Trained

__all__ = ["export", "export_bundle"]

_STEPS = "sft_agent", "sft_verifier", "grpo"
_FOLDERS = re.compile(r"[^,]*[/\\]")


def export(run: Run, out: Path, best: bool = False) -> dict[str, str]:
    """The folder of each finished stage: an adapter, or a whole model if SFT trained the decoder."""
    if not (done := [step for step in _STEPS if step_record.is_done(run.folder(step))]):
        raise UserError(f"{run.workdir} has no finished stage to export.")
    if taken := [step for step in done if _is_trained_here(out / step)]:
        raise UserError(f"{out / taken[0]} is a run's own step. Export to another folder.")
    _write_steps(run, done, out, best, whole=False)
    return {step: str(out / step) for step in done}


def export_bundle(run: Run, out: Path, best: bool = False) -> None:
    """Writes a detector that needs nothing else but base models from the hub."""
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise UserError(f"{out} is not empty. Give --bundle a new folder.")
    steps = _STEPS if best or step_record.is_done(run.folder("grpo")) else _STEPS[:2]
    for step in steps:
        require(run.folder(step))
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out.parent, prefix=".") as scratch:
        folder = Path(scratch, "bundle")
        _write_steps(run, steps, folder, best, whole=True)
        _describe(run, steps, folder, best)
        folder.replace(out)


def _is_trained_here(folder: Path) -> bool:
    return bool(step_record.read(folder)) and not step_record.is_exported(folder)


def _write_steps(run: Run, steps: Sequence[str], out: Path, best: bool, whole: bool) -> None:
    """If `whole`, base models in local folders are copied too, and files get checksums."""
    if "grpo" in steps:
        require_same_agent(run.folder("sft_agent"), run.folder("grpo"))
    for step in steps:
        role, folder = "verifier" if step == "sft_verifier" else "agent", out / step
        sft, settings = run.folder(f"sft_{role}"), _settings(run, step)
        base, name = run.models.base_name(role, sft), _settings(run, f"sft_{role}")[f"{role}.model"]
        model = start = run.models.after_sft(role, sft)
        if step == "grpo":
            model = run.models.after_grpo(sft, run.folder(step), best)
            if "sft_agent" in steps:
                settings["input.agent"] = step_record.identity(out / "sft_agent")
        if not model.adapters:
            source = sft if step_record.is_exported(sft) else model_folder(base)
            copy_model(source, folder, weights=False)
            write_checkpoint(folder, source, model.spec, sharding.to_host(model.decoder))
        else:
            if not start.adapters:
                name = "sft_agent"
            elif name == SCRATCH or (whole and is_local(f"{role}.model", name)):
                name = f"sft_{role}/base"
                if step != "grpo":
                    copy_model(Path(base).expanduser(), out / name, weights=True)
            else:
                name = _without_folders(f"{role}.model", name)
            write_peft(folder, sharding.to_host(model.adapters), model.spec, name)
        _record(folder, settings, step_record.identity(run.folder(step)), whole)


def _settings(run: Run, step: str) -> dict[str, Any]:
    """A PEFT adapter that stands in for a step has no record of its own."""
    stored = step_record.settings_of(at) if step_record.is_done(at := run.folder(step)) else {}
    return stored if knows_its_base(at) else settings_for(step, run.config) | stored


def _record(folder: Path, settings: dict[str, Any], identity: str, checksums: bool) -> None:
    paths = sorted(path for path in folder.rglob("*") if path.is_file()) if checksums else []
    record = {
        "format": step_record.FORMAT,
        "done": True,
        "exported": True,
        "identity": identity,
        "settings": {_FOLDERS.sub("", k): _without_folders(k, v) for k, v in settings.items()},
        "files": {path.relative_to(folder).as_posix(): files.checksum(path) for path in paths},
    }
    files.write_json(folder / "step.json", record)


def _without_folders(setting: str, value: Any) -> Any:
    names_files = setting.endswith((".adapter", ".terms", ".algorithm"))
    if not (names_files or is_local(setting, value)):
        return value
    bare = [_FOLDERS.sub("", x.rstrip("/")) for x in ([value] if isinstance(value, str) else value)]
    return bare[0] if isinstance(value, str) else bare


def _describe(run: Run, steps: Sequence[str], folder: Path, best: bool) -> None:
    """Adds the config, the calibration, the card and the bundle's mark."""
    own, models = flatten(run.config), {step: folder / step for step in steps}
    for role in ("agent", "verifier"):
        own |= {k: v for k, v in _settings(run, f"sft_{role}").items() if k.startswith(f"{role}.")}
        if is_local(name := f"{role}.model", own[name]):
            own[name] = SCRATCH  # Its weights are in its step's folder.
    files.write_json(folder / "config.json", portable(own))
    local = [name for name in EXTRACTOR_SETTINGS if is_local(f"prep.{name}", own[f"prep.{name}"])]
    files.write_json(folder / BUNDLE_FILE, {"format": BUNDLE_FORMAT, "local_extractors": local})

    trained = {step: run.folder(step) for step in steps}
    if calibration := None if best else read_calibration(run.workdir, trained):
        write_calibration(folder, calibration, models)
    else:
        cause = "one is fitted to GRPO's last step alone" if best else "`eval` fits one"
        logging.warning("The bundle has no calibration: %s.", cause)
    card = model_card(
        {step: step_record.settings_of(at) for step, at in models.items()},
        *_scores(run, steps, best),
        calibration,
        Trained(run.config, trained).warnings() + bundle_warnings(folder),
    )
    (folder / "README.md").write_text(card, encoding="utf-8")


def _scores(
    run: Run, steps: Sequence[str], best: bool
) -> tuple[dict[str, int], dict[str, Any], dict[str, Any]]:
    """The splits' sizes; and the test metrics and analyses, if they are of these models."""
    if not EvidenceStore.exists(run.folder("evidence")):
        return {}, {}, {}
    store = EvidenceStore(run.folder("evidence"))
    sizes = {split: len(store.split(split)) for split in store.splits}
    if Evaluated.exists(run.workdir, "test"):
        found, wanted = Evaluated.read(run.workdir, "test"), dict[str, Any]()
        for step in steps:
            wanted |= _settings(run, step)
        wanted |= step_record.select(run.config, "env eval.temperature eval.top_p")
        own = all(Path(found.stages[s]).resolve() == run.folder(s).resolve() for s in steps)
        agent = "grpo_best" if best else "grpo" if "grpo" in steps else "sft"
        if own and agent in found.metrics and not step_record.changes(found.settings, wanted):
            shown = "majority", "zero_shot", "claim_only", "random", "sft", agent
            metrics = {name: found.metrics[name] for name in shown if name in found.metrics}
            return sizes, metrics, found.analyses
    logging.warning("The card has no scores: `eval` has not tested these models as they are.")
    return sizes, {}, {}
