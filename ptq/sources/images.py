"""Images, converted as the model's processor expects them."""

import io
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from ptq.errors import explained, listing, warn

SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm")
METADATA = ("metadata.csv", "metadata.jsonl")


def image_files(folder: Path) -> list[Path]:
    """The images in a folder and below it, in name order. Other files are counted in a warning."""
    images, strays = [], []
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        for name in names:
            # macOS leaves a ._name.jpg beside each image on a foreign disk.
            if name.lower().endswith(SUFFIXES) and not name.startswith("."):
                images.append(Path(parent, name))
            elif name not in METADATA:
                strays.append(name)
    if strays and images:
        some = listing(sorted(strays), 3)
        warn(f"skipped {len(strays)} files in {folder} that are not images: {some}")
    return sorted(images)


def pixels(image: Any, processor: Any, channels: int, origin: str) -> dict[str, Tensor]:
    """Model inputs from a path, a PIL image, or a data set's `{"bytes": ...}`."""
    from PIL import Image, ImageOps

    with explained(f"cannot read the image {image if isinstance(image, Path) else f'in {origin}'}"):
        if isinstance(image, Mapping):
            image = io.BytesIO(image["bytes"])
        with image if isinstance(image, Image.Image) else Image.open(image) as opened:
            upright = ImageOps.exif_transpose(opened)
        if upright.mode.startswith("I;16"):  # convert() would clip, not rescale
            upright = upright.point(lambda value: value / 257)
        converted = upright.convert("L" if channels == 1 else "RGB")
        return {name: t[0] for name, t in processor(converted, return_tensors="pt").items()}
