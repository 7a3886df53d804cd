"""An export as its consumers read it."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn

from ptq.equivalence import relative_l2
from ptq.errors import PtqError, explained, listing, warn
from ptq.execution.batches import device_of, float_dtype_of
from ptq.execution.paging import Stored
from ptq.export.compressed_tensors import rules
from ptq.export.compressed_tensors.consumers import transformers_reads_experts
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
    if unrounded := [stack for stack in export.layout.stacked_on_loading if stack in stacks]:
        warn(
            f"transformers leaves the inputs of experts in float ({listing(unrounded, 2)}), "
            "so this score is better than a server's. Without --exported they are quantized."
        )
    if any(layer.record.weights.via_fp8 for layer in export.layers.values()):
        warn(
            "transformers does not round int4 weights to FP8, as vLLM's W4A8 kernel does, so this "
            "score differs from a server's. Without --exported they are rounded."
        )
    return export.loaded().to(device_of(model))


def _is_for_vllm(key: str) -> bool:
    """Whether a tensor is there for vLLM alone."""
    of_experts = ".experts." in key and key.endswith(("input_scale", "input_global_scale"))
    return of_experts or key.endswith((".k_scale", ".v_scale", ".q_scale"))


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
        rows, columns = (
            self.layers.get(name) or self.layout.embeddings[name]
        ).record.geometry.shape
        shape = len(range(rows)[piece.rows]), columns

        def read(key: str) -> Tensor:
            is_left_out = key == "weight_shape" and piece.separator != "."
            return torch.tensor(shape) if is_left_out else self.stored[piece.key(key)]()

        return compressed.load_layer(self.config, piece.name, shape, read)

    def loaded(self) -> Any:
        """The model that transformers loads from the folder. No tensor may be missing or left over.

        What transformers cannot read is unpacked by compressed-tensors, and handed to it.
        """
        layout, model = self.layout, self.layout.model
        dtype, in_float = float_dtype_of(model), layout.unpacked_on_loading
        tensors = None
        if not transformers_reads_experts(layout) or (in_float and "dequantize" not in self.config):
            tensors = dict(self._unpacked(in_float))
        loaded, report = compressed.load_model(self.folder, model, dtype, tensors, in_float)
        naming = self.layout.naming
        spare = {*naming.unloaded, *(naming.in_memory(key)[0] for key in naming.unloaded)}
        has_pooler = getattr(model, "pooler", True) is not None  # its class builds one regardless
        missing = {k for k in report["missing_keys"] if has_pooler or not k.startswith("pooler.")}
        if not has_pooler:
            loaded.pooler = None
        unexpected = {key for key in report["unexpected_keys"] if not _is_for_vllm(key)}
        unexpected -= {key for key in unexpected if in_float and re.search("input_.*scale$", key)}
        problems = {
            "finds no": missing,
            "has no use for": unexpected - spare,
            "expects another shape of": {name for name, *_ in report["mismatched_keys"]},
        }
        for problem, names in problems.items():
            if names:
                raise PtqError(f"transformers {problem} {listing(sorted(names), 3)}")
        for name, piece in self._dense() if in_float else ():
            unpacked = self.layer(name, piece).to(dtype)
            if relative_l2(loaded.get_submodule(piece.loaded_as).weight, unpacked.weight) > 2**-7:
                raise PtqError(f"transformers unpacks {name} wrongly")
            if name in self.layers:  # this one rounds its inputs, as a server does
                loaded.set_submodule(piece.loaded_as, unpacked)
        return loaded

    def expert_weights(self, stack: str, projection: str) -> Tensor:
        """One projection of all a module's experts, unpacked and stacked as transformers has it."""
        experts, weights = self.layout.stacks[stack], []
        for name in (f"{stack}.{index}.{projection}" for index in range(experts.num_experts)):
            weight = torch.cat([self.layer(name, p).weight.data for p in self.layout.pieces(name)])
            weights.append(weight.T if experts.transposed else weight)
        return torch.stack(weights)

    def _dense(self) -> list[tuple[str, Piece]]:
        """The quantized layers and embeddings that are modules in transformers' model too."""
        stacks = self.layout.stacked_on_loading
        layers = [name for name in self.layers if self.layout.stack_of(name) not in stacks]
        return [(n, p) for n in (*layers, *self.layout.embeddings) for p in self.layout.pieces(n)]

    def _unpacked(self, dense_too: bool) -> Iterator[tuple[str, Tensor]]:
        """The folder's tensors, with the experts in float, and perhaps the other layers too."""
        layout, stacks = self.layout, self.layout.stacked_on_loading
        dense = self._dense() if dense_too else []
        own = [name for name in self.layers if layout.stack_of(name) in stacks]
        packed = {piece.key("") for name in own for piece in layout.pieces(name)}
        packed |= {piece.key("") for _, piece in dense}
        for key, read in self.stored.items():
            start = re.sub(r"(weight(_[a-z_]+)?|input_\w*scale|bias)$", "", key)
            if start not in packed:
                yield key, read()
        for name, piece in dense:
            layer = self.layer(name, piece)
            yield piece.key("weight"), layer.weight.data
            if layer.bias is not None:
                yield piece.key("bias"), layer.bias.data
        for stack in stacks:
            for projection in layout.stacks[stack].names:
                yield f"{stack}.{projection}", self.expert_weights(stack, projection)
                names = [
                    f"{stack}.{i}.{projection}" for i in range(layout.stacks[stack].num_experts)
                ]
                if self.layers[names[0]].bias is not None:
                    biases = [self.stored[layout.pieces(name)[0].key("bias")]() for name in names]
                    yield f"{stack}.{projection}_bias", torch.stack(biases)
