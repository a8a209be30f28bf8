"""One play of one example, as the host sees it."""

import dataclasses

from sieve_jax import env
from sieve_jax.agent.protocol import Rules, format_reply
from sieve_jax.agent.transcript import Transcript
from sieve_jax.evidence.records import Address, Evidence, Example
from sieve_jax.models.chat import Message

__all__ = ["Episode"]


@dataclasses.dataclass(eq=False)
class Episode:
    """Made from the first four fields; `rollout.play` fills the rest."""

    example: Example
    seed: tuple[int, ...] = (0,)
    temperature: float = 1.0
    top_p: float = 1.0

    turns: list[Message] = dataclasses.field(default_factory=list)
    replies: list[str] = dataclasses.field(default_factory=list)
    package: list[Address] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)  # The i-th is on the i-th read.
    legal: list[Address] = dataclasses.field(default_factory=list)  # For the coming reply.
    ending: env.Ending = env.Ending.RUNNING
    stats: env.EpisodeStats | None = None
    transcript: Transcript | None = None  # Only where one of our models plays.

    @property
    def evidence(self) -> Evidence:
        return self.example.evidence

    @property
    def last_read(self) -> Address | None:
        return self.package[-1] if self.package else None

    def say(self, read: Address | None, note: str, rules: Rules) -> str:
        """The well-formed next reply that reads `read`, or stops."""
        return format_reply(read, note, self.evidence, self.last_read, rules)
