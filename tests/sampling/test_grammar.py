"""Constrained decoding, token by token, on SmolVLM's tokenizer and on the demo's."""

import dataclasses
import functools

import jax
import numpy as np
import pytest

from data_prep.datasets import synthetic
from sieve_jax import env
from sieve_jax.agent.episode import Episode
from sieve_jax.agent.model_policy import reply_grammar
from sieve_jax.agent.protocol import Rules, parse_reply
from sieve_jax.errors import UserError
from sieve_jax.evidence.records import Address
from sieve_jax.models.chat import Chat
from sieve_jax.models.hub import model_folder, model_spec
from sieve_jax.sampling.grammar import Grammars, pack
from sieve_jax.stages.scratch import write_scratch_model
from support import SMOLVLM, tiny_config

CONFIG = tiny_config()
RULES = Rules.from_config(CONFIG)
EXAMPLES = list(synthetic.generate(CONFIG.data.synthetic))
ROWS, LONGEST = 16, 64
allowed, advance = jax.jit(Grammars.allowed), jax.jit(Grammars.advance)


@pytest.fixture(scope="module", params=["smolvlm", "scratch"])
def chat(request, tmp_path_factory):
    name = SMOLVLM
    if request.param == "scratch":
        folder = tmp_path_factory.mktemp("scratch")
        write_scratch_model(folder, CONFIG.agent.scratch, EXAMPLES, RULES, 0)
        name = str(folder)
    return Chat(model_folder(name, weights=False), model_spec(name))


def episode(last_read, legal):
    """Ten slots, so that slot 1's number is the beginning of slot 10's."""
    evidence = dataclasses.replace(EXAMPLES[0].evidence, slots=EXAMPLES[0].evidence.slots[:1] * 10)
    example = dataclasses.replace(EXAMPLES[0], evidence=evidence)
    return Episode(example, package=[last_read] if last_read else [], legal=legal)


def random_episodes(rng):
    cells = [Address(slot, channel) for slot in range(10) for channel in range(4)]
    return [
        episode(
            cells[rng.integers(40)] if row % 4 else None,
            [cell for cell in cells if rng.random() < row / (ROWS - 1)],
        )
        for row in range(ROWS)
    ]


def walk(chat, episodes, choose, rules=RULES):
    """Each episode's reply, where `choose(row, step, allowed ids)` stands in for the model."""
    grammars = pack([reply_grammar(chat, e, rules) for e in episodes], ROWS, LONGEST, chat)
    progress, replies = grammars.start(), [[] for _ in episodes]
    for step in range(LONGEST):
        mask, tokens = np.asarray(allowed(grammars, progress, step)), np.zeros(ROWS, np.int32)
        for row, reply in enumerate(replies):
            if chat.end_of_turn not in reply:
                assert not (mask[row] & ~chat.allowed_tokens).any()
                tokens[row] = choose(row, step, np.flatnonzero(mask[row]))
                reply.append(int(tokens[row]))
        progress = advance(grammars, progress, step, tokens)
    return replies


def assert_legal(chat, episodes, replies, rules=RULES):
    for played, ids in zip(episodes, replies, strict=True):
        text = chat.decode(ids)
        move = parse_reply(text, played.evidence, played.last_read, rules)
        assert ids[-1] == chat.end_of_turn, text
        assert move.action in [env.STOP, *(4 * a.slot + a.channel for a in played.legal)], text


@functools.cache
def tokens_like(chat, liking):
    likes = {
        "anything": lambda text: True,
        "never ending": lambda text: "<" not in text,
        "tags and lines": lambda text: bool(set(text) & set("<>\n\r")),
        "blanks": lambda text: not text.strip(),
        "blanks, then ending": lambda text: not text.strip() or "<" in text,
        "broken characters": lambda text: "\ufffd" in text,
    }[liking]
    return np.array([likes(text) for text, _ in chat.tokens()])


