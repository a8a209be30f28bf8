"""Decides which rollouts play in the next wave, and which pages of the cache each one has."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from sieve_jax.models.chat import Tokens
from sieve_jax.sampling.cache import SCRAP_PAGE
from sieve_jax.sampling.grammar import Grammar
from sieve_jax.sampling.states import SCRAP_SLOT

__all__ = ["Request"]


@dataclasses.dataclass(frozen=True, eq=False)
class Request:
    rollout: Hashable  # Its later requests must extend this one's prompt and reply.
    prompt: Tokens
    seed: tuple[int, ...]  # All the randomness of the rollout, whatever shares its batch.
    temperature: float = 1.0
    top_p: float = 1.0
    grammar: Grammar | None = None  # For all of a call's requests, or for none.
    template: Sequence[int] = ()  # What to draft from. It changes the speed, and never the reply.
    opening: int = 0  # So many first tokens are text that other prompts may begin with too.


class Reply(NamedTuple):
    ids: tuple[int, ...]
    logps: tuple[float, ...]


@dataclasses.dataclass
class Resident:
    """A rollout's part of the cache."""

    pages: list[int] = dataclasses.field(default_factory=list)
    slot: int = SCRAP_SLOT  # Of its recurrent states.
    filled: int = 0  # How many of its tokens are there, but for an unfinished reply's.
    saying: Any = None  # That reply: its row of each array of `programs.Replies`.


class Scheduler:
    def __init__(
        self, pages: int, page_tokens: int, reply_tokens: int, wave: int, recurrent: bool = False
    ) -> None:
        """If the model is `recurrent`, each resident also takes one of a wave's slots."""
        self.residents: dict[Hashable, Resident] = {}
        self._free = list(range(pages - 1, SCRAP_PAGE, -1))
        self._slots = list(range(wave, SCRAP_SLOT, -1)) if recurrent else None
        self._page_tokens, self._reply_tokens, self._wave = page_tokens, reply_tokens, wave

    def admit(self, requests: Sequence[Request]) -> list[list[Request]]:
        """Finds pages for as many requests as fit, earlier ones first.

        New rollouts with one prompt come back as a group, so that it is read once.
        """
        groups: dict[Hashable, list[Request]] = {}
        for place, request in enumerate(requests):
            if request.rollout in self.residents:
                groups[request] = [request]
            elif place < 2 * self._wave:  # Those further back have no chance yet.
                groups.setdefault(request.prompt, []).append(request)
        admitted: list[list[Request]] = []
        waiting, room = list(groups.values()), self._wave
        while waiting and room:
            group = waiting.pop(0)
            needed = self._needed(group[0])
            missing = needed - self._held(group[0])
            # The last rollouts in line give up their pages, and go on in a later wave.
            while (len(self._free) < missing or not self._places(group)) and waiting:
                self.release(waiting.pop()[0].rollout)
            fit = min(room, 1 + (len(self._free) - missing) // needed, self._places(group))
            if fit < 1 or (admitted and fit < len(group)):
                break
            admitted.append(group[:fit])
            for request in admitted[-1]:
                self._give(request, missing)
            room -= len(admitted[-1])
        return admitted

    def admit_for_good(self, requests: Sequence[Request], most_pages: int) -> list[list[Request]]:
        """Like `admit`, but a rollout that lacks pages waits, and none is ever read again.

        The first in line gets the `most_pages` that it could need, so that one can always go on.
        """
        admitted = []
        for place, request in enumerate(requests[: self._wave]):
            missing = (self._needed(request) if place else most_pages) - self._held(request)
            if missing <= len(self._free):
                self._give(request, missing)
                admitted.append([request])
        return admitted

    def release(self, rollout: Hashable) -> None:
        if rollout in self.residents:
            resident = self.residents.pop(rollout)
            self._free += resident.pages
            if self._slots is not None:
                self._slots.append(resident.slot)

    def _needed(self, request: Request) -> int:
        return -(-(len(request.prompt) + self._reply_tokens) // self._page_tokens)

    def _held(self, request: Request) -> int:
        return len(self.residents.get(request.rollout, Resident()).pages)

    def _give(self, request: Request, pages: int) -> None:
        resident = self.residents.setdefault(request.rollout, Resident())
        if self._slots and resident.slot == SCRAP_SLOT:
            resident.slot = self._slots.pop()
        resident.pages += [self._free.pop() for _ in range(pages)]

    def _places(self, group: Sequence[Request]) -> int:
        """How many of a group have a slot or could have one."""
        needs_none = self._slots is None or group[0].rollout in self.residents
        return len(group if needs_none else self._slots or ())
