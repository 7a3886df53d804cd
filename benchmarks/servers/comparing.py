"""Compares a model that a server has loaded with the checkpoint, by value and not by name.

Each of the server's weights is decoded by the scheme that the server matched to it. Every row of
every quantized layer of ours has to be among those rows, in a layer that treats its input alike.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


class Row(NamedTuple):
    values: Tensor
    bias: float | None
    inputs: dict[str, Any]


def faults(model: Any, layers: dict[str, Any]) -> Iterator[str]:
    """`layers` is from what check.py's `meant_by` returns."""
    rows, used = {}, set()
    for name, module in model.named_modules():
        if getattr(module, "matched", None):
            rows |= {_key(row.values): (name, row) for row in _rows(module)}
        elif _rotation(module):
            yield f"{name} is in float, and rotated"
    for name, layer in layers.items():
        found = [rows.get(_key(row)) for row in layer["weight"]]
        used.update(each[0] for each in found if each)
        if not all(found):
            yield f"no layer has the weights of {name}"
        elif fault := _difference([row for _, row in found], layer):
            yield f"{name} has another {fault}"
    for name in {name for name, _ in rows.values()} - used:
        yield f"{name} is quantized, and holds none of our layers"
    for name, parameter in model.named_parameters():
        is_used = parameter.numel() and not name.endswith(("_shape", "position_ids"))
        if is_used and parameter.float().isnan().all():
            yield f"{name} is not loaded"


def _difference(rows: list[Row], layer: dict[str, Any]) -> str | None:
    width = layer["weight"].shape[1]  # a server may pad a row
    if not torch.allclose(torch.stack([r.values[:width] for r in rows]), layer["weight"], 2**-7, 0):
        return "weight"
    if layer["bias"] is not None:
        biases = torch.tensor([row.bias or 0.0 for row in rows], dtype=torch.float32)
        if not torch.allclose(biases, layer["bias"], 2**-7, 0):
            return "bias"
    for key, value in layer["inputs"].items():
        if any(row.inputs[key] != value for row in rows):
            return f"{key}: {rows[-1].inputs[key]} for {value}"
    return None


def cache_scales(model: Any) -> list[dict[str, float]]:
    return [
        {key: p.item() for key, p in module.named_parameters(recurse=False) if "_scale" in key}
        for module in model.modules()
        if "k_scale" in module._parameters
    ]


def cache_faults(found: list[dict[str, float]], meant: list[dict[str, float]]) -> Iterator[str]:
    """Each attention that we round has to find its scales, in the order of the layers."""
    left = iter(found)
    for index, scales in enumerate(meant):
        if not any(all(scales.get(k, v) == v for k, v in theirs.items()) for theirs in left):
            yield f"attention {index} does not get its cache's scales"


def _key(row: Tensor) -> bytes:
    """Signs survive the rounding of scales to 16 bits, and 128 of them tell rows apart."""
    return row[:128].sign().to(torch.int8).numpy().tobytes()


def _rotation(module: Any) -> int | None:
    parts = getattr(getattr(module, "quant_method", None), "input_tfms", None)
    return parts[0].scheme.head_dim if parts else None


def _rows(module: Any) -> Iterator[Row]:
    own = dict(module.named_parameters(recurse=False))
    if not any(key.startswith("w13_") for key in own):
        yield from _layer_rows(module, {key: p.data for key, p in own.items()})
    for prefix in ("w13_", "w2_"):
        stacks = {k.removeprefix(prefix): p for k, p in own.items() if k.startswith(prefix)}
        for index in range(len(stacks.get("weight_scale", ()))):
            expert = {
                key: p.data[index].t() if getattr(p, "is_transposed", False) else p.data[index]
                for key, p in stacks.items()
            }
            yield from _layer_rows(module, expert)


def _layer_rows(module: Any, tensors: dict[str, Tensor]) -> Iterator[Row]:
    args = module.matched["input_activations"]
    inputs = {
        "input scheme": args and (f"{args.type}{args.num_bits}", args.strategy, args.group_size),
        "rotation": _rotation(module),
        "input scale": tensors["input_scale"].max().item() if "input_scale" in tensors else None,
    }
    if "input_global_scale" in tensors:
        inputs["input scale"] = 1 / tensors["input_global_scale"].max().item()
    weight, bias = _decoded(tensors, module.matched["weights"]), tensors.get("bias")
    for values, term in zip(
        weight, [None] * len(weight) if bias is None else bias.tolist(), strict=True
    ):
        yield Row(values, term, inputs)


def _decoded(tensors: dict[str, Tensor], args: Any) -> Tensor:
    codes, scale = tensors.get("weight_packed", tensors.get("weight")), tensors["weight_scale"]
    if codes.dtype == torch.int32:
        codes = _fields(codes, args.num_bits) - 2 ** (args.num_bits - 1)
    elif codes.dtype == torch.uint8:
        codes = _E2M1[_fields(codes, 4)]
    scale = 2 ** (scale.float() - 127) if scale.dtype == torch.uint8 else scale.float()

    def spread(grid: Tensor) -> Tensor:
        grid = grid.reshape(len(grid), -1)
        block = [-(-size // count) for size, count in zip(codes.shape, grid.shape, strict=True)]
        height, width = args.block_structure or block
        wide = grid.repeat_interleave(height, 0).repeat_interleave(width, 1)
        return wide[: len(codes), : codes.shape[1]]

    weight = codes.float()
    if not args.symmetric:
        weight -= spread(_fields(tensors["weight_zero_point"].T, 4).T - 8)
    weight *= spread(scale.reshape(-1) if scale.dim() == 0 else scale)
    if "weight_global_scale" in tensors:
        weight /= spread(tensors["weight_global_scale"].reshape(-1))
    return weight


def _fields(words: Tensor, bits: int) -> Tensor:
    """The unsigned fields that each word is packed from, lowest first."""
    shifts = torch.arange(0, 8 * words.itemsize, bits)
    return ((words.long()[..., None] >> shifts) & (2**bits - 1)).flatten(1)
