"""From audio files to Kaldi's filterbanks. Importing this needs no torch."""

from __future__ import annotations

import functools
import io
import os
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import kaldi_native_fbank as knf
import numpy as np
import soundfile
import soxr
from numpy.typing import NDArray

from onward.recipes.formats import text
from onward.recipes.formats.speech.utterance import Utterance

RATE, BINS, FRAMES_A_SECOND = 16_000, 80, 100
SUFFIXES = (".wav", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aiff", ".aif", ".sph")
LONGEST_SECONDS = 300
_QUIETEST = 1e-6
Samples = NDArray[np.float32]


class Unusable(Exception):
    """With a kind of reason, which summaries count, and the particulars."""

    def __init__(self, kind: str, detail: str = "") -> None:
        super().__init__(kind, detail)


class _Onwards(soundfile.SoundFile):  # type: ignore[misc]
    """soundfile seeks after each read if it may, and an MP3 decoder loses a few frames at each seek."""

    def seekable(self) -> bool:
        return False


def files_in(paths: Sequence[Path]) -> list[str]:
    files = []
    for path in paths:
        found = sorted(text.walk(path)) if path.is_dir() else []
        files += [str(one) for one in found if one.suffix.lower() in SUFFIXES] or [str(path)]
    return files


@functools.lru_cache(1)  # a recording's segments follow one another
def _output_of(command: str) -> bytes:
    done = subprocess.run(command, shell=True, capture_output=True, stdin=subprocess.DEVNULL)
    if done.returncode:
        raise Unusable("its command failed", done.stderr.decode(errors="replace").strip()[-200:])
    return done.stdout


@contextmanager
def opened(audio: str, *, is_command: bool = False) -> Iterator[Any]:
    if not is_command and not os.path.isfile(audio):
        raise Unusable("its audio is missing", audio)
    try:
        with _Onwards(io.BytesIO(_output_of(audio)) if is_command else os.fsencode(audio)) as file:
            if not 1000 <= file.samplerate <= 768_000:
                raise ValueError(f"its rate is {file.samplerate} Hz")
            yield file
    except (soundfile.SoundFileError, OSError, ValueError, TypeError) as error:
        raise Unusable("its audio cannot be read", f"{audio}: {getattr(error, 'error_string', error)}") from None


def _mono(file: Any, count: int, channel: int | None = None) -> Samples:
    channels = file.read(count, "float32", always_2d=True)
    if not (np.abs(channels) < 1e10).all():
        raise Unusable("its audio has NaN or infinite samples")
    samples: Samples = channels[:, channel] if channel is not None and channel < file.channels else channels.mean(1)
    return samples


def read(utterance: Utterance) -> tuple[Samples, int]:
    """The samples and their rate."""
    with opened(utterance.audio, is_command=utterance.is_command) as file:
        rate = file.samplerate
        first = max(0, round(utterance.start * rate))
        last = file.frames if utterance.end is None else min(file.frames, round(utterance.end * rate))
        if utterance.end is not None and utterance.end > file.frames / rate + 0.5:
            raise Unusable("it ends after its recording", f"at {utterance.end:g} s of {file.frames / rate:g} s")
        if last - first > LONGEST_SECONDS * rate:
            raise Unusable(f"it is longer than {LONGEST_SECONDS} s", "cut it into segments")
        if first:
            file.seek(min(first, file.frames))
        samples = _mono(file, max(0, last - first), utterance.channel)
    if len(samples) < rate // 25:
        raise Unusable("its audio is empty")
    if is_silent(samples):
        raise Unusable("its audio is silent")
    return samples, rate


def is_silent(samples: Samples) -> bool:
    return bool(np.ptp(samples) < _QUIETEST)


def pieces(path: str, longest: float) -> Iterator[tuple[Samples, int]]:
    """A file of any length, cut at its quietest places."""
    with opened(path) as file:
        rate, held = file.samplerate, np.empty(0, np.float32)
        most, hop = int(longest * rate), rate // 50
        while True:
            # Half as much again is looked at, so that no sliver is left at the end.
            held = np.concatenate([held, _mono(file, most * 3 // 2 - len(held))])
            if len(held) < most * 3 // 2:
                break
            energy = np.square(held[: most // hop * hop]).reshape(-1, hop).sum(1)
            smoothed = np.convolve(energy, np.hanning(11), "same")[(skipped := len(energy) // 4) : -5]
            cut = (skipped + int(smoothed.argmin())) * hop
            yield held[:cut], rate
            held = held[cut:]
    if len(held) >= rate // 25:
        yield held, rate


def filterbank(samples: Samples, rate: int, speed: float = 1.0) -> NDArray[np.float16]:
    """Frames × bins, with lhotse's settings."""
    if rate * speed != RATE:
        samples = soxr.resample(samples, rate * speed, RATE)
    options = knf.FbankOptions()
    options.frame_opts.dither, options.frame_opts.snip_edges = 0.0, False
    options.mel_opts.num_bins, options.mel_opts.high_freq = BINS, -400.0
    bank = knf.OnlineFbank(options)
    bank.accept_waveform(RATE, samples.tolist())
    bank.input_finished()
    return np.array([bank.get_frame(frame) for frame in range(bank.num_frames_ready)], np.float16)
