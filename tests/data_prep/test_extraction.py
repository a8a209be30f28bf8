"""Whole videos through the real models."""

import functools
import io
import itertools
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont

from data_prep.layout import join_lines
from sieve_jax.evidence.novelty import units

FONT = Path("/usr/share/fonts/opentype/noto/NotoSansCJK-Regular.ttc")
OCR, ASR, CTX, KEY = range(4)


def scene(seed, caption="", size=(360, 640)):
    colours = np.random.default_rng(seed).integers(0, 256, (4, 3, 3), np.uint8)
    image = Image.fromarray(colours).resize(size, Image.Resampling.BICUBIC)
    if caption:
        if not FONT.exists():
            pytest.skip("needs Chinese glyphs: install fonts-noto-cjk")
        style = {"font": ImageFont.truetype(FONT, 30), "stroke_width": 2, "stroke_fill": "black"}
        ImageDraw.Draw(image).text((20, 460), caption, "white", **style)
    return np.array(image)


def sound_of(path):
    from data_prep.sound import Mixer, av

    with av.open(path) as container:
        return np.concatenate(list(map(Mixer().mono, container.decode(audio=0)))) / 32768


def texts(evidence, channel):
    return [slot.cells[channel].texts for slot in evidence.slots]


def words(evidence):
    return [" ".join(units(slot.cells[ASR].text)) for slot in evidence.slots]


def size(frame):
    return Image.open(io.BytesIO(frame.jpeg)).size


def spoken(folder, seconds, *sentences):
    """Each is its start, its language and its text."""
    if not shutil.which("espeak-ng"):
        pytest.skip("needs a voice: install espeak-ng")
    sound = np.zeros(seconds * 16_000)
    for second, language, text in sentences:
        subprocess.check_call(["espeak-ng", "-s140", "-v", language, "-w", folder / "a.wav", text])
        voice = sound_of(folder / "a.wav")
        sound[int(second * 16_000) :][: len(voice)] = voice
    return sound


@pytest.mark.slow
def test_each_stretch_is_transcribed_in_its_own_language(extractor, write_clip, tmp_path):
    spanish = 0.5, "es", "Buenos días, hoy tenemos mucho trabajo."
    sound = spoken(tmp_path, 9, spanish, (5, "en", "The library will open again on Monday."))
    frames = [scene(1, size=(64, 64))] * 45 + [scene(2, size=(64, 64))] * 45
    assert words(extractor.extract(write_clip("a.mkv", frames, sound=sound))) == [
        "buenos días hoy tenemos mucho trabajo",
        "the library will open again on monday",
    ]


@pytest.mark.slow
@pytest.mark.parametrize("french", ["Bonjour, nous allons au marché ce matin.", "Merci beaucoup."])
def test_an_unclear_second_language_is_never_invented_english(
    extractor, write_clip, tmp_path, french
):
    sound = spoken(tmp_path, 9, (0.5, "en", "The museum is closed next week."), (5, "fr", french))
    frames = [scene(1, size=(64, 64))] * 45 + [scene(2, size=(64, 64))] * 45
    first, second = words(extractor.extract(write_clip("a.mkv", frames, sound=sound)))
    assert first == "the museum is closed next week"
    assert not second or set(second.split()) & set(units(french))


@pytest.mark.parametrize(
    ("default", "heard"), [(1, "rising"), pytest.param(3, "police", marks=pytest.mark.slow)]
)
def test_the_track_that_has_the_voice_is_heard(
    extractor, write_clip, join_tracks, tmp_path, default, heard
):
    film = write_clip("film.mp4", [scene(1, size=(64, 64))] * 30)
    sounds = [spoken(tmp_path, 3, (0.5, "en", s)) for s in ("Water is rising.", "Call the police.")]
    music, one, two = (
        write_clip(f"{n}.mp4", [], sound=sound) for n, sound in enumerate([MELODY, *sounds])
    )
    path = join_tracks("a.mkv", [film, music, one, two], default)
    assert heard in words(extractor.extract(path))[0]


