"""Sound files, converted as the model's feature extractor expects them."""

import io
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from ptq.errors import PtqError, explained, needing

SUFFIXES = (".wav", ".flac", ".ogg", ".mp3")
_MOST_SECONDS = 30


class Clip(NamedTuple):
    """A recording, or a part of a long one."""

    recording: Any
    """A path, or a data set's `{"bytes": ...}`."""
    start: int
    stop: int
    """`start` and `stop` count frames."""
    is_whole: bool


def most_seconds(extractor: Any) -> float:
    """The length of a clip: no more than the feature extractor keeps."""
    frames = getattr(extractor, "max_length", None)  # of 10 ms each, as for a spectrogram model
    own = [getattr(extractor, key, None) for key in ("chunk_length", "max_length_s")]
    return min(filter(None, (_MOST_SECONDS, *own, frames and frames / 100)))


def clips_of(recording: Any, seconds: float, origin: str) -> list[Clip]:
    """The recording in equal parts of at most `seconds`. Only its header is read."""
    with _opened(recording, origin) as file:
        frames, count = file.frames, max(1, math.ceil(file.frames / (seconds * file.samplerate)))
    ends = (frames * index // count for index in range(count + 1))
    return [Clip(recording, start, stop, count == 1) for start, stop in pairwise(ends)]


def waveform(clip: Clip, rate: int, origin: str) -> Any:
    """The clip as a NumPy array: mono, and resampled to `rate`."""
    with needing("speech", "reading sound"):
        import soxr

    with _opened(clip.recording, origin) as file:
        file.seek(clip.start)
        wave = file.read(clip.stop - clip.start, dtype="float32", always_2d=True).mean(axis=1)
        if len(wave) < file.samplerate / 20:
            raise PtqError(f"{_name(clip.recording, origin)} is shorter than 50 ms")
        return soxr.resample(wave, file.samplerate, rate)


def features(clip: Clip, extractor: Any, origin: str) -> dict[str, Tensor]:
    """The inputs of a model that takes sound alone."""
    wave = waveform(clip, extractor.sampling_rate, origin)
    with explained(f"the model's feature extractor fails on {_name(clip.recording, origin)}"):
        inputs = extractor(wave, sampling_rate=extractor.sampling_rate, return_tensors="pt")
    return {key: tensor[0] for key, tensor in inputs.items()}


@contextmanager
def _opened(recording: Any, origin: str) -> Iterator[Any]:
    with needing("speech", "reading sound"):
        import soundfile

    with explained(f"cannot read {_name(recording, origin)}"):
        source = io.BytesIO(recording["bytes"]) if isinstance(recording, Mapping) else recording
        with soundfile.SoundFile(source) as file:
            yield file


def _name(recording: Any, origin: str) -> str:
    return f"the sound {recording if isinstance(recording, Path) else f'in {origin}'}"
