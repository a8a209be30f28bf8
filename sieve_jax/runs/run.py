"""A run: its folder, its config and its evidence. It makes the steps that `graph.py` lists."""

import contextlib
import functools
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from absl import logging
from ml_collections import ConfigDict

from sieve_jax import files
from sieve_jax.agent.protocol import Rules
from sieve_jax.configs.load import flatten, with_overrides
from sieve_jax.endpoints.journal import Journal
from sieve_jax.evidence.store import EvidenceStore
from sieve_jax.parallel import hosts
from sieve_jax.parallel.out_of_memory import explained_memory_errors
from sieve_jax.runs import costs, step_record
from sieve_jax.runs.borrowing import remember, where
from sieve_jax.runs.finishing import run_step
from sieve_jax.runs.graph import STEPS, call, path_to, settings_for
from sieve_jax.runs.loader import ModelLoader, under_adapters
from sieve_jax.runs.lock import locked
from sieve_jax.runs.preparation import prepare
from sieve_jax.runs.sources import Sources
from sieve_jax.stages.estimates import TypicalSet
from sieve_jax.stages.trajectories import TrainingSet

__all__ = ["Run"]


class Run:
    """A config at work in a folder. Nothing is loaded or written until it is needed."""

    def __init__(
        self,
        config: ConfigDict,
        workdir: Path | str,
        sources: Sources | None = None,
        models: ModelLoader | None = None,
    ) -> None:
        """Runs that are given the same `models` load each base model once."""
        self.workdir = files.local_path(workdir)
        self.config = config = _as_it_was_begun(config, self.workdir / "grpo")
        self.sources = sources or Sources()
        self.rules = Rules.from_config(config)
        self.borrowed = self.sources.borrowed(self.workdir)
        self.paid_steps: Collection[str] = ()  # Those that may call an endpoint.
        self.models = models or ModelLoader(config)

    def folder(self, step: str) -> Path:
        """Where a step is, or "evidence": in this run, or in the one that it is borrowed from."""
        return where(self.workdir, step, self.borrowed)

    @functools.cached_property
    def evidence(self) -> EvidenceStore:
        """The records, brought up to date with the run's data first."""
        folder, given = self.folder("evidence"), self.sources.data_flags()
        if self.prepares:
            hosts.on_lead(lambda: prepare(self.config, f"--out={folder}", *given))
        return EvidenceStore(folder)

    @property
    def prepares(self) -> bool:
        """Whether `evidence` first brings the records up to date.

        Without a flag, records of real videos are used as they are, never replaced.
        """
        if "evidence" in self.borrowed:
            return False
        return bool(self.sources.data_flags()) or not self._has_real_records()

    def _has_real_records(self) -> bool:
        at = self.folder("evidence")
        return EvidenceStore.exists(at) and not EvidenceStore(at).generated

    def _as_stored(self) -> EvidenceStore:
        """An estimate must not set off hours of preparation."""
        return EvidenceStore(self.folder("evidence")) if self._has_real_records() else self.evidence

    def make(self, step: str, limit: int | None = None) -> Path:
        """Finishes `step` after all that it needs, and gives its folder.

        With `limit` it is tried on so many examples instead, in a folder `trial` within its own.
        """
        *earlier, _ = path_to(step, self.borrowed)
        for name in earlier if limit else [*earlier, step]:
            if name in self.borrowed:
                step_record.check_output(self.folder(name))
            else:
                self._finish(name)
        if limit:
            self._work(step, trial := self.workdir / step / "trial", limit)
        return trial if limit else self.folder(step)

    def estimates(
        self, steps: Sequence[str], limit: int | None = None, unprepared: int = 0
    ) -> dict[str, Any]:
        """The calls of those steps that go to an endpoint. `limit` applies to the last step.

        If there are `unprepared` training examples, typical ones stand in for them.
        """
        found = {}
        for step in steps:
            if (estimate := STEPS[step].estimate) and self.config[step].kind == "endpoint":
                training = TypicalSet(unprepared) if unprepared else TrainingSet(self._as_stored())
                offered = self._arguments(step, limit if step == steps[-1] else None, training)
                journal = Journal(offered["calls"])
                found[step] = {name: self.config[step][name] for name in ("model", "base_url")}
                found[step] |= call(estimate, **offered)
                found[step] |= {"assumed": True} if unprepared else {}
                found[step]["stored"] = {"calls": journal.calls, "tokens": journal.tokens}
        return found

    def locked(self) -> contextlib.AbstractContextManager[None]:
        """Refuses a second trainer on this folder."""
        return locked(self.workdir)

    def save(self) -> None:
        """Stores the config and what is borrowed, so that the folder alone describes the run."""
        files.write_json(self.workdir / "config.json", self.config.to_dict())
        remember(self.workdir, self.borrowed, self.borrowed)

    def _finish(self, step: str) -> None:
        row, folder = STEPS[step], self.workdir / step
        inputs: dict[str, Any] = {
            "evidence": {"fingerprint": self.evidence.fingerprint[:16], **self.evidence.source},
            **{k: step_record.identity(*map(self.folder, v)) for k, v in row.inputs.items()},
            **under_adapters(self.config, {need: self.folder(need) for need in row.needs}),
            **(row.user_code(self.config) if row.user_code else {}),
        }
        settings = settings_for(step, self.config) | costs.retired_model(folder, self.config)
        if row.estimate and self.config[step].kind == "endpoint" and self._calls(step).exists():
            costs.refuse_second_bill(folder, settings)

        def work() -> None:
            if not row.for_eval:  # An evaluation's overrides are not the run's config.
                hosts.on_lead(self.save)
            self._work(step, folder)

        run_step(folder, settings | flatten({"input": inputs}), work)

    def _work(self, step: str, folder: Path, limit: int | None = None) -> None:
        if step not in self.paid_steps:
            costs.refuse_unasked(self.estimates([step]))
        with explained_memory_errors(step):
            offered = self._arguments(step, limit, TrainingSet(self.evidence))
            call(STEPS[step].make, folder=folder, evidence=self.evidence, **offered)

    def _arguments(self, step: str, limit: int | None, training: object) -> dict[str, Any]:
        """All that a step's functions may ask for."""
        shared = {name: getattr(self, name) for name in ("config", "rules", "models")}
        own = {"training": training, "calls": self._calls(step), "limit": limit}
        return shared | own | {need: self.folder(need) for need in STEPS[step].needs}

    def _calls(self, step: str) -> Path:
        # Outside the step's folder, so that deleting that to redo the step loses no paid call.
        return self.workdir / "calls" / f"{step}.jsonl"


def _as_it_was_begun(config: ConfigDict, grpo: Path) -> ConfigDict:
    """A preset's newer default does not change the reward of a run that GRPO trained without it."""
    stored = step_record.read(grpo).get("settings")
    if not stored or "novelty.fold_scripts" in stored or not config.novelty.fold_scripts:
        return config
    logging.warning("%s is older than config.novelty.fold_scripts, which stays false.", grpo)
    return with_overrides(config, {"novelty.fold_scripts": False})
