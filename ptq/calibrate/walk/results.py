"""What calibrating one block gives, and its form as plain tensors for the journal."""

import json
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ptq.calibrate.transform.folded import Folded
from ptq.calibrate.transform.rotating import Rotation
from ptq.calibrate.walk.journal import Packed
from ptq.errors import warn
from ptq.execution.batches import device_of
from ptq.execution.signature import dtype_name, dtype_named
from ptq.layers import QuantLayer, build_layer
from ptq.layers.records import TENSORS, LayerRecord


@dataclass
class BlockResult:
    layers: dict[str, QuantLayer]
    folded: Folded
    warnings: list[str]

    def with_names_only(self) -> "BlockResult":
        names: Any = dict.fromkeys(self.layers)
        return BlockResult(names, self.folded, self.warnings)

    def packed(self, model: nn.Module) -> Packed:
        tensors, layers = self.folded.named(model), {}
        for name, layer in self.layers.items():
            tensors |= {tensor_name(name, key): t for key, t in layer.state_dict().items()}
            layers[name] = [layer.record.model_dump(mode="json"), dtype_name(layer.float_dtype)]
        tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
        rest = {"layers": layers, "warnings": self.warnings, "rotations": self.folded.rotations}
        return Packed(tensors, json.dumps(rest))

    @classmethod
    def unpacked(cls, model: nn.Module, packed: Packed) -> "BlockResult":
        """Rebuild a result from an interrupted run, and issue its warnings again here."""
        rest = json.loads(packed.json)
        tensors = {name: t.to(_device_for(name, model)) for name, t in packed.tensors.items()}
        for message in rest["warnings"]:
            warn(message)
        layers = {}
        for name, (record, dtype) in rest["layers"].items():
            own = {key: tensors.get(tensor_name(name, key)) for key in (*TENSORS, "bias")}
            layers[name] = build_layer(LayerRecord(**record), own, dtype_named(dtype))
        folded = Folded.from_named(model, tensors)
        folded.rotations = [Rotation(*fields) for fields in rest.get("rotations", ())]
        return cls(layers, folded, rest["warnings"])


def _device_for(name: str, model: nn.Module) -> torch.device:
    """The device of the module in a tensor's name, which is `kind:module:key`."""
    return device_of(model.get_submodule(name.partition(":")[2].rpartition(":")[0]))


def tensor_name(layer: str, key: str) -> str:
    return f"layer:{layer}:{key}"
