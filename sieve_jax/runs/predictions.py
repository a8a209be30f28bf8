"""Each condition's predictions on one split. They are kept, and replayed only if an input changed."""

import functools
import hashlib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from absl import logging

from sieve_jax import files, user_code
from sieve_jax.agent import results
from sieve_jax.agent.protocol import Rules
from sieve_jax.agent.results import Result
from sieve_jax.agent.verifier import verify
from sieve_jax.configs.load import old_behaviour
from sieve_jax.endpoints.endpoint import check_endpoint
from sieve_jax.errors import UserError, unknown
from sieve_jax.evaluation import analyses
from sieve_jax.evaluation.stored import is_policy, predictions_file
from sieve_jax.evaluation.user_policy import try_policy
from sieve_jax.evidence.records import SPLITS, Label
from sieve_jax.models.model import Model
from sieve_jax.models.peft_format import is_peft_adapter
from sieve_jax.parallel import hosts
from sieve_jax.runs import step_record
from sieve_jax.runs.borrowing import locate
from sieve_jax.runs.conditions import CONDITIONS, condition
from sieve_jax.runs.graph import EPISODES, EXHAUSTIVE, STEPS, settings_for
from sieve_jax.runs.loader import SCRATCH, grew_from, require, require_same_agent
from sieve_jax.runs.run import Run
from sieve_jax.training import checkpoints

__all__ = ["Predictions", "checked_labels"]

_FORMAT = 1
_SETTINGS = f"{EPISODES} prompts.verifier novelty eval.temperature eval.top_p"


