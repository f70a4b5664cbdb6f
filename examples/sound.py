"""Reads a sound file, and cuts it into the pieces that Whisper is to hear."""

from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

import av
import numpy as np

RATE = 16_000
WINDOW = 30 * RATE  # Whisper hears this much at a time.
SILENCE, LOUD = 1e-4, 0.1  # As the root of the mean square, where 1 is full scale.
VOICE = slice(20, 350)  # 200 to 3500 Hz, in the spectrum of a tenth of a second.
ABOVE_THE_ROOM = 1.5  # A syllable is at least this many times as loud as the noise behind it.


def read(path: str) -> tuple[np.ndarray, list[str]]:
    """The sound of any file that FFmpeg knows, in mono at Whisper's rate, and a note on each kind of loss."""
    if not Path(path).stat().st_size:
        raise ValueError("it is empty")
    frames, damaged, losses = [], 0, []
    with open(path, "rb") as file, av.open(file, "r") as container:
        if not container.streams.audio:
            raise ValueError("no audio stream")
        stream = container.streams.best("audio")
        try:
            for packet in container.demux(stream):
                try:
                    frames += packet.decode()
                except av.FFmpegError:
                    damaged += 1
        except av.FFmpegError as error:
            seconds = sum(frame.samples / frame.sample_rate for frame in frames)
            losses.append(f"FFmpeg cannot read beyond {seconds:.1f} s ({error.strerror})")
    if damaged:
        losses.append(f"{damaged} damaged packet{' is' if damaged == 1 else 's are'} left out")
    if losses and not frames:
        raise ValueError(losses[0])
    parts = [np.zeros(0, np.float32)]
    # A resampler takes one form of frame, and joined files or broadcasts change theirs midway.
    for _, alike in groupby(frames, lambda frame: (frame.sample_rate, frame.layout.name, frame.format.name)):
        resampler = av.AudioResampler("flt", "mono", RATE)
        parts += (part.to_ndarray()[0] for frame in [*alike, None] for part in resampler.resample(frame))
    return np.concatenate(parts), losses


def pieces(sound: np.ndarray) -> Iterator[np.ndarray]:
    """Cuts at the quietest fifth of a second in each window's last five seconds, so as not to cut a word."""
    search, pause = 5 * RATE, RATE // 5
    while len(sound) > WINDOW:
        loudness = np.square(sound[WINDOW - search : WINDOW]).reshape(-1, pause).sum(axis=1)
        piece, sound = np.split(sound, [WINDOW - search + int(loudness.argmin()) * pause + pause // 2])
        yield piece
    yield sound


def may_be_speech(piece: np.ndarray) -> bool:
    """False for silence and for a room's steady hiss or hum, for which Whisper would make up words."""
    tenths = piece[: len(piece) - len(piece) % (RATE // 10)].reshape(-1, RATE // 10)
    tenths = tenths[tenths.std(axis=1) > SILENCE]
    if not len(tenths) or tenths.std() > LOUD:
        return bool(len(tenths))
    levels = np.linalg.norm(np.fft.rfft(tenths * np.hanning(RATE // 10))[:, VOICE], axis=1)
    # A click fills one tenth of a second. A lone word in digital silence is too short to show what a room would be.
    return len(levels) < 10 or np.sum(levels > ABOVE_THE_ROOM * np.quantile(levels, 0.2)) > 1
