"""A policy of the user's, which `eval` names as `file.py:function`."""

from collections.abc import Sequence

from ml_collections import ConfigDict

from sieve_jax import user_code
from sieve_jax.agent.episode import Episode
from sieve_jax.agent.protocol import Rules
from sieve_jax.agent.results import Result, judge_episodes
from sieve_jax.agent.rollout import FunctionPolicy, play
from sieve_jax.evaluation.conditions import run_episodes
from sieve_jax.evidence.records import Address, Example
from sieve_jax.models.model import Model

__all__ = ["run_policy", "try_policy"]

_ADVICE = "A policy takes an Episode, and gives an Address to read, None to stop, or a whole reply."


def play_policy(name: str, episodes: Sequence[Episode], rules: Rules) -> None:
    policy = user_code.load(name, "policy")
    choose = policy.answer if isinstance(policy, FunctionPolicy) else policy

    def answer(episode: Episode) -> str:
        with user_code.blamed(
            f"The policy {name}, on the example {episode.example.id!r},", _ADVICE
        ):
            choice = choose(episode)
            if isinstance(choice, str):
                return choice
            return episode.say(None if choice is None else Address(*choice), "none", rules)

    play(episodes, FunctionPolicy(answer), rules)


def try_policy(name: str, examples: Sequence[Example], rules: Rules) -> None:
    play_policy(name, [Episode(example) for example in examples[:3]], rules)


def run_policy(
    name: str, verifier: Model, examples: Sequence[Example], rules: Rules, config: ConfigDict
) -> list[Result]:
    def finish(episodes: list[Episode]) -> list[Result]:
        play_policy(name, episodes, rules)
        return judge_episodes(episodes, verifier, rules)

    return run_episodes(finish, examples, config, name)
