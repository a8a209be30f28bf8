"""The steps of a run, as one table. Running, borrowing, sweeping and estimating all read it."""

import dataclasses
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

from ml_collections import ConfigDict

from sieve_jax.configs.teaching import shaping_settings
from sieve_jax.runs import step_record, steps
from sieve_jax.stages.estimates import teacher_estimate

__all__ = ["EPISODES", "EXHAUSTIVE", "STEPS", "path_to", "settings_for"]


@dataclasses.dataclass(frozen=True)
class Step:
    make: Callable[..., None]  # Fills the step's folder. `steps.py` lists what it may ask for.
    settings: str  # The sections and fields of the config that it depends on.
    # The steps that it reads, under the names by which its record holds their digests.
    inputs: Mapping[str, tuple[str, ...]] = dataclasses.field(default_factory=dict)
    base_model: str = ""  # The section of the config that names the model which it fine-tunes.
    plays: str = ""  # The sections that name the trained models which it only runs.
    flag: str = ""  # The flag that borrows it from another run.
    # If it may cost money, what counts its calls. The section of its name says whom it calls.
    estimate: Callable[..., dict[str, Any]] | None = None
    user_code: Callable[[ConfigDict], dict[str, str]] | None = None  # Tries it, and gives digests.
    # A sweep's variant shares it unless its own settings change, or these. None: it never does.
    shared_unless: str | None = None
    for_eval: bool = False  # Only `eval` asks for it.

    @property
    def needs(self) -> list[str]:
        return [step for group in self.inputs.values() for step in group]


EXHAUSTIVE = "exhaustive_verifier"
EPISODES = (
    "seed env protocol prompts.agent prompts.channels prompts.memory prompts.compact prompts.notes"
)
_HINTS = "prompts.teacher prompts.hint_fake prompts.hint_real"
_VERIFIER = (
    "seed protocol.context protocol.frame_pixels prompts.verifier prompts.channels verifier "
    "sft_verifier"
)
STEPS = {
    "teacher": Step(
        steps.teacher,
        f"{EPISODES} {_HINTS}",
        flag="trajectories",
        estimate=teacher_estimate,
        shared_unless=f"data prep teacher {_HINTS}",
    ),
    "sft_agent": Step(
        steps.sft_agent,
        f"{EPISODES} agent sft_agent",
        {"trajectories": ("teacher",)},
        base_model="agent",
        flag="agent",
        shared_unless=f"data prep teacher {_HINTS}",
    ),
    "agent_rollouts": Step(
        steps.agent_rollouts,
        f"{EPISODES} eval.temperature eval.top_p sft_verifier.agent_rollouts",
        {"agent": ("sft_agent",)},
        plays="agent",
    ),
    "judge": Step(
        steps.judge,
        "prompts.judge prompts.channels",
        {"packages": ("teacher", "agent_rollouts")},
        estimate=steps.judge_calls,
    ),
    "sft_verifier": Step(
        steps.sft_verifier,
        _VERIFIER,
        {"packages": ("judge",)},
        base_model="verifier",
        flag="verifier",
        shared_unless="judge prompts.judge",
    ),
    "grpo": Step(
        steps.grpo,
        f"{EPISODES} prompts.verifier agent.lora reward novelty grpo",
        {"agent": ("sft_agent",), "verifier": ("sft_verifier",)},
        plays="agent verifier",
        user_code=steps.grpo_code,
    ),
    EXHAUSTIVE: Step(
        steps.exhaustive_verifier, f"{_VERIFIER} env.images", base_model="verifier", for_eval=True
    ),
}


def settings_for(step: str, config: ConfigDict) -> dict[str, Any]:
    """The values in `config` that a step depends on, by dotted name."""
    of_player = shaping_settings(config, step) if STEPS[step].estimate else ""
    return step_record.select(config, f"{STEPS[step].settings} {of_player}")


def path_to(step: str, given: Collection[str] = ()) -> list[str]:
    """`step` and all that it needs, in the order that they run. A `given` step needs nothing."""
    needs = [] if step in given else STEPS[step].needs
    return [*dict.fromkeys(earlier for need in needs for earlier in path_to(need, given)), step]


def call(function: Callable[..., Any], **offered: Any) -> Any:
    """Calls one of the table's functions with the arguments that its signature asks for."""
    return function(**{name: offered[name] for name in inspect.signature(function).parameters})
