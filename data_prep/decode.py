"""Opens an untrusted video file and yields its frames and sound, timed by their timestamps."""

import collections
import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
from ml_collections import ConfigDict

from data_prep.errors import VideoError, printable
from data_prep.pictures import Orientation, shown_frame

__all__ = ["AUDIO_RATE"]

AUDIO_RATE = 16_000
# Self-contained formats only. Playlists and concat scripts name other files and hosts.
_CONTAINERS = "mov,matroska,avi,flv,mpegts,mpeg,asf,ogg,gif"
# FFmpeg meets the end of a cut-off file without an error, and only says so in its log.
_CUT_OFF = ("partial file", "ended prematurely")
# Players skip a damaged packet, and so do we, up to this share of a stream.
_MOST_DAMAGED = 0.05
# A timestamp that falls back by more than this is a new recording, not a frame out of order.
_RESTART_SECONDS = 0.5
_MEMORY = 2 * AUDIO_RATE
_log = logging.getLogger(__name__)


class VideoFrame(NamedTuple):
    start: float
    end: float
    raw: av.VideoFrame
    pixel_aspect: float
    orientation: Orientation | None = None  # None: the frame's own.

    def rgb(self, width: int, height: int, exact_colours: bool = True) -> np.ndarray:
        """The frame as a player shows it, stretched to this size."""
        return shown_frame(self.raw, self._turn, width, height, exact_colours)

    def size(self, long_side: int) -> tuple[int, int]:
        """The upright width and height, shrunk to fit `long_side`."""
        sides = self.raw.width * self.pixel_aspect, self.raw.height
        scale = min(long_side / max(sides), 1)
        width, height = (max(round(side * scale), 1) for side in sides)
        return (height, width) if self._turn.transposed else (width, height)

    @property
    def _turn(self) -> Orientation:
        return self.orientation or Orientation.of(self.raw)


class Sound(NamedTuple):
    start: float
    samples: np.ndarray  # Mono, 16-bit, at AUDIO_RATE.


def decode(path: Path, limits: ConfigDict, threads: int = 0) -> Iterator[VideoFrame | Sound]:
    """Every frame and piece of sound, in the file's order. Raises `VideoError`."""
    try:
        _survey(path, limits)
        with _open(path, limits) as container:
            yield from _decode(container, path, limits, threads)
    except av.FFmpegError as error:
        raise VideoError(f"cannot be decoded: {error.strerror}") from None


@contextlib.contextmanager
def _open(path: Path, limits: ConfigDict) -> Iterator[Any]:
    # Given an open file and no protocol, FFmpeg has no way to open anything else.
    allowed = {"format_whitelist": _CONTAINERS, "protocol_whitelist": "none"}
    with path.open("rb") as file:
        try:
            container = av.open(file, container_options=allowed, metadata_errors="ignore")
        except (av.FFmpegError, OSError):
            raise VideoError(
                "is not a whole video file: it is truncated, or a web page, a playlist, "
                "audio only or an unknown format"
            ) from None
        with container:
            video, _ = _streams(container)
            _check_size(video.codec_context.width, video.codec_context.height, limits)
            yield container


def _streams(container: Any) -> tuple[Any, Any]:
    """The video stream, which cover art is not, and the best sound that has a decoder, or None."""
    cover = av.stream.Disposition.attached_pic
    videos = [stream for stream in container.streams.video if not stream.disposition & cover]
    if not videos:
        raise VideoError("has no video stream: it is audio only")
    if videos[0].codec_context is None:
        raise VideoError("uses a video codec that FFmpeg cannot decode")
    sounds = container.streams.best("audio"), *container.streams.audio
    return videos[0], next((sound for sound in sounds if sound and sound.codec_context), None)


def _check_size(width: int, height: int, limits: ConfigDict) -> None:
    if width * height > limits.pixels:
        raise VideoError(f"is {width}x{height}, over prep.limits.pixels ({limits.pixels:,})")


def _check_length(seconds: float, limits: ConfigDict) -> None:
    if seconds > limits.seconds:
        raise VideoError(f"is longer than prep.limits.seconds ({limits.seconds:g})")


def _survey(path: Path, limits: ConfigDict) -> None:
    """Reads the packets without decoding them, to refuse a long or cut-off file quickly."""
    av.logging.set_level(av.logging.ERROR)
    av.logging.set_skip_repeated(False)
    earliest, latest, last_is_partial = np.inf, -np.inf, False
    try:
        with av.logging.Capture() as log, _open(path, limits) as container:
            for packet in container.demux(*filter(None, _streams(container))):
                if packet.size:
                    last_is_partial = packet.is_corrupt
                # AVI may time a packet only by when it is decoded.
                if (stamp := packet.dts if packet.pts is None else packet.pts) is not None:
                    time = float(stamp * packet.time_base)
                    end = time + float((packet.duration or 0) * packet.time_base)
                    earliest, latest = min(earliest, time), max(latest, end)
                _check_length(latest - earliest, limits)
    finally:
        av.logging.set_level(None)  # Python's log handler can deadlock with decoder threads.
    if last_is_partial or any(sign in message for *_, message in log for sign in _CUT_OFF):
        raise VideoError("is truncated: the file ends in the middle of the video")


