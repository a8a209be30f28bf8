"""One of our models as the agent."""

import functools
import re
from collections.abc import Callable, Sequence

import numpy as np
from jax.sharding import Mesh

from sieve_jax.agent import protocol
from sieve_jax.agent.episode import Episode
from sieve_jax.agent.prompts import agent_prompt
from sieve_jax.agent.protocol import Rules
from sieve_jax.agent.rollout import Policy, play
from sieve_jax.agent.transcript import Transcript
from sieve_jax.models.chat import Chat, Message
from sieve_jax.models.model import Model
from sieve_jax.parallel import sharding
from sieve_jax.sampling.drafts import GAP, NOTHING, START
from sieve_jax.sampling.grammar import Grammar
from sieve_jax.sampling.sampler import Sampler
from sieve_jax.sampling.scheduler import Request

__all__ = ["play_model"]

_TOGETHER = 2


class ModelPolicy(Policy):
    """Samples on one replica. Under `constrained`, every reply is well formed and legal."""

    def __init__(
        self,
        model: Model,
        replica: Mesh,
        rules: Rules,
        constrained: bool = False,
        system: Callable[[Episode], str] | None = None,
        steady: bool = False,
    ) -> None:
        self._chat, self._rules, self._constrained = model.chat, rules, constrained
        prompt = agent_prompt(rules)
        self._system = system or (lambda _: prompt)
        self._context = model.context(rules.context)
        self._asked: dict[Episode, Request] = {}  # Until each is answered.
        self.sampler = Sampler(model, replica, self._context, rules.reply_tokens, steady)

    def accept(self, episode: Episode, turn: Message) -> bool:
        episode.transcript = episode.transcript or Transcript()
        room = self._context - self._rules.reply_tokens
        return episode.transcript.add_turn(self._chat, self._system(episode), turn, room)

    def reply(self, episodes: Sequence[Episode]) -> list[str | None]:
        texts: list[str | None] = []
        self._asked |= {e: self._request(e) for e in episodes if e not in self._asked}
        replies = self.sampler.reply([self._asked[episode] for episode in episodes])
        for episode, reply in zip(episodes, replies, strict=True):
            if reply is None or episode.transcript is None:
                texts.append(None)
                continue
            del self._asked[episode]
            episode.transcript.add_reply(*reply)
            # A reply that was cut off has not ended its turn, so no turn can follow it.
            cut_off = reply.ids[-1] != self._chat.end_of_turn
            texts.append(self._chat.decode(reply.ids) + ("…" if cut_off else ""))
        return texts

    def release(self, episode: Episode) -> None:
        self.sampler.release(episode)

    def _request(self, episode: Episode) -> Request:
        assert episode.transcript is not None
        last = episode.last_read
        grammar = reply_grammar(self._chat, episode, self._rules) if self._constrained else None
        template = _reply_template(
            self._chat, last.slot + 1 if last and self._rules.notes else None
        )
        randomness = episode.seed, episode.temperature, episode.top_p
        opening = _token_count(self._chat, self._system(episode))
        return Request(episode, episode.transcript.tokens, *randomness, grammar, template, opening)


@functools.lru_cache(maxsize=16)
def _token_count(chat: Chat, system: str) -> int:
    return len(chat.encode(system.strip()))


@functools.lru_cache(maxsize=256)
def _reply_template(chat: Chat, noted_slot: int | None) -> tuple[int, ...]:
    """The protocol's fixed tags, for the sampler to draft. The note and the read are gaps."""

    def encode(action: str) -> list[int]:
        note = f"{protocol.NOTE_OPEN.format(slot=noted_slot)}{{note}}{protocol.NOTE_CLOSE}"
        fixed = re.split(r"\{\w+\}", chat.reply_lead + note * bool(noted_slot) + action)
        return [*(i for text in fixed for i in (GAP, *chat.encode(text))), chat.end_of_turn][1:]

    read, stop = encode(protocol.READ), encode(protocol.STOP)
    # Until the two part, a read is the better guess.
    parting = next(at for at, (a, b) in enumerate(zip(read, stop, strict=False)) if a != b)
    return START, *read, NOTHING, *stop[parting:]


def reply_grammar(chat: Chat, episode: Episode, rules: Rules) -> Grammar:
    """The well-formed replies that make a legal read or, once there is some evidence, stop."""
    last = episode.last_read
    # An untrained agent mostly stops at once, and no verifier is trained on an empty package.
    stop = [None] if last or not episode.legal else []
    actions = [protocol.format_action(read, episode.evidence) for read in (*stop, *episode.legal)]
    if last is None or not rules.notes:
        return Grammar((), [chat.reply(action) for action in actions])
    head = chat.encode(chat.reply_lead + protocol.NOTE_OPEN.format(slot=last.slot + 1))
    tails = [[*chat.encode(protocol.NOTE_CLOSE + a), chat.end_of_turn] for a in actions]
    return Grammar(head, tails)


def play_model(
    groups: Sequence[Sequence[Episode]],
    model: Model,
    rules: Rules,
    constrained: bool = False,
    system: Callable[[Episode], str] | None = None,
    steady: bool = False,
) -> None:
    """Plays on all of this process's devices. If `steady`, no episode rounds by its neighbours."""

    def work(replica: Mesh, episodes: list[Episode]) -> None:
        play(episodes, ModelPolicy(model, replica, rules, constrained, system, steady), rules)

    sharding.map_replicas(work, spread(groups, len(sharding.replicas(model.mesh))), model.mesh)


def spread(groups: Sequence[Sequence[Episode]], replicas: int) -> list[list[Episode]]:
    """Each replica's episodes; none for a replica that has none.

    Nobody knows how long an episode will be, but those of one example tend to be alike. So a group
    is dealt to as many replicas as it can be, in pairs that share their first turn.
    """
    shares, rng = [list[Episode]() for _ in range(replicas)], np.random.default_rng(0)
    for group in groups:
        size, order = max(_TOGETHER, -(-len(group) // replicas)), rng.permutation(len(group))
        takers = sorted(rng.permutation(replicas), key=lambda replica: len(shares[replica]))
        for replica, at in zip(takers, range(0, len(group), size), strict=False):
            shares[replica] += [group[i] for i in sorted(order[at : at + size])]
    return [share for share in shares if share]
