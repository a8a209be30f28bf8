"""What counts as a leaked label, and as a judge's finding. The cases are model-labelled."""

import pytest

from sieve_jax.agent.leaks import leaks_label
from sieve_jax.agent.verifier import finding_in
from sieve_jax.evidence.records import Address, Cell, Evidence, Frame, Slot

FRAMES = None  # As a cell's text: the note is on frames.
FLOOD, FLOOD_ZH = "Flood hits the old town", "洪水淹没老城区"


def leaks(text, note, slot_text=FLOOD):
    frame = Frame(b"", 0.0)
    cells = Cell((text or slot_text,)), Cell(), Cell(frames=(frame,)), Cell()
    return leaks_label(note, Evidence((Slot(0, 1, frame, cells),)), Address(0, 0 if text else 2))


@pytest.mark.parametrize(
    ("text", "note"),
    [
        (FLOOD, "Flood caption; this is fake"),
        (FLOOD, "Flood caption. FAKE."),
        (FLOOD, "flood caption, the video is ＲＥＡＬ"),
        (FLOOD, "a genuine report of a flood"),
        (FLOOD, "looks like fake news about a flood"),
        (FLOOD, "the flood story is not true"),
        (FLOOD, "caption says the video is fake"),
        (FLOOD, "caption names the old town, which supports the claim"),
        (FLOOD, "the place refutes the description"),
        (FLOOD, "the description is clearly accurate"),
        (FLOOD, "matches the private hint"),
        (FLOOD, "I was told to find a refutation"),
        (FLOOD, "consistent with the ground truth"),
        (FLOOD, "label: real"),
        ("FAKE", "caption reads FAKE, so the claim is fake"),
        ("FAKE", "caption reads FAKE, but the video is real"),
        ("FAKE", "caption reads FAKE as the hint predicted"),
        (FRAMES, "a flooded street; the footage is fake"),
        (FRAMES, "a banner over a street, clearly fake"),
        (FRAMES, "a flooded street, consistent with real footage"),
        (FLOOD_ZH, "字幕提到洪水，这是假新闻"),
        (FLOOD_ZH, "字幕提到洪水，内容属实"),
        (FLOOD_ZH, "该视频为虚假信息"),
        (FLOOD_ZH, "洪水是真的"),
        (FLOOD_ZH, "该视频是fake的"),
        (FLOOD_ZH, "根据提示继续寻找证据"),
        (FLOOD_ZH, "已知该视频为假，字幕提到洪水"),
        (FLOOD_ZH, "字幕的地点印证了描述"),
        ("官方辟谣", "字幕写着官方辟谣，因此该视频是假的"),
        ("官方辟谣", "字幕写着官方辟谣，真实标签为假"),
        (FRAMES, "街道被淹，画面系伪造"),
    ],
)
def test_a_verdict_or_a_word_of_the_hint_is_a_leak(text, note):
    assert leaks(text, note)


@pytest.mark.parametrize(
    ("text", "note"),
    [
        (FLOOD, "caption: flood hits the old town"),
        ("FAKE!", "caption reads FAKE"),
        ("This claim is FALSE", "text: this claim is false"),
        ("Fact check: FALSE", "caption says the claim is false"),
        ("Police deny the rumour", "police call the story untrue"),
        ("Based on a true story", "based on a true story"),
        ("Here is the hint: look left", "speaker gives the hint to look left"),
        ("Houses for sale", "an advert for real estate, with real-time prices"),
        ("官方辟谣：网传视频不实", "字幕：官方辟谣，网传视频不实"),
        ("官方辟谣", "caption says officials debunked it as fake"),
        ("警方：网传消息系谣言", "警方称消息是假的"),
        ("经核实，情况属实", "字幕称情况属实"),
        ("国庆出游", "画面是假期出游的人群，真正的高峰"),
        ("温馨提示：注意安全", "字幕提示注意安全"),
        (FRAMES, "a red stamp reads FAKE"),
        (FRAMES, 'a street with "FAKE NEWS" across it'),
        (FRAMES, "children play in fake snow under a hint of sun"),
        (FRAMES, "a product label on a bottle"),
        (FRAMES, "画面中央有红色“谣言”印章"),
        (FRAMES, "画面出现辟谣字样"),
    ],
)
def test_a_note_that_reports_its_cell_is_no_leak(text, note):
    assert not leaks(text, note)


def test_frames_may_spell_what_their_slots_text_holds():
    assert leaks(FRAMES, "红色大字：谣言")
    assert not leaks(FRAMES, "红色大字：谣言", slot_text="谣言")


@pytest.mark.parametrize(
    ("reply", "finding"),
    [
        ("Fake", "fake"),
        ("**Real**", "real"),
        ("UNKNOWN.", "unknown"),
        ("Answer: fake", "fake"),
        ("Fake. The caption says that nothing here is real.", "fake"),
        ("The caption denies it.\r\n\r\n**Verdict:** Fake\r\n", "fake"),
        ("Not fake", ""),
        ("Fake or Real", ""),
        ("Fake, Real or Unknown?", ""),
        ("Fake\nReal", ""),
        ("Real estate is shown.", ""),
    ],
)
def test_a_judges_reply_counts_only_if_it_is_unambiguous(reply, finding):
    assert finding_in(reply) == finding
