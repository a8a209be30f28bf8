"""An agent and a verifier under one set of rules: all that gives a verdict."""

import dataclasses
import functools
import re
import zlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from ml_collections import ConfigDict

from sieve_jax.agent.episode import Episode
from sieve_jax.agent.model_policy import play_model
from sieve_jax.agent.protocol import Rules
from sieve_jax.agent.results import judge_episodes, with_verdicts
from sieve_jax.detector.calibration_file import Fit, decoding_of, read_fits
from sieve_jax.detector.caveats import caveats
from sieve_jax.detector.loader import (
    SCRATCH,
    ModelLoader,
    grew_from,
    knows_its_base,
    require,
    require_same_agent,
)
from sieve_jax.errors import UserError
from sieve_jax.evaluation.calibration import Calibration
from sieve_jax.evaluation.trail import Influence, Prediction, Read, trail_of, weigh
from sieve_jax.evidence.records import Example
from sieve_jax.models.hub import model_spec
from sieve_jax.models.model import Model
from sieve_jax.runs import step_record
from sieve_jax.runs.borrowing import where
from sieve_jax.runs.bundle import bundle_warnings
from sieve_jax.runs.graph import STEPS, settings_for

__all__ = ["Detector"]

_ROLES = "agent", "verifier"
_STREAM = 5  # Keeps these episodes' randomness apart from training's and evaluation's.
# More room changes nothing that a model was taught.
_TAUGHT = re.compile(r"prompts\.|protocol\.(?!context|reply_tokens)")


class Detector:
    """Its weights are those of `home`, a run or a bundle, but for the `borrowed` steps.

    With no home, a role that borrows nothing is the config's base model. Each loads when first used.
    """

    def __init__(
        self,
        config: ConfigDict,
        home: Path | None = None,
        borrowed: Mapping[str, Path] | None = None,
        loader: ModelLoader | None = None,
    ) -> None:
        self.config, self.home, self.borrowed = config, home, dict(borrowed or {})
        self.rules = Rules.from_config(config)
        self.loader = loader or ModelLoader(config, home, borrowed)
        self._models: dict[str, Model] = {}

    def folder(self, step: str) -> Path:
        return where(self.home, step, self.borrowed) if self.home else self.borrowed[step]

    @functools.cached_property
    def steps(self) -> dict[str, Path]:
        """The folders behind its verdicts. GRPO counts only on the agent that it grew from."""
        sft = (step for step in ("sft_verifier", "sft_agent") if self.home or step in self.borrowed)
        found = {step: self.folder(step) for step in sft}
        had_grpo = self.home and grew_from(found["sft_agent"], self.folder("grpo"))
        return found | ({"grpo": self.folder("grpo")} if had_grpo else {})

    def model(self, step: str) -> Model:
        """The model that a finished step holds."""
        if step not in self._models:
            folder, role = self.folder(step), STEPS[step].base_model
            self._models[step] = (
                self.loader.after_sft(role, folder)
                if role
                else self.loader.after_grpo(self.folder("sft_agent"), folder)
            )
        return self._models[step]

    @property
    def agent(self) -> Model:
        trained = [step for step in ("grpo", "sft_agent") if step in self.steps]
        return self.model(trained[0]) if trained else self.loader.base("agent")

    @property
    def verifier(self) -> Model:
        trained = "sft_verifier" in self.steps
        return self.model("sft_verifier") if trained else self.loader.base("verifier")

    @functools.cached_property
    def fits(self) -> list[Fit]:
        trained = all(map(step_record.is_finished, self.steps.values()))
        return read_fits(self.home, self.steps) if self.home and trained else []

    def calibration(self, constrained: bool) -> Calibration | None:
        """The one that was fitted to these weights under this decoding, if any was."""
        decoding = decoding_of(self.config, constrained)
        return next((fit.calibration for fit in self.fits if fit.decoding == decoding), None)

    def warnings(self, roles: Sequence[str] = _ROLES) -> tuple[str, ...]:
        of_bundle = bundle_warnings(self.home) if self.home else ()
        return *caveats(self.config, self.steps, roles), *of_bundle

    def check(self, roles: Sequence[str] = _ROLES) -> None:
        """Raises now what would otherwise show only when a model loads."""
        for role in roles:
            if (folder := self.steps.get(f"sft_{role}")) and knows_its_base(folder):
                continue
            if self.config[role].model == SCRATCH:
                raise UserError(
                    f"The {role} of this config has no weights until a run trains it. Train one "
                    "with `grpo`, and pass its folder as --run."
                )
            model_spec(self.config[role].model)
        self.check_steps(self.steps)

    def check_steps(self, steps: Iterable[str]) -> None:
        """Raises unless each is finished and whole, and was trained under this protocol."""
        for step in steps:
            require(folder := self.folder(step))
            stored, wanted = (
                step_record.finished_settings(folder),
                settings_for(step, self.config),
            )
            taught = {name: value for name, value in wanted.items() if _TAUGHT.match(name)}
            if stored and (found := step_record.changes(stored, taught)):
                advice = "Leave out --config, and those settings, to use the run's own."
                raise UserError("\n".join([f"{folder} was trained otherwise:", *found, advice]))
            if step == "grpo":
                require_same_agent(self.folder("sft_agent"), folder)

    def judge(self, examples: Sequence[Example], constrained: bool = True) -> list[Prediction]:
        """A verdict for each, with its trail. `constrained` allows only legal replies."""
        if not examples:
            return []
        seed, sampling = (self.config.seed, (self.config.eval.temperature, self.config.eval.top_p))
        # Keyed by the claim and not by its place, a row gets the trail that it would get alone.
        keys = ((seed, _STREAM, zlib.crc32(example.claim.encode())) for example in examples)
        episodes = [Episode(*pair, *sampling) for pair in zip(examples, keys, strict=True)]
        play_model([[each] for each in episodes], self.agent, self.rules, constrained, steady=True)
        # A batch's shape changes how its rows round, so each is verified in a batch of its own.
        runtime = ConfigDict({**self.config.runtime, "wave": 1})
        alone = dataclasses.replace(self.verifier, runtime=runtime)
        results = [judge_episodes([episode], alone, self.rules)[0] for episode in episodes]
        results = with_verdicts(results) if constrained else results
        scale, warnings, found = self.calibration(constrained), self.warnings(), []
        for episode, result in zip(episodes, results, strict=True):
            found.append(
                Prediction(
                    result.verdict and str(result.verdict),
                    result.p_fake,
                    result.stop_reason,
                    trail_of(episode.example, episode.package, episode.notes),
                    episode.example,
                    warnings=warnings,
                    cut_cells=result.cut_cells or 0,
                    p_fake_calibrated=float(scale(result.p_fake))
                    if scale and scale.helps
                    else None,
                )
            )
        return found

    def influence(self, example: Example, trail: Sequence[Read]) -> Influence:
        """It takes two more passes of the verifier for each read."""
        return weigh(example, trail, self.verifier, self.rules)
