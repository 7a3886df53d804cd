"""Images, converted as the model's processor expects them."""

import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from ptq.errors import explained

SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm")
MOST_PIXELS = 2**26


def pixels(image: Any, processor: Any, channels: int, origin: str) -> dict[str, Tensor]:
    """Model inputs from a path, a PIL image, or a data set's `{"bytes": ...}`."""
    from PIL import Image, ImageOps

    with explained(f"cannot read the image {image if isinstance(image, Path) else f'in {origin}'}"):
        if isinstance(image, Mapping):
            image = io.BytesIO(image["bytes"])
        with image if isinstance(image, Image.Image) else Image.open(image) as opened:
            if opened.width * opened.height > MOST_PIXELS:  # checked before decoding
                size = f"{opened.width} x {opened.height}"
                raise ValueError(f"it is {size}, and the limit is {MOST_PIXELS:,} pixels")
            upright = ImageOps.exif_transpose(opened)
        if upright.mode.startswith("I;16"):  # convert() would clip, not rescale
            upright = upright.point(lambda value: value / 257)
        converted = upright.convert("L" if channels == 1 else "RGB")
        return {name: t[0] for name, t in processor(converted, return_tensors="pt").items()}
