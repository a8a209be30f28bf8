"""A chat as append-only token ids: sampled ids are never decoded and encoded again."""

import dataclasses
from collections.abc import Sequence

from sieve_jax.models.chat import Chat, Message, Tokens

__all__ = ["Transcript", "transcribe"]


@dataclasses.dataclass
class Transcript:
    tokens: Tokens = dataclasses.field(default_factory=Tokens)
    generated: list[int] = dataclasses.field(default_factory=list)  # Indices of the replies' ids.
    sampled_logps: list[float] = dataclasses.field(default_factory=list)

    def add_turn(self, chat: Chat, system: str, message: Message, most_tokens: int) -> bool:
        """Appends a user turn, unless the transcript would pass `most_tokens`."""
        turn = chat.follow_up(message) if self.tokens else chat.opening(system, message)
        fits = len(self.tokens) + len(turn) <= most_tokens
        if fits:
            self.tokens += turn
        return fits

    def add_reply(self, ids: Sequence[int], logps: Sequence[float] = ()) -> None:
        self.generated += range(len(self.tokens), len(self.tokens) + len(ids))
        self.sampled_logps += logps
        self.tokens += Tokens(tuple(ids))


def transcribe(
    chat: Chat, system: str, turns: Sequence[Message], replies: Sequence[str], context: int
) -> Transcript:
    """The transcript of a chat that someone else played, as far as it fits `context`."""
    transcript = Transcript()
    for turn, reply in zip(turns, replies, strict=True):
        ids = chat.reply(reply)
        if not transcript.add_turn(chat, system, turn, context - len(ids)):
            break
        transcript.add_reply(ids)
    return transcript
