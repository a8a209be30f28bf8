"""Hours a step, modelled from typical episodes and a card's data sheet. None is a measurement."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from ml_collections import ConfigDict

from sieve_jax.agent.prompts import agent_prompt
from sieve_jax.agent.protocol import Rules
from sieve_jax.agent.typical import calls_of, typical_episodes
from sieve_jax.diagnostics.cards import Card
from sieve_jax.endpoints.budget import spread
from sieve_jax.endpoints.questions import estimated_tokens
from sieve_jax.evidence.records import Example
from sieve_jax.memory.budget import Demand
from sieve_jax.memory.footprint import weight_bytes
from sieve_jax.models.lora import adapter_shapes
from sieve_jax.sampling.cache import cache_bytes_a_token
from sieve_jax.stages.judge import judge_question

# The shares of a card's peak that are reached, as in benchmarks/engine/seconds.py.
_PRODUCTS, _ATTENTION, _BANDWIDTH = 0.55, 0.4, 0.75
_PASSES_A_TOKEN, _PADDING = 0.6, 1.2  # About what benchmarks/gpu.py counts.
_BUSY = 0.5  # The share of a wave's rollouts that are replying, in an average pass.
_HOST_SECONDS_A_TURN = 2e-3


class Typical(NamedTuple):
    """An episode's means."""

    tokens: float
    first_turn: float
    replied: float  # Tokens.
    turns: float
    package: float  # The tokens that the verifier or the judge is shown.

    @classmethod
    def of(cls, examples: Sequence[Example], config: ConfigDict) -> "Typical":
        rules, rows = Rules.from_config(config), []
        for episode in typical_episodes([examples[i] for i in spread(len(examples), 8)], rules):
            calls = calls_of([episode], lambda _: agent_prompt(rules))
            package = judge_question(episode.example, episode.package, rules)
            first, last, shown = (
                min(question.estimated_tokens(), rules.context)
                for question in (calls[0][0], calls[-1][0], package)
            )
            rows.append(
                (last, first, sum(map(estimated_tokens, episode.replies)), len(calls), shown)
            )
        return cls(*np.mean(rows, axis=0).tolist())


def modelled_hours(
    demand: Demand, step: str, runtime: ConfigDict, card: Card, examples: int, typical: Typical
) -> float:
    """For so many training examples, if every episode is kept."""
    config, pace = demand.config, _Pace(demand, runtime, card, typical)
    taught = examples * len(config.teacher.temperatures)
    played = examples * config.sft_verifier.agent_rollouts
    if step == "teacher":
        seconds = taught * pace.rollout("teacher", len(config.teacher.temperatures))
    elif step == "sft_agent":
        seconds = config.sft_agent.epochs * taught * pace.gradient("agent", typical.tokens)
    elif step == "agent_rollouts":
        seconds = played * pace.rollout("agent", config.sft_verifier.agent_rollouts)
    elif step == "judge":
        seconds = (taught + played) * pace.forward("judge", typical.package)
    elif step == "sft_verifier":
        each = config.sft_verifier.epochs * pace.gradient("verifier", typical.package)
        seconds = (taught + played) * each
    else:
        grpo, verdict = config.grpo, pace.forward("verifier", typical.package)
        each = pace.rollout("agent", grpo.group) + verdict + pace.gradient("agent", typical.tokens)
        seconds = grpo.steps * grpo.examples * grpo.group * each
    return seconds / 3600


class _Pace(NamedTuple):
    """The seconds that one more piece of work adds, on all of the devices together."""

    demand: Demand
    runtime: Any
    card: Card
    typical: Typical

    def forward(self, role: str, tokens: float, products: float = 1, attends: float = 1) -> float:
        spec = self.demand.spec(role).decoder
        dense = 2 * sum(map(math.prod, adapter_shapes(spec).values()))
        attention = 2 * tokens * len(spec.attention_layers) * spec.heads * spec.head_size
        work = products * dense / _PRODUCTS + attends * attention / _ATTENTION
        return _PADDING * tokens * work / self.card.flops / self.demand.devices.number

    def gradient(self, role: str, tokens: float) -> float:
        """A frozen layer's backward pass has one product for each of its forward's."""
        again = tokens > self.demand.batch_sizes(role, self.runtime, backward=True)[0]
        return self.forward(role, tokens, 2 + again / 2, 3.5 + again / 2)

    def rollout(self, role: str, group: int) -> float:
        """Prompts are bound by arithmetic, and replies by reading the weights and the cache."""
        typical, spec, size = self.typical, self.demand.spec(role), self.demand.size(role)
        prefill = self.forward(role, typical.tokens - typical.first_turn * (1 - 1 / group))
        together = max(
            1, _BUSY * min(self.runtime.wave, self.runtime.cache_tokens / typical.tokens)
        )
        keys = (
            (typical.first_turn + typical.tokens) / 2 * cache_bytes_a_token(spec.decoder, size, 1)
        )
        read = _PASSES_A_TOKEN * typical.replied * (weight_bytes(spec, size, 1) / together + keys)
        bandwidth = _BANDWIDTH * self.card.bandwidth * self.demand.devices.number
        return prefill + read / bandwidth + _HOST_SECONDS_A_TURN * typical.turns
