"""Messages to token ids, through the model's own tokenizer and chat template."""

import dataclasses
import functools
import itertools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sieve_jax.errors import UserError
from sieve_jax.files import read_json
from sieve_jax.models.families import families
from sieve_jax.models.hub import check_tokenizer_files
from sieve_jax.models.images import ImageProcessor, Picture
from sieve_jax.models.spec import ModelSpec

__all__ = ["Chat", "Message", "Tokens"]

Message = Sequence[str | Picture]

_MARK = "\ue000"
# A newline with no white space beside it, after which GPT-2's and Qwen's tokenizers always cut.
_NEW_LINE = re.compile(r"(?<=[!-~]\n)(?=[a-z<])")
_KEPT_LINES = 8192


class Placed(NamedTuple):
    """A picture, and where its tokens are."""

    picture: Picture
    start: int
    rows: int
    columns: int

    @property
    def stop(self) -> int:
        return self.start + self.rows * self.columns


@dataclasses.dataclass(frozen=True)
class Tokens:
    """A run of token ids, and the pictures that its image tokens stand for."""

    ids: tuple[int, ...] = ()
    pictures: tuple[Placed, ...] = ()

    def __len__(self) -> int:
        return len(self.ids)

    def __add__(self, other: "Tokens") -> "Tokens":
        moved = (p._replace(start=p.start + len(self)) for p in other.pictures)
        return Tokens(self.ids + other.ids, (*self.pictures, *moved))


