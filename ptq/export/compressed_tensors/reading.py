"""An export as its consumers read it."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn

from ptq.errors import PtqError, explained, listing, warn
from ptq.execution.batches import device_of, float_dtype_of
from ptq.execution.paging import Stored
from ptq.export.compressed_tensors import rules, schemes
from ptq.export.compressed_tensors.layout import Layout, Piece
from ptq.layers import parts_of
from ptq.models import compressed
from ptq.models.stored_files import find_weights, read_json


def is_export(folder: Path) -> bool:
    """Whether the folder is such an export. If so, the package that reads it must be installed."""
    config = folder / "config.json"
    if found := config.is_file() and b'"compressed-tensors"' in config.read_bytes():
        compressed.require_installed()
    return found


def load_folder(model: nn.Module, folder: Path) -> nn.Module:
    """What transformers makes of the folder. `model` is the checkpoint that it came from."""
    rules.require_representable(model)
    export = Export(Layout(model), folder)
    rounding = (name for name, layer in export.layers.items() if parts_of(layer).inputs.rounds)
    stacks = set(map(export.layout.stack_of, rounding))
    if unrounded := [stack for stack in export.stacked_on_loading if stack in stacks]:
        warn(
            f"transformers leaves the inputs of experts in float ({listing(unrounded, 2)}), "
            "so this score is better than a server's. Without --exported they are quantized."
        )
    return export.loaded().to(device_of(model))


def _is_for_vllm(key: str) -> bool:
    """Whether a tensor is there for vLLM alone."""
    of_experts = ".experts." in key and key.endswith(("input_scale", "input_global_scale"))
    return of_experts or key.endswith((".k_scale", ".v_scale"))


class Export:
    """A folder, together with the layout of the model that it should hold."""

    def __init__(self, layout: Layout, folder: Path) -> None:
        self.layout, self.folder, self.layers = layout, folder, layout.layers
        self.config: Any = (read_json(str(folder), "config.json") or {}).get("quantization_config")
        files = find_weights(str(folder), ["model.safetensors"])
        if not files or not isinstance(self.config, dict):
            raise PtqError(f"{folder} lacks its model.safetensors, or its quantization_config")
        self.stored: dict[str, Stored] = {}
        for path in files:
            with explained(f"cannot read {path}"), safe_open(path, "pt") as file:
                self.stored |= {key: Stored(path, key) for key in file.keys()}  # noqa: SIM118

    def layer(self, name: str, piece: Piece) -> nn.Linear:
        """One piece of the layer `name`, built by compressed-tensors from the files alone."""
        rows, columns = self.layers[name].geometry.shape
        shape = len(range(rows)[piece.rows]), columns
        return compressed.load_layer(
            self.config, piece.name, shape, lambda key: self.stored[f"{piece.name}.{key}"]()
        )

    @cached_property
    def stacked_on_loading(self) -> list[str]:
        """The modules of quantized experts that transformers turns into float stacks.

        It never quantizes their inputs.
        """
        stacks = dict.fromkeys(filter(None, map(self.layout.stack_of, self.layers)))
        skeleton = self.layout.skeleton
        return [s for s in stacks if not compressed.builds_each_expert(skeleton.get_submodule(s))]

    @cached_property
    def transformers_reads_experts(self) -> bool:
        """transformers needs a rule for stacking the experts, and one scheme for them all."""
        if not self.stacked_on_loading:
            return True
        groups = self.config["config_groups"].values()
        of_experts = [g for g in groups if any("experts" in name for name in g["targets"])]
        first, *others = of_experts or [{}]
        weights = first.get("weights", {})
        known = {
            "float-quantized": weights.get("strategy") != "block",
            schemes.PACKED_INTEGERS: weights.get("symmetric"),
        }.get(first.get("format", ""))
        return bool(known) and not others and self.layout.naming.stacks_on_loading()

    def loaded(self) -> Any:
        """The model that transformers loads from the folder. No tensor may be missing or left over.

        Experts that transformers cannot read are unpacked by compressed-tensors, and handed to it.
        """
        model = self.layout.model
        tensors = None if self.transformers_reads_experts else dict(self._with_float_experts())
        loaded, report = compressed.load_model(self.folder, model, float_dtype_of(model), tensors)
        naming = self.layout.naming
        spare = {*naming.unloaded, *(naming.in_memory(key)[0] for key in naming.unloaded)}
        has_pooler = getattr(model, "pooler", True) is not None  # its class builds one regardless
        missing = {k for k in report["missing_keys"] if has_pooler or not k.startswith("pooler.")}
        if not has_pooler:
            loaded.pooler = None
        unexpected = {key for key in report["unexpected_keys"] if not _is_for_vllm(key)}
        problems = {
            "finds no": missing,
            "has no use for": unexpected - spare,
            "expects another shape of": {name for name, *_ in report["mismatched_keys"]},
        }
        for problem, names in problems.items():
            if names:
                raise PtqError(f"transformers {problem} {listing(sorted(names), 3)}")
        return loaded

    def expert_weights(self, stack: str, projection: str) -> Tensor:
        """One projection of all a module's experts, unpacked and stacked as transformers has it."""
        experts, weights = self.layout.stacks[stack], []
        for name in (f"{stack}.{index}.{projection}" for index in range(experts.num_experts)):
            weight = torch.cat([self.layer(name, p).weight.data for p in self.layout.pieces(name)])
            weights.append(weight.T if experts.transposed else weight)
        return torch.stack(weights)

    def _with_float_experts(self) -> Iterator[tuple[str, Tensor]]:
        layout, stacks = self.layout, self.stacked_on_loading
        own = [name for name in self.layers if layout.stack_of(name) in stacks]
        pieces = {piece.name for name in own for piece in layout.pieces(name)}
        for key, read in self.stored.items():
            if key.rpartition(".")[0] not in pieces:
                yield key, read()
        for stack in stacks:
            for projection in layout.stacks[stack].names:
                yield f"{stack}.{projection}", self.expert_weights(stack, projection)
