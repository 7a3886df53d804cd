"""What ComfyUI's version of an architecture looks like, from the side of diffusers' version."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

Config = Mapping[str, Any]
_NOTHING: Config = MappingProxyType({})


class Source(NamedTuple):
    """The modules of the exported model that make up one of ComfyUI's."""

    parts: tuple[str, ...]
    """Their rows are stacked in this order."""
    swapped: bool = False
    """The output is a scale and then a shift in diffusers, and the other way round in ComfyUI."""
    weight_key: str = "weight"


class Layout(NamedTuple):
    """ComfyUI reads no config. It infers some of one from the tensors, and assumes the rest."""

    modules: Mapping[str, Source] = _NOTHING
    """By ComfyUI's names; a model may lack some. Empty if the model's own names are ComfyUI's."""
    sizes: Config = _NOTHING
    """Assumed values that show in the tensors' shapes, so ComfyUI fails to load any other."""
    settings: Config = _NOTHING
    """Assumed values that do not show, so ComfyUI would load any other and compute wrongly."""
    markers: tuple[str, ...] = ()
    """Empty tensors, whose presence tells ComfyUI of a setting."""


Names = Mapping[str, str | tuple[str, ...] | Source]


def under(theirs: str, ours: str, names: Names) -> dict[str, Source]:
    """Put ComfyUI's names after the prefix `theirs`, and the model's after the prefix `ours`."""
    modules = {}
    for name, source in names.items():
        if not isinstance(source, Source):
            source = Source((source,) if isinstance(source, str) else source)
        modules[theirs + name] = source._replace(parts=tuple(ours + p for p in source.parts))
    return modules


def blocks(theirs: str, ours: str, count: int, names: Names) -> dict[str, Source]:
    """Repeat a block's names for each entry of a list of blocks."""
    each = (under(f"{theirs}.{index}.", f"{ours}.{index}.", names) for index in range(count))
    return {name: source for block in each for name, source in block.items()}