@pytest.mark.parametrize("fault", ["codec", pytest.param("corrupt", marks=pytest.mark.slow)])
def test_a_video_whose_pictures_do_not_decode_keeps_its_speech(
    extractor, write_clip, tmp_path, caplog, fault
):
    from data_prep.decode import av
    from data_prep.errors import VideoError

    def damaged(sound):
        path = write_clip("a.mkv", [scene(1, size=(64, 64))] * 30, sound=sound, sound_start=20)
        content = bytearray(path.read_bytes())
        with av.open(path) as container:
            for packet in container.demux(video=0):
                if packet.size and fault == "corrupt":
                    at = content.index(bytes(packet), packet.pos)
                    content[at : at + 4] = b"\x7f\xff\xff\xff"
        path.write_bytes(content.replace(b"ISO/AVC", b"ISO/XYZ") if fault == "codec" else content)
        return path

    evidence = extractor.extract(damaged(spoken(tmp_path, 3, (0.5, "en", "The water is rising."))))
    assert "rising" in words(evidence)[0] and evidence.addresses() == [(0, ASR)]
    assert evidence.slots[0].end == pytest.approx(3, abs=0.2) and "no frames" in caplog.text
    with pytest.raises(VideoError, match=fault):
        extractor.extract(damaged(0 * SECONDS))


@pytest.mark.parametrize("turns", [1, 2, 3])
@pytest.mark.parametrize("caption", ["NO SNOW\nON MONDAY", "警方辟谣\n视频系摆拍"])
def test_a_picture_that_is_turned_with_no_flag_is_read(extractor, caption, turns):
    picture = Image.fromarray(np.rot90(scene(1, caption)[400:, :240], turns))
    (block,) = join_lines(extractor._text_model.lines(picture), *picture.size)
    assert block.text == caption.replace("\n", " ")


def test_words_that_come_faster_than_the_samples_are_all_read(extractor, write_clip):
    sentence, lengths = "THE SCHOOL WILL NOT OPEN ON MONDAY", [2, 4, 2, 2, 3, 2, 5]
    shown = zip(sentence.split(), lengths, strict=True)
    frames = [frame for word, n in shown for frame in [scene(1, word)[400:, :240].copy()] * n]
    assert texts(extractor.extract(write_clip("a.mp4", frames)), OCR) == [(sentence,)]


def test_claims_in_letters_that_the_ocr_model_lacks_are_pointed_out(extractor, caplog):
    from data_prep.alphabets import warn_of_unread_letters

    known = ["Ｂｒｉｄｇｅ 🔥", "大桥关闭了", "橋は閉鎖", "Żółć, señor, über", ""]
    foreign = ["Мост открыт", "다리가 닫혔다", "Cầu đã mở cửa"]
    warn_of_unread_letters(known + foreign, extractor._files.text_recogniser)
    (warning,) = caplog.messages
    assert warning.startswith("3 of 8 claims") and "prep.ocr_models" in warning
    assert "Cyrillic" in warning and "korean_PP-OCRv5" in warning


def test_vertical_and_scrolling_text_read_as_a_person_reads_them(extractor, write_clip):
    def frame(step):
        image, font = Image.new("RGB", (360, 360), "navy"), ImageFont.truetype(FONT, 30)
        draw = ImageDraw.Draw(image)
        for left, column in ((200, "大桥今晚关闭"), (155, "请大家绕行")):
            draw.text((left, 10), "\n".join(column), font=font, spacing=-2)
        draw.text((20 - 16 * step, 300), ticker, font=font)
        return np.array(image)

    ticker = "Buses run on the old road until Friday"
    found = extractor.extract(write_clip("a.webm", map(frame, range(21)), rate=8, codec="libvpx"))
    assert set(*texts(found, OCR)) == {"大桥今晚关闭 请大家绕行", ticker}


@pytest.mark.slow
def test_hands_and_half_a_word_are_no_evidence(extractor, write_clip, shared_data):
    from data_prep.decode import av

    path = shared_data / "clips/cc_wanna_work_together_60s.mp4"
    with av.open(path) as container:
        first = itertools.takewhile(lambda f: f.time < 8, container.decode(video=0))
        frames = {int(10 * f.time): f.to_ndarray(format="rgb24") for f in first if f.time >= 4}
    sound = sound_of(path)[4 * 16_000 : 8 * 16_000]
    evidence = extractor.extract(write_clip("a.mp4", frames.values(), sound=sound))
    assert not any(texts(evidence, ASR))
    read = {text.upper() for cell in texts(evidence, OCR) for text in cell} - {"CC"}
    assert len(read) == 1 and "TOGETHER?" in read.pop()


