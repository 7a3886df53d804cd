"""A source in FP8 or compressed-tensors, seen as the float tensors that its codes stand for.

A weight is decoded in float32 each time that it is read, so such a model can be streamed.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ptq.errors import PtqError, explained
from ptq.execution.paging import Stored
from ptq.models.stored_files import mapped_tensors, read_json
from ptq.numerics.formats import FORMATS
from ptq.numerics.packing import nibble_values

CONFIG_KEYS = ("quantization_config", "compression_config")
_METHODS = ("fp8", "fbgemm_fp8", "compressed-tensors")
_LAYOUTS = r"((naive|int|float|pack|nvfp4-pack|mxfp4-pack|mxfp8)-quantized|mixed-precision|dense)"
# The scales of activations say nothing of the weights, and calibration finds its own.
_OF_ACTIVATIONS = re.compile(
    r"(\.(input|output|[qkv]|kv)|[._]activation)_(global_scale|scale|scale_ub|zero_point)$"
)
_PARTS = ("scale_inv", "scale", "global_scale", "zero_point", "g_idx", "shape")


def quantization_of(source: str) -> dict[str, Any] | None:
    """The source's `quantization_config`, if it is of a kind that ptq decodes."""
    config = read_json(source, "config.json") or {}
    parts = (part for part in (config, config.get("text_config")) if isinstance(part, dict))
    found: Any = next((part[key] for part in parts for key in CONFIG_KEYS if part.get(key)), {})
    method = found.get("quant_method") if isinstance(found, dict) else None
    if not (method in _METHODS or (method == "modelopt" and found.get("quant_algo") == "FP8")):
        return None
    layouts = (
        each.get("format") for each in (found, *_groups(found), found.get("sparsity_config") or {})
    )
    odd = [f"the format {name}" for name in layouts if name and not re.fullmatch(_LAYOUTS, name)]
    if odd := odd + ["rotations"] * bool(found.get("transform_config")):
        raise PtqError(
            f"{source} is already quantized, with {odd[0]}, which ptq cannot decode. "
            "Start from the float model."
        )
    return found


def _groups(config: Mapping[str, Any]) -> list[dict[str, Any]]:
    return [
        group for group in (config.get("config_groups") or {}).values() if isinstance(group, dict)
    ]


