"""The record that describes a target: the program that will run the quantized model."""

from collections.abc import Collection, Mapping, Set
from dataclasses import dataclass, field
from typing import Literal

from ptq.recipe.patterns import matches


@dataclass(frozen=True, eq=False)
class Target:
    name: str
    """As `--target` and the recipe key `server` spell it."""
    title: str
    """As messages spell it."""
    export: str
    """The export format that it reads."""
    recipes: tuple[str, ...]
    """Built-in recipes that it runs, in order. `--target` chooses the first with the bits asked."""
    accepts: Set[str]
    """The features that it can represent. A repair that needs any other is not offered."""
    release: str | None = None
    """A release that takes its exports. None if that depends on the file."""
    evidence: Literal["oldest", "checked", "read"] = "read"
    """How that is known: it is the `oldest` that loads them; exports were `checked` with its own
    code; or its rules were only `read` in its source or its manual."""
    fused: tuple[tuple[str, ...], ...] = ()
    """The layers that it runs as one, as endings of names under one parent. The first match wins.

    They are quantized alike or not at all, and share each scale that covers a whole tensor.
    """
    in_float: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """For each kind of layer that it cannot run quantized, the patterns of its names."""
    shares_inputs: bool = False
    """Whether each pass over an input costs it time, so that there should be few.

    Layers with one input then get one multiplier. A linear layer is shifted only if it has no
    multiplier of its own to apply, or is a tied head, whose matmul dwarfs that pass.
    """

    def fused_groups(self, names: Collection[str]) -> list[list[str]]:
        """The sets of two or more of `names` that the target runs as one layer."""
        groups, left = [], dict.fromkeys(names)
        for endings in self.fused:
            parents = dict.fromkeys(
                name.removesuffix(ending)
                for name in left
                for ending in endings
                if f".{name}".endswith(f".{ending}")
            )
            for parent in parents:
                if len(group := [parent + e for e in endings if parent + e in left]) > 1:
                    groups.append(group)
                    for name in group:
                        del left[name]
        return groups

    def why_float(self, name: str) -> str | None:
        """Why the target needs this layer in float, if it does."""
        for kind, patterns in self.in_float.items():
            if any(matches(pattern, [name]) for pattern in patterns):
                return f"{self.title} runs {kind} in float"
        return None