def test_captions_and_speech_come_back_in_their_slots(extractor, write_clip, tmp_path):
    sentences = (0.6, "en", "The water is rising fast."), (8.6, "en", "Please call the police.")
    sound = spoken(tmp_path, 12, *sentences)
    frames = [scene(1, "警方辟谣\n视频系摆拍")] * 40
    frames += [scene(2, "Filmed in 2019")] * 20 + [scene(2, "Filmed in 2018")] * 20
    frames += [scene(3)] * 40
    evidence = extractor.extract(write_clip("a.mp4", frames, sound=sound))

    assert [(slot.start, slot.end) for slot in evidence.slots] == [(0, 4), (4, 8), (8, 12)]
    assert list(map(set, texts(evidence, OCR))) == [
        {"警方辟谣 视频系摆拍"},
        {"Filmed in 2019", "Filmed in 2018"},
        set(),
    ]
    assert words(evidence) == ["the water is rising fast", "", "please call the police"]
    assert evidence.slots[1].nearby_speech == evidence.slots[2].cells[ASR].texts
    for slot in evidence.slots:
        thirds = [int(3 * (frame.time - slot.start) / 4) for frame in slot.cells[CTX].frames]
        assert thirds == [0, 1, 2]
        assert all(slot.start <= frame.time < slot.end for frame in slot.cells[KEY].frames)
        assert (size(slot.cells[KEY].frames[0]), size(slot.thumbnail)) == ((360, 640), (192, 341))


def test_no_library_takes_more_threads_than_the_worker_was_given(extractor):
    import torch
    import whisper

    assert extractor._speech_model
    whisper.timing.dtw(torch.zeros(2, 3))
    assert torch.get_num_threads() == 1


def test_a_human_voice_that_outlasts_the_picture_goes_to_the_last_slot(
    extractor, write_clip, shared_data
):
    voice = sound_of(shared_data / "clips/cc_wanna_work_together_60s.mp4")[6 * 16_000 : 15 * 16_000]
    frames = [scene(1, "分享你的创意")] * 20 + [scene(2, "Share your work")] * 20
    evidence = extractor.extract(write_clip("a.mkv", frames, sound=voice, sound_start=2))
    assert texts(evidence, OCR) == [("分享你的创意",), ("Share your work",)]
    assert evidence.slots[-1].end == 4
    assert words(evidence)[0] == "" and words(evidence)[1].startswith(
        "when you share your creativity"
    )