@dataclass(frozen=True, eq=False)
class Decoded:
    """One quantized weight. Calling it reads rows, as calling a `Stored` does."""

    key: str
    shape: torch.Size
    codes: Stored
    parts: Mapping[str, Stored]
    """By the names in `_PARTS`."""
    block: tuple[int, int]
    """The rows and the columns that share a scale."""
    bits: int

    def __call__(self, rows: Any = ...) -> Tensor:
        early, late = (rows, ...) if len(self.shape) > 2 else (..., rows)  # one expert of a stack
        with explained(f"cannot decode {self.key} in {self.codes.file}"):
            values = _unpacked(self.codes(early), self.bits)[..., : self.shape[-1]]
            if "zero_point" in self.parts:
                zeros = self.parts["zero_point"](early)
                is_packed = zeros.dtype == torch.int32  # and then down the columns
                zeros = _unpacked(zeros.mT, self.bits).mT if is_packed else zeros.float()
                values -= self._spread(zeros)
            # Despite its name, `scale_inv` multiplies the codes too.
            scale = (self.parts.get("scale") or self.parts["scale_inv"])(early)
            scale = torch.exp2(scale.float() - 127) if scale.dtype == torch.uint8 else scale.float()
            if "global_scale" in self.parts:
                scale = scale / self.parts["global_scale"]().float()
            return values.mul_(self._spread(scale))[late]

    def _spread(self, values: Tensor) -> Tensor:
        """From a value for each block to one for each weight."""
        values = values.reshape(-1, 1) if values.dim() < 2 else values
        (height, width), (rows, columns) = self.block, self.shape[-2:]
        groups = self.parts["g_idx"]().long() if "g_idx" in self.parts else None
        if groups is None or (groups < 0).any():
            groups = torch.arange(columns) // width
        values = values.index_select(-2, torch.arange(rows) // height)
        return values if values.shape[-1] == 1 else values.index_select(-1, groups)


def _unpacked(stored: Tensor, bits: int) -> Tensor:
    """The codes as float32 numbers. In a packed word, the first code has the lowest bits."""
    if stored.dtype not in (torch.int32, torch.uint8):
        return stored.float()
    octets = stored.contiguous().view(torch.uint8)
    fields = octets if bits == 8 else torch.stack([octets & 15, octets >> 4], dim=-1).flatten(-2)
    if stored.dtype == torch.uint8:
        return torch.tensor(nibble_values(FORMATS["e2m1"]))[fields.int()]
    return fields.float() - 2 ** (bits - 1)


Reader = Stored | Decoded


def float_view(files: Sequence[Path]) -> Iterator[tuple[Reader, Tensor]]:
    """Each tensor that a float copy of these files would have: its reader, and one like it.

    For a decoded weight, that one is on the meta device. A scale may lie in another shard.
    """
    config = quantization_of(str(files[0].parent)) if files else None
    stored = {key: (Stored(path, key), t) for path in files for key, t in mapped_tensors(path)}
    decoded = [*filter(None, (_decoded(key, stored, config) for key in stored))] if config else []
    used = {part.key for each in decoded for part in (each.codes, *each.parts.values())}
    yield from ((each, torch.empty(each.shape, device="meta")) for each in decoded)
    for key, pair in stored.items():
        if key not in used and not (config and _OF_ACTIVATIONS.search(key)):
            yield pair


def _decoded(
    key: str, stored: Mapping[str, tuple[Stored, Tensor]], config: Mapping[str, Any]
) -> Decoded | None:
    """None unless the tensor holds codes, and has a scale."""
    (codes, like), name = stored[key], key.removesuffix("_packed")
    parts = {part: stored[f"{name}_{part}"][0] for part in _PARTS if f"{name}_{part}" in stored}
    scale = parts.get("scale") or parts.get("scale_inv")
    is_bytes = like.element_size() == 1 and like.dtype != torch.uint8
    if scale is None or like.dim() < 2 or not (is_bytes or name != key):
        return None
    weights = [group["weights"] for group in _groups(config) if group.get("weights")]
    shape, bits = like.shape, 8
    with explained(f"cannot decode {name} in {codes.file}"):
        if like.dtype == torch.uint8:
            shape, bits = torch.Size([*shape[:-1], 2 * shape[-1]]), 4
        elif like.dtype == torch.int32:
            shape, declared = (
                torch.Size(parts["shape"]().tolist()),
                {w["num_bits"] for w in weights},
            )
            fitting = {n for n in declared if -(-shape[-1] * n // 32) == like.shape[-1]}
            if fitting not in ({4}, {8}):
                raise ValueError("ptq decodes packed integers of 4 or 8 bits")
            bits = fitting.pop()
        blocks = [config.get("weight_block_size"), *(w.get("block_structure") for w in weights)]
        blocks += [(1, w["group_size"]) for w in weights if (w.get("group_size") or 0) > 0]
        block = _block(shape, stored[scale.key][1].shape, [*filter(None, blocks)])
    return Decoded(name, shape, codes, parts, block, bits)


def _block(shape: torch.Size, scales: torch.Size, declared: list[Any]) -> tuple[int, int]:
    """The one block that gives these many scales. Their shape alone is not enough: 160 rows have
    two scales in blocks of 80, and in blocks of 128."""
    rows, columns = shape[-2:]
    counts = tuple(scales[-2:]) if len(scales) > 1 else (scales.numel(), 1)
    sizes = {(min(h, rows), min(w, columns)) for h, w in (*declared, (1, columns), (rows, columns))}
    fitting = [(h, w) for h, w in sizes if (-(-rows // h), -(-columns // w)) == counts]
    if len(fitting) != 1 or scales[:-2] != shape[:-2]:
        raise ValueError(
            f"its config does not say how scales of {list(scales)} cover {list(shape)}"
        )
    return fitting[0]
