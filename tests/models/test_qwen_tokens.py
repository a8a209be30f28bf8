"""Whole episodes under Qwen's real vocabulary and chat template."""

import dataclasses

import numpy as np
import pytest
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers.convert_slow_tokenizer import TikTokenConverter
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

from data_prep.reference import reference_inputs
from sieve_jax.agent.episode import Episode
from sieve_jax.agent.model_policy import _reply_template
from sieve_jax.agent.prompts import agent_prompt
from sieve_jax.agent.protocol import Rules
from sieve_jax.agent.rollout import FunctionPolicy, play
from sieve_jax.agent.transcript import transcribe
from sieve_jax.configs.load import load_config
from sieve_jax.diagnostics.parity import as_messages
from sieve_jax.evidence.records import Address, Cell, Evidence, Example, Frame, Slot
from sieve_jax.models.chat import Chat, _cuts_lines
from sieve_jax.models.families.qwen3_vl_stand_ins import released_config, write_folder
from sieve_jax.models.hub import model_folder, model_spec, read_spec
from sieve_jax.sampling import drafts
from support import ROOT, SMOLVLM
from tiny_models import picture

RULES = Rules.from_config(load_config("fakesv"))
NOTE = "<memory_update>slot_id=3:"
# In the order of their ids, from 151643.
SPECIAL = """endoftext im_start im_end object_ref_start object_ref_end box_start box_end quad_start
    quad_end vision_start vision_end vision_pad image_pad video_pad"""
# These follow, and Qwen's tokenizer does not mark them as special.
ADDED = """<tool_call> </tool_call> <|fim_prefix|> <|fim_middle|> <|fim_suffix|> <|fim_pad|>
    <|repo_name|> <|file_sep|> <tool_response> </tool_response> <think> </think>"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    source, folder = ROOT / ".cache/qwen", tmp_path_factory.mktemp("qwen_tokens")
    assert source.exists(), "Run `make test-models`."
    backend = TikTokenConverter(str(source / "qwen.tiktoken"), PRETOKENIZE_REGEX).converted()
    backend.add_special_tokens([f"<|{name}|>" for name in SPECIAL.split()])
    backend.add_tokens(ADDED.split())
    write_folder(folder, released_config("Qwen/Qwen3-VL-8B-Instruct"), backend, (65_536, 2**24))
    template = (source / "qwen3_vl.jinja").read_text("utf-8")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=template
    )
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def chat(folder):
    return Chat(folder, read_spec(folder / "config.json"))


def test_the_ids_are_the_released_ones(chat):
    assert chat.end_of_turn == 151_645
    assert not chat.allowed_tokens[[151_643, 151_644, 151_655, 151_935]].any()
    assert len(chat.reply("Fake")) == len(chat.reply("Real")) == 2


def test_no_added_token_can_come_from_a_claim_or_a_cell(chat):
    text = " ".join([ADDED, *(f"<|{name}|>" for name in SPECIAL.split())])

    def markup(text):
        return [token for token in chat.opening("", [text]).ids if token >= 151_643]

    assert markup(text) == markup("plain")
    assert not chat.allowed_tokens[151_657:151_669].any()


@pytest.mark.parametrize("smol", [False, True])
def test_lines_that_are_encoded_apart_have_the_ids_of_the_whole_text(chat, smol):
    chat = Chat(model_folder(SMOLVLM), model_spec(SMOLVLM)) if smol else chat
    pieces = [*"\n\n\n\n \t\r<>'/.a1s\u0301\u00a0雪", "slot_1", "'s", "'ll", "</a>", "&lt;"]
    rng = np.random.default_rng(0)
    texts = ["".join(rng.choice(pieces, 40)) for _ in range(500)]
    assert [chat.encode(text) for text in texts] == [chat._encode_whole(text) for text in texts]
    before = chat._line.cache_info().hits
    chat.encode("<a>\nknown: 1\n</a>"), chat.encode("<a>\nknown: 1\nnew: 2\n</a>")
    assert chat._line.cache_info().hits - before >= 3


@pytest.mark.parametrize(
    "cuts",
    [None, pre_tokenizers.ByteLevel(add_prefix_space=True), pre_tokenizers.Metaspace()],
)
def test_a_tokenizer_that_does_not_cut_at_lines_gets_whole_texts(cuts):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = cuts
    assert not _cuts_lines(tokenizer)


def test_so_does_one_with_a_token_that_spans_lines():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    assert _cuts_lines(tokenizer)
    tokenizer.add_tokens(["</overview>\n<budget_state>"])  # As the scratch models have.
    assert not _cuts_lines(tokenizer)


@pytest.mark.parametrize("form", ["full", "compact"])
@pytest.mark.parametrize(
    ("claim", "text"),
    [
        ("Tower block on fire right now #breaking 🔥", 'Filmed in 2019, "not" today'),
        ("世界上第一朵蓝色的花在雪地里开放", "官方辟谣：该视频拍摄于2019年。"),
    ],
)
def test_an_episode_has_transformers_ids(folder, chat, form, claim, text):
    rules, frame = dataclasses.replace(RULES, transcript=form), Frame(picture(1080, 1920).jpeg, 0)
    cells = Cell((text, claim)), Cell((text,)), Cell(frames=(frame,) * 3), Cell(frames=(frame,))
    episode = Episode(Example("", claim, None, "test", Evidence((Slot(0, 1, frame, cells),) * 2)))
    reads = iter([Address(1, 0), Address(0, 3), Address(0, 1), None])
    play([episode], FunctionPolicy(lambda e: e.say(next(reads), text, rules)), rules)

    system, turns, replies = agent_prompt(rules), episode.turns, episode.replies
    ours = transcribe(chat, system, turns, replies, rules.context).tokens
    theirs = reference_inputs(folder, as_messages(system, turns, replies[:-1]))["input_ids"][0]
    assert ours.ids == (*theirs.tolist(), *chat.reply(replies[-1]))
    assert [placed.rows * placed.columns for placed in ours.pictures] == [60, 60, 252]


@pytest.mark.parametrize(
    ("reply", "passes"),
    [
        # Up to the slot; up to the channel; the rest.
        ("<action>READ(slot_id=4, channel=KEY)</action>", 4),
        ("<action>STOP</action>", 2),
        # The same, with a pass for each of its 3 words, and one for its tag.
        (f"{NOTE} a red bus</memory_update>\n<action>READ(slot_id=4, channel=KEY)</action>", 8),
        (f"{NOTE} a red bus</memory_update>\n<action>STOP</action>", 7),
        # A full stop merges with the tag, and a comma is also a token of the action.
        (f"{NOTE} red, bus.</memory_update>\n<action>READ(slot_id=10, channel=KEY)</action>", 11),
    ],
)
def test_tags_are_drafted_and_notes_and_reads_are_not(chat, reply, passes):
    template = np.int32(_reply_template(chat, 3 if reply.startswith(NOTE) else None))
    fit, left, taken = drafts.first_fit(template), list(chat.reply(reply)), 0
    while left:
        guesses = [*drafts.guess(template, fit, 5).tolist(), None]
        right = next(at for at, token in enumerate([*left[:-1], -9]) if token != guesses[at])
        fit = drafts.next_fit(template, fit, right, left[right])
        left, taken = left[right + 1 :], taken + 1
    assert taken == passes
