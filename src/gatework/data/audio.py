"""A recording as a log-mel spectrogram.

Windows and bands are set in seconds and hertz, so recordings at any sampling rate give the same picture, without
resampling.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

BANDS = 40
MAX_SECONDS = 300
MAX_HERTZ = 8000.0  # speech has little above this

_WINDOW_SECONDS, _HOP_SECONDS = 0.025, 0.01
_LOWEST_HERTZ = 60.0
_RATES = range(2_000, 384_001)
_DECIBELS = 70.0  # below the loudest point, where silence begins
_FRAMES_AT_ONCE = 1000


def highest_frequency(path: Path) -> float:
    with _opened(path) as sound:
        return min(MAX_HERTZ, float(sound.samplerate) / 2)


def read_spectrogram(path: Path, top: float) -> NDArray[np.float32]:
    """[frames, BANDS] up to `top` hertz, from 0 for silence to 1 at the loudest point. Channels are averaged."""
    with _opened(path) as sound:
        rate = sound.samplerate
        if rate < 2 * top:
            raise ValueError(
                f"{path} is sampled at {rate:,} Hz, so it lacks frequencies that the model listens to. "
                f"Record at {2 * top:,.0f} Hz or more, or train with recordings like this one."
            )
        samples = sound.read(dtype="float32", always_2d=True).mean(axis=1)
    if not len(samples) or not np.isfinite(samples).all():
        raise ValueError(f"{path} holds {'NaN or infinite' if len(samples) else 'no'} samples. Leave it out.")
    return log_mel(samples, rate, top)


def log_mel(samples: NDArray[np.float32], rate: int, top: float) -> NDArray[np.float32]:
    width = round(_WINDOW_SECONDS * rate)
    starts = np.arange(0, len(samples), _HOP_SECONDS * rate).round().astype(np.int64)
    centred = np.pad(samples - samples.mean(dtype=np.float64), (width // 2, width))
    frames = np.lib.stride_tricks.sliding_window_view(centred, width)
    window, filters = np.hanning(width + 1)[:-1], _mel_filters(rate, 2 * width, top)
    power = np.concatenate(
        [
            np.abs(np.fft.rfft(frames[starts[at : at + _FRAMES_AT_ONCE]] * window, 2 * width)) ** 2 @ filters
            for at in range(0, len(starts), _FRAMES_AT_ONCE)
        ]
    )
    relative = np.maximum(power / max(power.max(), 1e-12), 10 ** (-_DECIBELS / 10))
    spectrogram: NDArray[np.float32] = (1 + 10 * np.log10(relative) / _DECIBELS).astype(np.float32)
    return spectrogram


@lru_cache(maxsize=8)
def _mel_filters(rate: int, size: int, top: float) -> NDArray[np.float64]:
    """[frequencies, BANDS]: triangles that are evenly spaced in log(1 + hertz / 700)."""
    low, high = np.log1p(np.array([_LOWEST_HERTZ, top]) / 700)
    places = (np.log1p(np.fft.rfftfreq(size, 1 / rate) / 700) - low) / (high - low) * (BANDS + 1)
    filters: NDArray[np.float64] = np.maximum(0, 1 - np.abs(places[:, None] - np.arange(1, BANDS + 1)))
    return filters


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        import soundfile
    except ModuleNotFoundError:
        raise ModuleNotFoundError("Reading audio needs the audio extra's package: pip install soundfile") from None
    try:
        with soundfile.SoundFile(path) as sound:
            if sound.samplerate not in _RATES:
                raise ValueError(f"{path} is sampled at {sound.samplerate:,} Hz. Resample it to 16,000 Hz.")
            if sound.frames > MAX_SECONDS * sound.samplerate:
                raise ValueError(f"{path} is longer than {MAX_SECONDS} seconds, which is the limit. Cut it up.")
            yield sound
    except (soundfile.SoundFileError, TypeError) as error:  # the second is for a .raw file, which has no header
        cause = str(getattr(error, "error_string", error)).rstrip(".")
        raise ValueError(f"Cannot read {path} as audio: {cause}. Save it as WAV, FLAC, Ogg or MP3.") from None
