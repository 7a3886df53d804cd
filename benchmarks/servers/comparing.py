"""Compares a model that a server has loaded with the checkpoint, by value and not by name.

Each of the server's weights is decoded by the scheme that the server matched to it. Every row of
every quantized layer of ours has to be among those rows, in a layer that treats its input alike,
and in the place where the server puts that row of the float model.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


Place = tuple[str, str, int, int]
"""Where a server holds a row: the module, the stack of experts in it, the expert and the row."""


class Row(NamedTuple):
    values: Tensor
    bias: float | None
    inputs: dict[str, Any]


def float_places(model: Any, weights: dict[str, Tensor]) -> dict[str, list[list[Place]]]:
    """For each row of each of our float weights, its places in the server's float model."""
    places = defaultdict(list)
    for name, module in model.named_modules():
        for stack, expert, tensors in _matrices(module):
            if "weight" in tensors and tensors["weight"].dim() == 2:
                for index, key in enumerate(_keys(tensors["weight"])):
                    places[key].append((name, stack, expert, index))
    return {name: [places[key] for key in _keys(weight)] for name, weight in weights.items()}


def faults(
    model: Any, layers: dict[str, Any], in_float: dict[str, list[list[Place]]]
) -> Iterator[str]:
    """`layers` is from what exporting.py's `meant_by` returns, and `in_float` from the above."""
    rows, places, used = dict[Place, Row](), defaultdict(list), set()
    for name, module in model.named_modules():
        if not getattr(module, "matched", None):
            if _rotation(module):
                yield f"{name} is in float, and rotated"
            continue
        for stack, expert, tensors in _matrices(module):
            weight = _decoded(tensors, module.matched["weights"], _takes_cutlass_w4a8(module))
            own = _inputs(module, tensors)
            biases = tensors["bias"].tolist() if "bias" in tensors else [None] * len(weight)
            if stack == "w13_" and _is_up_first(module):
                weight = weight.roll(len(weight) // 2, 0)
            for index, (key, values) in enumerate(zip(_keys(weight), weight, strict=True)):
                rows[name, stack, expert, index] = Row(values, biases[index], own)
                places[key].append((name, stack, expert, index))
    for name, layer in layers.items():
        found = [places[key] for key in _keys(layer["weight"])]
        used.update(place[0] for own in found for place in own)
        kept = [set(own) & set(usual) for own, usual in zip(found, in_float[name], strict=True)]
        if not all(found):
            yield f"no layer has the weights of {name}"
        elif not all(kept):
            yield f"{name} is not where its float weight goes"
        elif fault := _difference([rows[min(own)] for own in kept], layer):
            yield f"{name} has another {fault}"
    for name in {place[0] for place in rows} - used:
        yield f"{name} is quantized, and holds none of our layers"
    for name, parameter in model.named_parameters():
        # A global scale is compared above, if its scheme uses one.
        is_used = parameter.numel() and not name.endswith(
            ("_shape", "position_ids", "global_scale")
        )
        if is_used and parameter.float().isnan().all():
            yield f"{name} is not loaded"


def _difference(rows: list[Row], layer: dict[str, Any]) -> str | None:
    width = layer["weight"].shape[1]  # a server may pad a row
    if not torch.allclose(torch.stack([r.values[:width] for r in rows]), layer["weight"], 2**-7, 0):
        return "weight"
    biases = torch.tensor([row.bias or 0.0 for row in rows], dtype=torch.float32)
    meant = torch.zeros_like(biases) if layer["bias"] is None else layer["bias"]
    if not torch.allclose(biases, meant, 2**-7, 0):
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


def _keys(weight: Tensor) -> list[bytes]:
    """Signs survive the rounding of scales to 16 bits, and 128 of them tell rows apart."""
    return [row.tobytes() for row in weight[:, :128].float().sign().to(torch.int8).numpy()]


def _is_up_first(experts: Any) -> bool:
    """SGLang holds the up projection before the gate where its kernel for NVFP4 expects that."""
    return getattr(getattr(experts, "scheme", None), "load_up_proj_weight_first", False)


def _rotation(module: Any) -> int | None:
    parts = getattr(getattr(module, "quant_method", None), "input_tfms", None)
    return parts[0].scheme.head_dim if parts else None


def _matrices(module: Any) -> Iterator[tuple[str, int, dict[str, Tensor]]]:
    """The tensors of a layer, or those of each expert in each of a module's two stacks."""
    own = {key: p for key, p in module._parameters.items() if p is not None}
    if not any(key.startswith("w13_") for key in own):
        yield "", 0, {key: p.data for key, p in own.items()}
        return
    for prefix in ("w13_", "w2_"):
        stacks = {k.removeprefix(prefix): p for k, p in own.items() if k.startswith(prefix)}
        for index in range(len(stacks.get("weight_packed", stacks.get("weight")))):
            expert = {
                key: p.data[index].t() if getattr(p, "is_transposed", False) else p.data[index]
                for key, p in stacks.items()
            }
            yield prefix, index, expert


def _inputs(module: Any, tensors: dict[str, Tensor]) -> dict[str, Any]:
    args = module.matched["input_activations"]
    inputs = {
        "input scheme": args and (f"{args.type}{args.num_bits}", args.strategy, args.group_size),
        "rotation": _rotation(module),
        "input scale": tensors["input_scale"].max().item() if "input_scale" in tensors else None,
    }
    if args and args.strategy == "tensor_group":
        inputs["input scale"] = 1 / tensors["input_global_scale"].max().item()
    return inputs


def _takes_cutlass_w4a8(module: Any) -> bool:
    kernel = getattr(getattr(module, "scheme", None), "kernel", None)
    of_experts = getattr(getattr(module, "quant_method", None), "w4a8_backend", None)
    is_dense = type(kernel).__name__ == "CutlassW4A8LinearKernel"
    return is_dense or getattr(of_experts, "name", None) == "CUTLASS"


class _OnGpu(Tensor):
    is_cuda = True


def _split_by_vllm(scale: Tensor) -> tuple[Tensor, Tensor]:
    """What vLLM's own code makes of W4A8's scales: FP8 values, and a factor for each row."""
    from vllm import config
    from vllm.model_executor.layers.quantization.input_quant_fp8 import QuantFP8
    from vllm.model_executor.layers.quantization.utils import quant_utils

    with config.set_current_vllm_config(config.VllmConfig()):
        quantizer = QuantFP8(static=False, group_shape=quant_utils.GroupShape.PER_TOKEN)
    found = quant_utils.convert_bf16_scales_to_fp8(
        quantizer.forward_native, scale.bfloat16().as_subclass(_OnGpu)
    )
    return found[0].as_subclass(Tensor).float(), found[1].as_subclass(Tensor)


def _decoded(tensors: dict[str, Tensor], args: Any, via_fp8: bool) -> Tensor:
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
    if via_fp8:  # the kernel looks each code up in CUTLASS's `packed_scale_t`, a table in FP8
        in_fp8, factor = _split_by_vllm(scale)
        return (weight * spread(in_fp8)).to(torch.float8_e4m3fn).float() * factor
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