SECONDS = np.arange(3 * 16_000) / 16_000
MELODY = sum(np.sin(2 * np.pi * f * 1.26 ** (SECONDS // 0.4 % 4) * SECONDS) for f in (220, 330)) / 4


@pytest.mark.parametrize("audio", [{}, {"sound": 0 * SECONDS}, {"sound": MELODY}])
def test_no_sound_silence_and_music_give_no_speech(extractor, write_clip, audio):
    assert texts(extractor.extract(write_clip("a.mp4", [scene(1)] * 30, **audio)), ASR) == [()]


@pytest.mark.parametrize(("count", "context"), [(1, 1), (3, 3), (30, 3)])
def test_a_tiny_or_black_video_is_one_slot_without_text(extractor, write_clip, count, context):
    (slot,) = extractor.extract(write_clip("a.mp4", [0 * scene(1)] * count)).slots
    assert (slot.start, slot.end) == (0, count / 10)
    assert [len(cell.texts + cell.frames) for cell in slot.cells] == [0, 0, context, 1]


@pytest.mark.slow
def test_seventy_shots_in_forty_seconds_give_ten_slots(extractor, write_clip):
    lengths = [2, 9, 6, 7, 4, 6, 6] * 10
    frames = [f for seed, n in enumerate(lengths) for f in [scene(seed, size=(128, 32))] * n]
    slots = extractor.extract(write_clip("a.mp4", frames)).slots
    assert (len(slots), slots[0].start, slots[-1].end) == (10, 0, 40)
    assert all(before.end == after.start for before, after in itertools.pairwise(slots))
    assert all(len(slot.cells[CTX].frames) == 3 for slot in slots)


@pytest.fixture(scope="module")
def clip(extractor, shared_data):
    return functools.cache(lambda name: extractor.extract(shared_data / "clips" / name))


@pytest.mark.parametrize(
    ("name", "slots", "seconds", "portrait"),
    [
        ("flower.webm", 1, 5, False),
        pytest.param("rabbit_figurine.webm", 2, 7.8, False, marks=pytest.mark.slow),
        ("no_duration.webm", 1, 4.9, False),
        ("phone_rotated_hevc10.mp4", 1, 2.6, True),
        ("phone_three_frames.mp4", 1, 0.1, True),
        pytest.param("rooftop.mp4", 3, 17.1, False, marks=pytest.mark.slow),
        ("bbb_first_pts_10s.mp4", 1, 4, False),
    ],
)
def test_real_clips_without_speech(clip, name, slots, seconds, portrait):
    evidence = clip(name)
    assert texts(evidence, ASR) == texts(evidence, OCR) == [()] * slots
    assert (evidence.slots[0].start, round(evidence.slots[-1].end, 1)) == (0, seconds)
    width, height = size(evidence.slots[0].cells[CTX].frames[2])
    assert (height > width) is portrait


@pytest.mark.slow
def test_the_cartoon_has_its_known_shots_a_title_card_and_no_speech(clip):
    evidence = clip("big_buck_bunny_30s.webm")
    starts = [round(slot.start * 24) for slot in evidence.slots]
    # The shots of 10.3, 7.3 and 7 s are each cut in two.
    assert (len(starts), [starts[i] for i in (1, 3, 4, 6)]) == (8, [36, 283, 376, 551])
    assert "THE PEACH OPEN MOVIE PROJECT PRESENTS" in evidence.slots[5].cells[OCR].texts
    assert not any(texts(evidence, ASR))


@pytest.mark.slow
def test_fast_dialogue_does_not_loop(clip):
    said = " ".join(words(clip("his_girl_friday.mp4")))
    assert "stolen the crown jewel" in said and len(said) < 200


@pytest.fixture
def footage_of(real_prep, shared_data):
    from data_prep.decode import decode
    from data_prep.footage import Footage

    with Footage(2, spares=0) as footage:
        yield (
            lambda name: (
                footage.record(decode(shared_data / "clips" / name, real_prep.limits)) or footage
            )
        )


def test_narration_over_music_starts_at_seven_seconds(extractor, footage_of):
    footage = footage_of("cc_wanna_work_together_60s.mp4")
    footage.audio_length, footage.audio = 1, lambda *_, read=footage.audio: read(0, 20 * 16_000)
    first = extractor._speech_model.transcribe(footage)[0]
    assert first.text.startswith("When you share your creativity")
    assert first.start == pytest.approx(7, abs=0.6)


@pytest.mark.slow
def test_shot_scores_are_those_of_the_librarys_own_windows(extractor, footage_of):
    import torch

    from data_prep.extractors.transnet import _Network

    footage = footage_of("his_girl_friday.mp4")
    plain = _Network(device="cpu")
    plain.load_state_dict(torch.load(extractor._files.shots, weights_only=True))
    frames = torch.from_numpy(footage.miniatures(0, len(footage.motion.times)))
    expected = plain.predict_frames(frames, quiet=True)[0].numpy()
    found = extractor._shot_model.transitions(footage)
    assert found == pytest.approx(expected, abs=0.025)


def test_without_weights_the_cartoons_hard_cuts_are_found(footage_of):
    from data_prep.shots import starts_at_jumps

    starts = starts_at_jumps(footage_of("big_buck_bunny_30s.webm").motion.differences)
    assert starts.tolist() == [283, 376, 551]


def test_a_rendered_video_gives_back_its_story(extractor, sieve, tmp_path):
    from data_prep.datasets.clues import clue_cells
    from data_prep.datasets.sources import read_dataset
    from data_prep.render import story_of
    from sieve_jax import load_config

    if not shutil.which("espeak-ng"):
        pytest.skip("needs a voice: install espeak-ng")
    manifest = Path(sieve("render", tmp_path, "--videos=1", "--json")["manifest"])
    rows, story = read_dataset(load_config("smol"), None, manifest).rows, story_of(0, 0)
    for row in rows:
        assert (story.colour in row.claim.split()) == (row.label == "real")
    evidence = extractor.extract(rows[0].video.path)
    assert [" ".join(text) for text in texts(evidence, OCR)] == [s.caption for s in story.scenes]
    assert clue_cells(rows[0].clues, evidence) == (story.clue,)
    assert f"flag is {story.colour}" in words(evidence)[story.clue.slot]

    # A rerun keeps the videos, and someone else's manifest is never replaced.
    written = rows[0].video.path.stat().st_mtime_ns
    sieve("render", tmp_path, "--videos=1")
    assert rows[0].video.path.stat().st_mtime_ns == written
    manifest.write_text("video,claim\nmine.mp4,Mine\n")
    assert "manifest.csv is in the way" in sieve("render", tmp_path, status=2)
    assert "Mine" in manifest.read_text()
