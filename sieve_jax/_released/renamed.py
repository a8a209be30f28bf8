"""Released functions whose parameters have new names, and constants that have a new form."""

import inspect
from collections.abc import Callable
from typing import Any

from sieve_jax.agent import prompts
from sieve_jax.agent.protocol import Rules
from sieve_jax.configs.base import paper_config
from sieve_jax.models import scoring
from sieve_jax.models.families import families
from sieve_jax.runs import conditions
from sieve_jax.stages import judge

__all__: list[str] = []


def _with_old_parameter(function: Callable[..., Any], old: str, new: str) -> Callable[..., Any]:
    def forward(*arguments: Any, **named: Any) -> Any:
        return function(*arguments, **{new if k == old else k: v for k, v in named.items()})

    now = inspect.signature(function)
    then = [p.replace(name=old) if p.name == new else p for p in now.parameters.values()]
    vars(forward)["__signature__"] = now.replace(parameters=then)
    return forward


policy_logits = _with_old_parameter(scoring.sampling_logits, "sayable", "allowed_tokens")
score = _with_old_parameter(scoring.score_tokens, "sayable", "allowed_tokens")
worth_judging = _with_old_parameter(judge.distinct_packages, "sifted", "selection")

_PAPERS_RULES = Rules.from_config(paper_config(""))
VERIFIER, JUDGE = prompts.verifier_prompt(_PAPERS_RULES), prompts.judge_prompt(_PAPERS_RULES)
FAMILIES = tuple(families())
CONDITIONS = {name: condition.steps for name, condition in conditions.CONDITIONS.items()}