class Predictions:
    """Plays or reads a condition's results. `models_from` is another run, which is only read."""

    def __init__(self, run: Run, split: str, models_from: Path | None = None) -> None:
        self.run, self.split, self.models_from = run, split, models_from
        self.directory = run.workdir / "eval" / split
        self._models: dict[str, Model] = {}

    def folder(self, step: str) -> Path:
        """Where a trained step is. --agent and --verifier outrank --run."""
        if not self.models_from or vars(self.run.sources).get(STEPS[step].flag):
            return self.run.folder(step)
        theirs = locate(self.models_from, step)
        ours = step == EXHAUSTIVE and not step_record.is_done(theirs)
        return self.run.folder(step) if ours else theirs

    @property
    def agent(self) -> str:
        """The condition of the most trained agent."""
        return "grpo" if grew_from(self.folder("sft_agent"), self.folder("grpo")) else "sft"

    @property
    def detector(self) -> dict[str, Path]:
        """The folders of that agent and the verifier."""
        return {step: self.folder(step) for step in CONDITIONS[self.agent].steps}

    def check(self, name: str) -> None:
        """Raises unless the condition has its models, trained under this protocol."""
        if role := condition(name).endpoint(self.run.config):
            check_endpoint(role, self.run.config[role])
        if is_policy(name):
            try_policy(name, self.run.evidence.split(self.split), self.run.rules)
        for step in condition(name).steps:
            folder = self.folder(step)
            if (is_peft_adapter(folder) or step == EXHAUSTIVE) and not step_record.is_done(folder):
                continue
            best = (name, step) == ("grpo_best", "grpo")
            saved = step_record.finished(folder) / ("best" if best else "checkpoints")
            has_weights = step_record.is_exported(folder) and not best
            if step_record.is_done(folder) and not (has_weights or _has_checkpoint(saved)):
                raise UserError(
                    f"The condition `{name}` needs a checkpoint in {saved}: none is there."
                )
            require(folder)
            wanted = settings_for(step, self.run.config)
            protocol = {k: v for k, v in wanted.items() if k.startswith(("protocol.", "prompts."))}
            step_record.refuse_changes(folder, protocol)
            if step == "grpo":
                require_same_agent(self.folder("sft_agent"), folder)

    def kept(self, also: Iterable[str] = ()) -> list[str]:
        """The conditions whose predictions stand: the table's, earlier policies, and of `also`."""
        earlier = self.directory / "metrics.json"
        names = [*CONDITIONS, *(files.read_json(earlier) if earlier.exists() else ()), *also]
        found = []
        for name in dict.fromkeys(names):
            try:
                found += [name] if self.is_kept(name) else []
            except UserError as error:
                if is_policy(name):
                    logging.warning("%s Name it again to have its row back.", error)
        return found

    def is_kept(self, name: str, suffix: str = "") -> bool:
        return self._is_current(name + suffix, self._inputs(name))

    def forget(self, name: str) -> None:
        hosts.on_lead(lambda: self._paths(name)[1].unlink(missing_ok=True))

    def of(self, name: str, rules: Rules | None = None) -> list[Result]:
        """A condition's results, under the run's rules or under a lower budget of reads."""
        rules = rules or self.run.rules
        file = name if rules == self.run.rules else f"{name}_budget_{rules.limits.reads}"

        def make(path: Path) -> None:
            examples, config = self.run.evidence.split(self.split), self.run.config
            played = condition(name).play(self, examples, rules, config)
            hosts.on_lead(lambda: results.write_results(path, played))

        return results.read_results(self._kept(file, self._inputs(name), make))

    def right_after_each_read(self, name: str) -> list[list[bool]]:
        def make(path: Path) -> None:
            judge = functools.partial(verify, self.model("sft_verifier"), rules=self.run.rules)
            examples, played = self.run.evidence.split(self.split), self.of(name)
            rows = analyses.right_after_each_read(judge, examples, self.of("claim_only"), played)
            hosts.on_lead(lambda: files.write_rows(path, rows, _FORMAT))

        path = self._kept(f"{name}_correction", self._inputs(name), make)
        return [row["right"] for row in files.read_rows(path, _FORMAT)]

    def _kept(self, file: str, inputs: dict[str, Any], make: Callable[[Path], None]) -> Path:
        path, record = self._paths(file)
        if not self._is_current(file, inputs):
            self.forget(file)
            make(path)
            hosts.on_lead(
                lambda: files.write_json(record, inputs | {"checksum": files.checksum(path)})
            )
        return path

    def _is_current(self, file: str, inputs: dict[str, Any]) -> bool:
        path, record = self._paths(file)
        stored = files.read_json(record) if path.exists() and record.exists() else {}
        checksum = stored.pop("checksum", None)
        newer = {k: v for k, v in old_behaviour().items() if stored and k in inputs}
        return all(hosts.gather(newer | stored == inputs and self._is_whole(path, checksum)))

    def _is_whole(self, path: Path, checksum: str | None) -> bool:
        if checksum:
            return files.checksum(path) == checksum
        # The first release stored none. Predictions have a line an example; the rest is redone.
        return path.read_bytes().count(b"\n") == len(self.run.evidence.split(self.split))

    def _paths(self, file: str) -> tuple[Path, Path]:
        path = predictions_file(self.directory, file)
        return path, self.directory / "inputs" / f"{path.stem}.json"

    def _inputs(self, name: str) -> dict[str, Any]:
        row = condition(name)
        steps = [*row.steps, *(condition(self.agent).steps if row.follows_agent else ())]
        folders = {step: self.folder(step) for step in steps}
        # An adapter's folder does not say which base model it is put on.
        more = " agent verifier" if any(map(is_peft_adapter, folders.values())) else ""
        if role := row.asks(self.run.config):
            shaping = "model", "dtype", "reasoning_effort", "reply_tokens", "extra_body"
            if role == "verifier" and self.run.config.verifier.model == SCRATCH:
                folders["sft_verifier"] = self.folder("sft_verifier")
            more += "".join(f" {role}.{field}" for field in shaping)
        return {
            "format": _FORMAT,
            "evidence": self.run.evidence.fingerprint,
            **({"policy": user_code.digest(name, "policy")} if is_policy(name) else {}),
            **{step: _state_of(step_record.finished(folder)) for step, folder in folders.items()},
            **step_record.select(self.run.config, _SETTINGS + more),
        }

    def model(self, step: str) -> Model:
        """The model that a finished SFT step holds."""
        if step not in self._models:
            self._models[step] = self.run.models.after_sft(
                STEPS[step].base_model, self.folder(step)
            )
        return self._models[step]


def _has_checkpoint(folder: Path) -> bool:
    return checkpoints.latest_step(folder) is not None


def _state_of(folder: Path) -> str:
    """Changes when a step's weights do, without reading them."""
    patterns = "step.json", "adapter_*", "checkpoints/**/*", "best/**/*"
    paths = sorted(path for pattern in patterns for path in folder.glob(pattern) if path.is_file())
    listing = [(str(p.relative_to(folder)), p.stat().st_size, p.stat().st_mtime) for p in paths]
    return hashlib.sha256(repr(listing).encode()).hexdigest()[:16]


def checked_labels(run: Run, split: str) -> Sequence[Label | None]:
    """The labels of a split that can be scored."""
    if split not in SPLITS:
        raise unknown("split", split, SPLITS)
    labels = run.evidence.labels(split)
    if not labels:
        failed = run.evidence.missing(split)
        why = f" All {failed} of its examples lack a usable video." if failed else ""
        others = ", ".join(run.evidence.splits) or "none"
        raise UserError(
            f"The `{split}` split of {run.evidence.directory} is empty.{why} Splits there: {others}."
        )
    if None in labels:
        name = run.evidence.ids(split)[labels.index(None)]
        raise UserError(f"The example {name!r} has no label, so `{split}` cannot be scored.")
    return labels