def _decode(
    container: Any, path: Path, limits: ConfigDict, threads: int
) -> Iterator[VideoFrame | Sound]:
    video, audio = _streams(container)
    if container.streams.audio and not audio:
        _log.warning("%s has no ASR: FFmpeg has no decoder for its sound.", printable(path))
    video.thread_type, video.thread_count = "AUTO", threads
    aspect, mixer = float(video.sample_aspect_ratio or 1), _Mixer()
    usual_seconds = 1 / float(video.guessed_rate or 25)
    sound, picture = _Clock(limits), _Clock(limits)
    # Reading a frame's matrix keeps the frame alive until a collection, so each is read once.
    turns: dict[int, Orientation] = {}
    for kind, frame in _frames(container, [video, audio] if audio else [video], path):
        if kind == "audio":
            start, _ = sound.span(frame.time, frame.samples / frame.sample_rate)
            yield Sound(start, mixer.mono(frame))
        else:
            _check_size(frame.width, frame.height, limits)
            seconds = float(frame.duration * video.time_base) if frame.duration else usual_seconds
            # AVI stores no time of showing, and FFmpeg's stand-in shuffles reordered frames.
            stamp = frame.dts if container.format.name == "avi" else frame.pts
            time = None if stamp is None else float(stamp * video.time_base)
            if frame.rotation not in turns:
                turns[frame.rotation] = Orientation.of(frame)
            yield VideoFrame(*picture.span(time, seconds), frame, aspect, turns[frame.rotation])


class _Clock:
    """Times one stream, through missing timestamps and those that start again in joined files."""

    def __init__(self, limits: ConfigDict) -> None:
        self._limits = limits
        self._first: float | None = None
        self._start = self._end = self._shift = 0.0

    def span(self, timestamp: float | None, seconds: float) -> tuple[float, float]:
        start = self._end if timestamp is None else timestamp + self._shift
        if self._first is None:
            self._first = start
        elif start < self._start - _RESTART_SECONDS:
            self._shift, start = self._shift + self._end - start, self._end
        _check_length(start - self._first, self._limits)
        self._start, self._end = start, start + seconds
        return self._start, self._end


def _frames(container: Any, streams: list[Any], path: Path) -> Iterator[tuple[str, Any]]:
    packets: collections.Counter[str] = collections.Counter()
    damaged: collections.Counter[str] = collections.Counter()
    for packet in container.demux(*streams):
        kind = packet.stream.type
        packets[kind] += 1
        try:
            frames = packet.decode()
        except av.FFmpegError as error:
            if kind == "video" and not isinstance(error, av.InvalidDataError):
                raise
            damaged[kind] += 1
        else:
            yield from ((kind, frame) for frame in frames)
    for kind, count in damaged.items():
        fault = f"{count} of {packets[kind]} {kind} packets do not decode"
        if count > _MOST_DAMAGED * packets[kind]:
            if kind == "video":
                raise VideoError(f"is corrupt: {fault}")
            _log.warning("%s loses speech: %s.", printable(path), fault)


class _Mixer:
    """Makes any channels one. Their rate or number may change part of the way through."""

    def __init__(self) -> None:
        self._resamplers: dict[tuple[str, str, int], av.AudioResampler] = {}
        self._products = np.zeros(())  # Of each channel with each, over the last seconds.

    def mono(self, frame: av.AudioFrame) -> np.ndarray:
        form = frame.format.name, frame.layout.name, frame.sample_rate
        count = len(frame.layout.channels)
        if form not in self._resamplers:
            self._resamplers = {form: av.AudioResampler("s16", frame.layout, AUDIO_RATE)}
            self._products = np.zeros((count, count))
        pieces = [piece.to_ndarray()[0] for piece in self._resamplers[form].resample(frame)]
        samples = np.concatenate([np.zeros(0), *pieces]).reshape(-1, count)
        self._products = self._products * np.exp(-len(samples) / _MEMORY) + samples.T @ samples
        # A silent channel would only dilute the others, and one of opposite phase cancel them.
        power = self._products.diagonal()
        opposed = self._products[power.argmax()] < -0.5 * np.sqrt(power * power.max())
        weights = np.where(opposed, -1, 1) / np.sum(power >= 0.01 * power.max())
        return np.clip(samples @ weights, -32768, 32767).round().astype(np.int16)
