"""The conditions that `eval` compares, as one table. A new one is a row, and its function."""

import collections
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from sieve_jax.agent.results import Result
from sieve_jax.errors import unknown
from sieve_jax.evaluation import conditions
from sieve_jax.evaluation.endpoint_agent import run_endpoint_agent
from sieve_jax.evaluation.stored import is_policy
from sieve_jax.evaluation.user_policy import run_policy
from sieve_jax.evaluation.zero_shot import zero_shot_at_endpoint, zero_shot_locally
from sieve_jax.evidence.records import Label
from sieve_jax.runs import step_record
from sieve_jax.runs.graph import EXHAUSTIVE
from sieve_jax.runs.loader import SCRATCH

__all__ = ["CONDITIONS", "condition"]


class Condition(NamedTuple):
    # (the split's `Predictions`, examples, rules, config) -> a result for each example.
    play: Callable[..., list[Result]]
    steps: tuple[str, ...] = ()  # The trained steps that it needs.
    follows_agent: bool = False  # It depends on what the most trained agent did.
    # The section of a config whose model it asks, beside those of its steps.
    asks: Callable[[ConfigDict], str] = lambda config: ""

    def endpoint(self, config: ConfigDict) -> str:
        """That section, if its model is at an endpoint."""
        return role if (role := self.asks(config)) in ("teacher", "judge") else ""


def condition(name: str) -> Condition:
    """A row of the table or, for `file.py:function`, that of a user's policy."""
    if is_policy(name):
        return Condition(functools.partial(_policy, name), ("sft_verifier",))
    if name not in CONDITIONS:
        raise unknown("condition", name, CONDITIONS)
    return CONDITIONS[name]


def _policy(name: str, on: Any, *setting: Any) -> list[Result]:
    return run_policy(name, on.model("sft_verifier"), *setting)


def _zero_shot(on: Any, *setting: Any) -> list[Result]:
    if on.run.config.eval.zero_shot != "verifier":
        return zero_shot_at_endpoint(on.run.workdir / "calls", *setting)
    # A model from scratch has no weights but those that its stage began with.
    stage = on.folder("sft_verifier")
    from_scratch = on.run.config.verifier.model == SCRATCH and step_record.is_done(stage)
    return zero_shot_locally(
        on.run.models.base("verifier", stage if from_scratch else None), *setting
    )


def _majority(on: Any, *setting: Any) -> list[Result]:
    counts = collections.Counter(on.run.evidence.labels(on.split))
    return conditions.run_constant(max(Label, key=counts.__getitem__), *setting)


def _claim_only(on: Any, *setting: Any) -> list[Result]:
    return conditions.run_random({}, on.model("sft_verifier"), *setting)


def _evidence_only(on: Any, *setting: Any) -> list[Result]:
    return conditions.run_evidence_only(on.of(on.agent), on.model("sft_verifier"), *setting)


def _random(on: Any, *setting: Any) -> list[Result]:
    sizes = {result.id: result.stats["reads"] for result in on.of(on.agent)}
    return conditions.run_random(sizes, on.model("sft_verifier"), *setting)


def _exhaustive(on: Any, *setting: Any) -> list[Result]:
    return conditions.run_exhaustive(on.model(EXHAUSTIVE), *setting)


def _base_agent(on: Any, *setting: Any) -> list[Result]:
    agent = on.run.models.base("agent", on.folder("sft_agent"))
    return conditions.run_agent(agent, on.model("sft_verifier"), *setting)


def _endpoint(on: Any, *setting: Any) -> list[Result]:
    return run_endpoint_agent(on.run.workdir / "calls", on.model("sft_verifier"), *setting)


def _sft(on: Any, *setting: Any) -> list[Result]:
    return conditions.run_agent(on.model("sft_agent"), on.model("sft_verifier"), *setting)


def _grpo(on: Any, *setting: Any, best: bool = False) -> list[Result]:
    agent = on.run.models.after_grpo(on.folder("sft_agent"), on.folder("grpo"), best)
    return conditions.run_agent(agent, on.model("sft_verifier"), *setting)


_BOTH = "sft_verifier", "sft_agent"
CONDITIONS = {
    "majority": Condition(_majority),
    "zero_shot": Condition(_zero_shot, asks=lambda config: config.eval.zero_shot),
    "claim_only": Condition(_claim_only, ("sft_verifier",)),
    "evidence_only": Condition(_evidence_only, _BOTH, follows_agent=True),
    "random": Condition(_random, _BOTH, follows_agent=True),
    "exhaustive": Condition(_exhaustive, (EXHAUSTIVE,)),
    "base_agent": Condition(_base_agent, _BOTH),
    "endpoint": Condition(_endpoint, ("sft_verifier",), asks=lambda config: "teacher"),
    "sft": Condition(_sft, _BOTH),
    "grpo": Condition(_grpo, (*_BOTH, "grpo")),
    "grpo_best": Condition(functools.partial(_grpo, best=True), (*_BOTH, "grpo")),
}
