"""Sound files, converted as the model's feature extractor expects them."""

import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from ptq.errors import PtqError, explained

SUFFIXES = (".wav", ".flac", ".ogg", ".mp3")
MOST_SECONDS = 30


class Clip(NamedTuple):
    inputs: dict[str, Tensor]
    is_whole: bool
    """False if it was cut short, so that its transcript says more than it does."""


def read_clip(clip: Any, extractor: Any, origin: str) -> Clip:
    """Model inputs from a path or a data set's `{"bytes": ...}`: mono, resampled, and cut short."""
    import soundfile
    import soxr

    name = clip if isinstance(clip, Path) else f"in {origin}"
    with explained(f"cannot read the sound {name}"):
        with soundfile.SoundFile(
            io.BytesIO(clip["bytes"]) if isinstance(clip, Mapping) else clip
        ) as file:
            rate, is_whole = file.samplerate, file.frames <= MOST_SECONDS * file.samplerate
            wave = file.read(MOST_SECONDS * rate, dtype="float32", always_2d=True).mean(axis=1)
        if len(wave) < rate / 20:
            raise PtqError(f"the sound {name} is shorter than 50 ms")
        wave = soxr.resample(wave, rate, extractor.sampling_rate)
        inputs = extractor(wave, sampling_rate=extractor.sampling_rate, return_tensors="pt")
        return Clip({key: tensor[0] for key, tensor in inputs.items()}, is_whole)
