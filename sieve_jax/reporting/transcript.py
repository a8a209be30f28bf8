"""An episode's chats, as JSON and as text."""

import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any

from sieve_jax.models.chat import Message

__all__ = ["messages", "transcript_text"]

_CONTROLS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")
_REBUILT = (
    "This log has no replies, so they are rebuilt from its reads and notes. Their spacing may "
    "differ from what was sampled, notes may be shortened, and an invalid last reply is missing."
)
_OF_THE_VERIFIER = (
    "The verifier's reply is its logged verdict. If its context was too small for this package, it "
    "did not see the last cells."
)


def messages(system: str, turns: Sequence[Message], replies: Sequence[str]) -> list[dict[str, str]]:
    """`[image]` stands where a frame was shown."""
    chat = [("system", system)]
    for turn, reply in itertools.zip_longest(turns, replies[: len(turns)]):
        chat.append(("user", "".join(p if isinstance(p, str) else "[image]" for p in turn)))
        chat += [] if reply is None else [("assistant", reply)]
    return [{"role": role, "content": content} for role, content in chat]


def transcript_text(found: Mapping[str, Any]) -> str:
    """Control characters are spelt out, so that a terminal obeys none."""
    blocks = [
        f"── {model}: {message['role']} ──\n{message['content']}"
        for model in ("agent", "verifier")
        for message in found.get(model, ())
    ]
    notes = [_REBUILT] * found["rebuilt"] + [_OF_THE_VERIFIER] * ("verifier" in found)
    text = "\n\n".join([*(blocks or ["No model was asked."]), *notes])
    return _CONTROLS.sub(lambda char: repr(char[0])[1:-1], text)