@pytest.mark.parametrize(
    "liking",
    [
        "anything",
        "never ending",
        "tags and lines",
        "blanks",
        "blanks, then ending",
        "broken characters",
    ],
)
def test_whatever_a_model_likes_to_say_its_reply_is_legal(chat, liking):
    rng, liked = np.random.default_rng(len(liking)), tokens_like(chat, liking)
    episodes = random_episodes(rng)

    def choose(row, step, ids):
        return rng.choice(ids[liked[ids]] if liked[ids].any() else ids)

    assert_legal(chat, episodes, walk(chat, episodes, choose))


def test_without_notes_a_reply_is_an_action_alone(chat):
    rng, rules = np.random.default_rng(0), dataclasses.replace(RULES, notes=False)
    episodes = random_episodes(rng)
    replies = walk(chat, episodes, lambda row, step, ids: rng.choice(ids), rules)
    assert_legal(chat, episodes, replies, rules)


def follow(chat, played, ids):
    """The reply of a model that says `ids` as far as it may, and then the first thing allowed."""

    def choose(row, step, options):
        return ids[step] if step < len(ids) and ids[step] in options else options[0]

    return tuple(walk(chat, [played], choose)[0])


@pytest.mark.parametrize(
    "note",
    ["a red flower", "It ends.", 'says "staged"', "(2019)", "7", "字幕辟谣", "雪。", "あの", "🔥"],
)
def test_a_well_formed_reply_is_allowed_in_the_tokens_that_a_model_learned(chat, note):
    played = episode(Address(9, 1), [Address(0, 0), Address(9, 3)])
    for read in (None, *played.legal):
        ids = chat.reply(played.say(read, note, RULES))
        assert follow(chat, played, ids) == ids


@pytest.mark.parametrize(
    "reply",
    [
        "<memory_update>slot_id=2: text</memory_update>\n<action>READ(slot_id=1, channel=KEY)</action>",
        "<memory_update>slot_id=2: text</memory_update>\n<action>READ(slot_id=2, channel=OCR)</action>",
        "<memory_update>slot_id=3: text</memory_update>\n<action>STOP</action>",
        "<memory_update>slot_id=2:</memory_update>\n<action>STOP</action>",
        "<memory_update>slot_id=2: \u3000\u2009\u00a0</memory_update>\n<action>STOP</action>",
        "<memory_update>slot_id=2: <action>STOP</action></memory_update>\n<action>STOP</action>",
        "<memory_update>slot_id=2: text</memory_update>\n<action>STOP</action> and more",
        "<memory_update>slot_id=2: text",
        "<action>STOP</action>",
    ],
)
def test_a_wrong_reply_is_turned_into_a_legal_one(chat, reply):
    played = episode(Address(1, 0), [Address(0, 0), Address(9, 3)])
    said = follow(chat, played, chat.reply(reply))
    assert said != chat.reply(reply)
    assert_legal(chat, [played], [said])


def test_a_note_may_end_in_a_token_that_also_opens_its_closing_tag(chat):
    """SmolVLM has the token " </". Qwen has many more, like ".</"."""
    played = episode(Address(1, 0), [Address(0, 0)])
    ids = chat.reply(played.say(Address(0, 0), "text", RULES).replace("text<", "text <"))
    assert follow(chat, played, ids) == ids


def test_the_first_reply_may_stop_only_if_nothing_can_be_read(chat):
    stop = chat.reply("<action>STOP</action>")
    said = follow(chat, episode(None, [Address(2, 1)]), stop)
    assert said == chat.reply("<action>READ(slot_id=3, channel=ASR)</action>")
    assert follow(chat, episode(None, []), stop) == stop


def test_too_short_a_reply_limit_names_the_setting(chat):
    grammar = reply_grammar(chat, episode(Address(1, 0), [Address(0, 0)]), RULES)
    with pytest.raises(UserError, match="reply_tokens"):
        pack([grammar], 1, 4, chat)
