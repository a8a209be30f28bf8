"""Makes logged results into episodes again, with every turn that was shown."""

from collections.abc import Mapping, Sequence

import numpy as np

from sieve_jax import env
from sieve_jax.agent.episode import Episode
from sieve_jax.agent.protocol import Rules
from sieve_jax.agent.results import Result
from sieve_jax.agent.rollout import Policy, play
from sieve_jax.errors import UserError
from sieve_jax.evidence.records import Address, Example
from sieve_jax.models.chat import Message

__all__ = ["rebuild"]


def rebuild(
    results: Sequence[Result], examples: Mapping[str, Example], rules: Rules
) -> list[Episode]:
    """`examples` are by id. A log without replies has them made from its reads and notes.

    Of those, a last reply that was invalid is unknown, and is left out.
    """
    logged = {Episode(examples[result.id]): result for result in results}
    play(list(logged), _Logged(logged, rules), rules)
    for episode, result in logged.items():
        reads = [[a.slot + 1, episode.evidence.channels[a.channel]] for a in episode.package]
        if reads != result.reads:
            raise UserError(
                f"The logged reads of {result.id!r} do not fit its record and settings."
            )
        if len(episode.replies) > _count_replies(result):
            episode.replies.pop()
        episode.notes = result.notes
        episode.ending = env.Ending[result.stop_reason.replace("call_failed", "stop").upper()]
        episode.stats = env.EpisodeStats(**{k: np.asarray(v) for k, v in result.stats.items()})
    return list(logged)


def _count_replies(result: Result) -> int:
    made = len(result.reads) + (result.stop_reason == "stop")
    return made if result.replies is None else len(result.replies)


class _Logged(Policy):
    def __init__(self, logged: Mapping[Episode, Result], rules: Rules) -> None:
        self._logged, self._rules = logged, rules

    def accept(self, episode: Episode, turn: Message) -> bool:
        result = self._logged[episode]
        shown = len(result.reads) + 1 if result.replies is None else len(result.replies)
        return result.stop_reason != "overflow" or len(episode.turns) < shown

    def reply(self, episodes: Sequence[Episode]) -> list[str]:
        return [self._reply(episode, self._logged[episode]) for episode in episodes]

    def _reply(self, episode: Episode, result: Result) -> str:
        turn, channels = len(episode.replies), episode.evidence.channels
        if turn >= _count_replies(result):
            return ""
        if result.replies is not None:
            return result.replies[turn]
        reads = [Address(s - 1, channels.index(c)) for s, c in result.reads if c in channels]
        return episode.say(
            [*reads, None][min(turn, len(reads))], ["", *result.notes][turn], self._rules
        )
