"""A model's tensors under the names, and in the layouts, that it was published in.

transformers renames tensors as it loads them, and stacks or splits some. Servers read the files as
they were published, so an export undoes that, by transformers' own rules.
"""

import copy
import re
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from ptq.layers.experts import Experts

_USUAL_PROJECTIONS = {"gate_up_proj": ["gate_proj", "up_proj"]}


def stacks_experts(converter: Any) -> bool:
    """Whether this rule of transformers' stacks experts that were published one by one."""
    steps = [(type(step).__name__, getattr(step, "dim", None)) for step in converter.operations]
    return steps in ([("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)])


class Naming:
    def __init__(self, model: Any, keys: Collection[str]) -> None:
        """`keys` are the names in the source's files. With none, transformers' defaults apply."""
        from transformers import core_model_loading as loading
        from transformers.conversion_mapping import get_model_conversion_mapping

        transforms: Any = get_model_conversion_mapping(model, add_legacy=bool(keys))
        self._converters = [t for t in transforms if isinstance(t, loading.WeightConverter)]
        self._renamings = [t for t in transforms if t not in self._converters]
        self._model, self._state = copy.copy(model), model.state_dict()
        self.renamed: dict[str, str] = {}
        """For each tensor that is published as it is in memory, its published name."""
        self.unloaded: list[str] = []
        """The published tensors that the model has no place for, such as a draft head's."""
        for key in keys:
            name, converted = self.in_memory(key)
            if name not in self._state:
                self.unloaded.append(key)
            elif not converted:
                self.renamed[name] = key
        if keys:
            used = [t for t in transforms if t.was_used()]
        else:
            used = [t for t in transforms if not isinstance(t, loading.PrefixChange)]
        self._model._weight_conversions = used
        self._undone: Any = [t.reverse_transform() for t in used[::-1] if t in self._converters]
        self._unnamed: Any = [t.reverse_transform() for t in used[::-1] if t in self._renamings]

    def in_memory(self, key: str) -> tuple[str, bool]:
        """The name that transformers loads a tensor under, and whether it converts the tensor."""
        from transformers.core_model_loading import rename_source_key

        name, pattern = rename_source_key(
            key, self._renamings, self._converters, self._model.base_model_prefix, self._state
        )
        if key in self._state and name not in self._state:
            return key, False
        return name, bool(pattern)

    def publish(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Convert tensors of the state dict. Those that are published fused must come together."""
        from transformers.core_model_loading import revert_weight_conversion

        rest = {name: tensor for name, tensor in tensors.items() if name not in self.renamed}
        renamed = {self.renamed[name]: t for name, t in tensors.items() if name in self.renamed}
        return renamed | revert_weight_conversion(self._model, rest)

    def layer(self, name: str) -> str | None:
        """A layer's published name. None if its weight is published fused, split or permuted."""
        from transformers.core_model_loading import apply_converters

        weight = f"{name}.weight"
        if weight not in self.renamed and apply_converters(weight, self._undone)[1]:
            return None
        (key,) = self.publish({weight: torch.empty(0)})
        return key.removesuffix(".weight") if key.endswith(".weight") else None

    def parts_of(self, name: str) -> list[str]:
        """The published names of the layers that a float layer is fused into or split into."""
        from transformers.core_model_loading import apply_converters, apply_renamings

        key, pattern = apply_converters(f"{name}.weight", self._undone)
        found = [
            key.replace(converter.target_patterns[0], target)
            for converter in self._undone
            for target in converter.target_patterns * (pattern in converter.source_patterns)
        ]
        return [apply_renamings(key, self._unnamed).removesuffix(".weight") for key in found]

    def module(self, name: str) -> str:
        """The published name of a module that holds layers, going by theirs."""
        for key, published in self.renamed.items():
            if key.startswith(f"{name}.") and published.endswith(inner := key.removeprefix(name)):
                return published.removesuffix(inner)
        (key,) = self.publish({f"{name}.tensor": torch.empty(0)})
        return key.removesuffix(".tensor")

    def experts(self, name: str, count: int) -> str | None:
        """The published name of a module of experts. None if its layout is not a usual one."""
        key, *_ = self.publish({f"{name}.down_proj": torch.empty(count, 1, 1, device="meta")})
        # Granite publishes its stacks as two layers. Quantized, servers take them one by one.
        stacks = r"experts\.(0\.\w+\.weight|down_proj(\.weight)?)|output_linear\.weight"
        found = re.fullmatch(rf"(.*)\.({stacks})", key)
        return found and f"{found[1]}.experts"

    def projections(self, stack: str) -> list[str]:
        """The published names, within an expert, of the equal runs of rows in one of its layers."""
        return self._stacked_from(stack) or _USUAL_PROJECTIONS.get(stack, [stack])

    def converts(self) -> bool:
        """Whether transformers fuses, splits or stacks any of the tensors as it loads them."""
        return bool(self._undone)

    def stacks_on_loading(self) -> bool:
        """Whether transformers has a rule to load this model's experts from a tensor for each."""
        return bool(self._stacked_from("down_proj"))

    def obstacles(self, layers: Collection[str], stacks: Mapping[str, Experts]) -> dict[str, str]:
        """Those of `layers` that cannot be published quantized, each with the reason."""
        found = {}
        for name in layers:
            stack = name.rsplit(".", 2)[0]
            if stack not in stacks and self.layer(name) is None:
                found[name] = "its weight is published in another layout than it has in memory"
        for stack, experts in stacks.items():
            if self.experts(stack, experts.num_experts) is None:
                reason = "its experts are published in a layout that has no quantized form"
                found |= {name: reason for name in layers if name.startswith(f"{stack}.")}
        return found

    def _stacked_from(self, stack: str) -> list[str]:
        for converter in self._converters:
            parts = [re.search(r"\*\.(\w+)\.weight", p) for p in converter.source_patterns]
            if stacks_experts(converter) and converter.target_patterns[0].endswith(f".{stack}"):
                return [part[1] for part in parts if part]
        return []
