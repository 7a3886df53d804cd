"""Images, converted as the model's processor expects them."""

import io
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from ptq.errors import explained

SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm")
MOST_PIXELS = 2**26


def pixels(image: Any, processor: Any, channels: int, origin: str) -> dict[str, Tensor]:
    """The inputs of a model that takes an image alone."""
    converted = opened(image, origin).convert("L" if channels == 1 else "RGB")
    with explained(f"the model's image processor fails on {_name(image, origin)}"):
        return {name: t[0] for name, t in processor(converted, return_tensors="pt").items()}


def opened(image: Any, origin: str) -> Any:
    """An upright 8-bit PIL image, from a path, a PIL image, or a data set's `{"bytes": ...}`."""
    from PIL import Image, ImageOps

    with explained(f"cannot read {_name(image, origin)}"):
        if isinstance(image, Mapping):
            image = io.BytesIO(image["bytes"])
        with nullcontext(image) if isinstance(image, Image.Image) else Image.open(image) as file:
            if file.width * file.height > MOST_PIXELS:  # checked before decoding
                size = f"{file.width} x {file.height}"
                raise ValueError(f"it is {size}, and the limit is {MOST_PIXELS:,} pixels")
            upright = ImageOps.exif_transpose(file)
        # PIL's own conversion would clip these at 255. It reads a 16-bit PGM as 32-bit integers.
        if upright.mode.startswith("I;16") or (upright.mode == "I" and file.format == "PPM"):
            return Image.fromarray((np.asarray(upright) / 257).round().astype(np.uint8))
        if upright.mode in ("I", "F"):
            raise ValueError(
                "it has 32-bit values, whose range is unknown. Save it in 8 or 16 bits"
            )
        return upright


def _name(image: Any, origin: str) -> str:
    return f"the image {image}" if isinstance(image, Path) else f"an image in {origin}"
