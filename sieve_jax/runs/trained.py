"""The models that give a verdict, and what whoever reads it should know about them."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from sieve_jax.configs.load import old_behaviour
from sieve_jax.errors import UserError
from sieve_jax.evidence.records import EXTRACTORS
from sieve_jax.models.hub import model_spec
from sieve_jax.models.model import Model
from sieve_jax.runs import step_record
from sieve_jax.runs.graph import settings_for
from sieve_jax.runs.loader import SCRATCH, ModelLoader, knows_its_base, require

__all__ = ["Trained", "extractors_of"]

_ROLES = ("agent", "verifier")
# More room changes nothing that a model was taught.
_MAY_DIFFER = ("protocol.context", "protocol.reply_tokens")


def extractors_of(settings: Mapping[str, Any]) -> int | None:
    """The version that made a step's records; None unless `prepare` made them."""
    prepared = "input.evidence.inputs" in settings and not settings.get("input.evidence.generated")
    return settings.get("input.evidence.extractors", 1) if prepared else None


class Trained:
    """Loads each model when it is first used. A role without a folder keeps its base model."""

    def __init__(self, config: ConfigDict, folders: dict[str, Path]) -> None:
        """`folders` has finished steps or PEFT adapters, under the names of the steps."""
        self._config, self._folders, self._loader = config, folders, ModelLoader(config)
        self._settings = {
            step: step_record.settings_of(folder) if step_record.is_done(folder) else {}
            for step, folder in folders.items()
        }

    def check(self, roles: tuple[str, ...] = _ROLES) -> None:
        """Raises now what would otherwise show only after the videos were prepared."""
        for role in roles:
            name = self._config[role].model
            folder = self._folders.get(f"sft_{role}")
            if folder and knows_its_base(folder):
                continue
            if name == SCRATCH:
                raise UserError(
                    f"The {role} of this config has no weights until a run trains it. Train one "
                    "with `grpo`, and pass its folder as --run."
                )
            model_spec(name)
        for step, own in self._settings.items():
            require(self._folders[step])
            stored = old_behaviour() | own
            for name, value in settings_for(step, self._config).items() if own else ():
                if (
                    name.startswith(("protocol.", "prompts."))
                    and name not in _MAY_DIFFER
                    and stored[name] != value
                ):
                    raise UserError(
                        f"{self._folders[step]} was trained with config.{name}={stored[name]!s:.60}, "
                        f"and this config has {value!s:.60}. Leave out --config to use the run's own."
                    )

    def warnings(self, roles: tuple[str, ...] = _ROLES) -> tuple[str, ...]:
        found, bases = [], {role: Path(self._config[role].model).expanduser() for role in roles}
        exported = {
            r: step_record.settings_of(b) for r, b in bases.items() if step_record.is_exported(b)
        }
        records = [*self._settings.values(), *exported.values()]
        if untrained := [r for r in roles if f"sft_{r}" not in self._folders and r not in exported]:
            verb = "is" if len(untrained) == 1 else "are"
            found.append(
                f"The {' and the '.join(untrained)} {verb} untrained for this task, so the verdict "
                "means little. Pass a trained run as --run."
            )
        if any(stored.get("input.evidence.generated") for stored in records):
            found.append(
                "This run was trained on generated data, so its verdicts say nothing about real "
                "videos."
            )
        if any(extractors_of(stored) not in (None, EXTRACTORS) for stored in records):
            found.append(
                "This run was trained on cells from an earlier release's extractors, which read "
                "some videos otherwise."
            )
        had_grpo = any("grpo.steps" in stored for stored in records)
        if "agent" in roles and self._settings.get("sft_agent") and not had_grpo:
            found.append("This agent has had supervised training only, without GRPO.")
        return tuple(found)

    @functools.cached_property
    def agent(self) -> Model:
        if "grpo" in self._folders:
            return self._loader.after_grpo(self._folders["sft_agent"], self._folders["grpo"])
        return self._after_sft("agent")

    @functools.cached_property
    def verifier(self) -> Model:
        return self._after_sft("verifier")

    def _after_sft(self, role: str) -> Model:
        folder = self._folders.get(f"sft_{role}")
        return self._loader.after_sft(role, folder) if folder else self._loader.base(role)