class Chat:
    """Encodes a chat a turn at a time, giving the ids that the template gives for the whole.

    Text in a message never becomes a special token, whatever it spells.

    A model that can think is told not to, by an empty thought before each reply. Its template drops
    those of earlier replies. Here they stay, since no id changes once the model has read it.
    """

    def __init__(self, folder: Path, spec: ModelSpec) -> None:
        import transformers

        check_tokenizer_files(folder)
        self.images = ImageProcessor(folder, spec)
        self._image_token, self._vocabulary = spec.decoder.image_token, spec.decoder.vocabulary
        try:
            self._tokenizer = transformers.AutoTokenizer.from_pretrained(
                folder, trust_remote_code=False
            )
        except (OSError, ValueError) as error:
            raise UserError(f"{folder} has no usable tokenizer: {error}") from None
        self._plain = type(self._tokenizer.backend_tokenizer).from_str(
            self._tokenizer.backend_tokenizer.to_str()
        )
        self._plain.no_truncation()
        self._plain.no_padding()
        self._plain.encode_special_tokens = True
        self._line = functools.lru_cache(_KEPT_LINES)(self._encode_whole)
        self._cuts_lines = _cuts_lines(self._plain)
        family = families()[spec.family]
        self._special = {
            token.content: index
            for index, token in self._tokenizer.added_tokens_decoder.items()
            if token.special or token.content in family.reserved
        }
        self._plain.add_special_tokens([t for t in family.reserved if t in self._special])
        if family.end_of_turn not in self._special:
            raise UserError(
                f"The tokenizer in {folder} is another model's: it has no {family.end_of_turn}."
            )
        self.end_of_turn: int = self._special[family.end_of_turn]
        self._around_image = [self._markup(text) for text in family.around_image]
        self._read_template(folder, family.end_of_turn)

    def opening(self, system: str, message: Message) -> Tokens:
        """The system prompt and the first user turn, up to where the reply begins."""
        start, between, end = self._opening
        system = system.strip() if self._trims else system
        return self._encode([*start, system, *between, *self._expand(message), *end])

    def follow_up(self, message: Message) -> Tokens:
        """What follows a reply's end-of-turn token, up to where the next reply begins."""
        start, end = self._follow_up
        return self._encode([*start, *self._expand(message), *end])

    def reply(self, text: str) -> tuple[int, ...]:
        """The ids that a model would sample to reply with `text`."""
        return (*self.encode(self.reply_lead + text), self.end_of_turn)

    def encode(self, text: str) -> list[int]:
        """Each turn repeats most lines of the last, so their ids are remembered."""
        lines = _NEW_LINE.split(text) if self._cuts_lines else [text]
        return list(itertools.chain.from_iterable(map(self._line, lines)))

    def decode(self, ids: Sequence[int]) -> str:
        return self._plain.decode(list(ids), skip_special_tokens=True)

    @functools.cached_property
    def allowed_tokens(self) -> np.ndarray:
        """The rows of the output head that may be sampled: text, and the end of the turn."""
        mask = np.arange(self._vocabulary) < len(self._tokenizer)
        mask[[*self._special.values(), self._image_token]] = False
        mask[self.end_of_turn] = True
        return mask

    def tokens(self) -> list[tuple[str, str]]:
        """For each row of the output head, its text and its spelling in the tokenizer's bytes."""
        texts = self._plain.decode_batch([[index] for index in range(self._vocabulary)])
        return [(text, self._plain.id_to_token(index) or "") for index, text in enumerate(texts)]

    def _encode_whole(self, text: str) -> list[int]:
        # Unlike `encode`, this lets go of Python's lock, which the replicas share.
        return self._plain.encode_batch_fast([text], add_special_tokens=False)[0].ids

    def _read_template(self, folder: Path, end_of_turn: str) -> None:
        """Finds what the template puts around messages, by rendering marks in their place."""
        stored = folder / "chat_template.json"
        template = read_json(stored)["chat_template"] if stored.exists() else None
        if not template and not self._tokenizer.chat_template:
            raise UserError(f"{folder} has no chat template. Choose an Instruct checkpoint.")

        def render(*roles: str, text: str = _MARK) -> list[str]:
            chat = [{"role": role, "content": [{"type": "text", "text": text}]} for role in roles]
            options = {"tokenize": False, "add_generation_prompt": True, "enable_thinking": False}
            whole = self._tokenizer.apply_chat_template(chat, chat_template=template, **options)
            return whole.split(_MARK)

        first, whole = render("system", "user"), render("system", "user", "assistant", "user")
        self._opening = [self._markup(text) for text in first]
        self._follow_up = [self._markup(whole[3].removeprefix(end_of_turn)), self._markup(whole[4])]
        self.reply_lead: str = whole[2][len(first[2]) :]  # SmolVLM's is a space.
        self._trims = render("system", "user", text=f" {_MARK} ") == first

    def _markup(self, text: str) -> list[str | int]:
        """Splits the template's own text into special ids and plain text."""
        if not (present := [token for token in self._special if token in text]):
            return [text]
        token = max(present, key=len)
        before, _, after = text.partition(token)
        return [*self._markup(before), self._special[token], *self._markup(after)]

    def _expand(self, message: Message) -> list[Any]:
        before, after = self._around_image
        pieces: list[Any] = []
        for part in _trimmed(message) if self._trims else message:
            pieces += [part] if isinstance(part, str) else [*before, part, *after]
        return pieces

    def _encode(self, pieces: list[str | int | Picture]) -> Tokens:
        ids: list[int] = []
        pictures, text = [], ""
        for piece in pieces:
            if isinstance(piece, str):
                text += piece  # Adjacent text is encoded together, as in the whole chat.
                continue
            if text:
                ids, text = ids + self.encode(text), ""
            if isinstance(piece, int):
                ids.append(piece)
            else:
                pictures.append(Placed(piece, len(ids), *self.images.grid(piece)))
                ids += [self._image_token] * (pictures[-1].stop - len(ids))
        return Tokens((*ids, *self.encode(text)), tuple(pictures))


def _cuts_lines(tokenizer: Any) -> bool:
    """Whether a tokenizer merges nothing across a `_NEW_LINE`, and starts each as it does a text."""
    added = tokenizer.get_added_tokens_decoder().values()
    if not tokenizer.pre_tokenizer or any("\n" in t.content or t.lstrip or t.rstrip for t in added):
        return False

    def pieces(text: str) -> list[str]:
        text = tokenizer.normalizer.normalize_str(text) if tokenizer.normalizer else text
        return [piece for piece, _ in tokenizer.pre_tokenizer.pre_tokenize_str(text)]

    lines = [f"{start}{end}\n" for start in ("a", "<", "s") for end in ("a", "1", ">", "'")]
    return pieces("".join(lines)) == [piece for line in lines for piece in pieces(line)]


def _trimmed(message: Message) -> Message:
    """Without white space at either end."""
    parts = list(message)
    for end, strip in ((0, str.lstrip), (-1, str.rstrip)):
        while parts and isinstance(text := parts[end], str):
            if stripped := strip(text):
                parts[end] = stripped
                break
            del parts[end]
    return parts
