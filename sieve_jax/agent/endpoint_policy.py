"""An endpoint's model as the agent or, given the teacher's prompt, as the teacher."""

from collections.abc import Callable, Mapping, Sequence
from concurrent import futures

from sieve_jax.agent.episode import Episode
from sieve_jax.agent.prompts import agent_prompt
from sieve_jax.agent.protocol import Rules
from sieve_jax.agent.rollout import Policy, play
from sieve_jax.endpoints.endpoint import Answer, Endpoint
from sieve_jax.endpoints.questions import Question

__all__ = ["play_endpoint"]


def play_endpoint(
    groups: Sequence[Sequence[Episode]],
    endpoint: Endpoint,
    rules: Rules,
    system: Callable[[Episode], str] | None = None,
) -> dict[Episode, str]:
    """Plays one group of episodes an example. Returns those that a failed call cut short, and why."""
    names = {
        episode: f"{episode.example.id}, rollout {number}"
        for group in groups
        for number, episode in enumerate(group, 1)
    }
    policy = _EndpointPolicy(endpoint, rules, system or (lambda _: agent_prompt(rules)), names)
    play(list(names), policy, rules)
    for episode in policy.failures:  # The STOP that ended it was not the model's.
        del episode.replies[-1], episode.notes[-1:]
    return policy.failures


class _EndpointPolicy(Policy):
    """Each episode goes on as soon as its own reply comes, so a slow call holds up no other."""

    def __init__(
        self,
        endpoint: Endpoint,
        rules: Rules,
        system: Callable[[Episode], str],
        names: Mapping[Episode, str],
    ) -> None:
        self.failures: dict[Episode, str] = {}
        self._endpoint, self._rules, self._system, self._names = endpoint, rules, system, names
        self._pending: dict[Episode, futures.Future[Answer]] = {}

    def reply(self, episodes: Sequence[Episode]) -> list[str | None]:
        for episode in episodes:
            if episode not in self._pending:
                self._pending[episode] = self._endpoint.ask(self._question(episode))
        futures.wait(self._pending.values(), return_when=futures.FIRST_COMPLETED)
        return [self._take(e) if self._pending[e].done() else None for e in episodes]

    def _question(self, episode: Episode) -> Question:
        chat = self._system(episode), tuple(episode.turns), tuple(episode.replies)
        return Question(self._names[episode], *chat, episode.temperature, episode.top_p)

    def _take(self, episode: Episode) -> str:
        answer = self._pending.pop(episode).result()
        if not answer.failure:
            return answer.text
        self.failures[episode] = answer.failure
        return episode.say(None, "none", self._rules)
