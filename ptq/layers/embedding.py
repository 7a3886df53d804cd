"""The quantized embedding, and which float modules it can stand in for."""

import copy
import inspect
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ptq.errors import PtqError
from ptq.layers.base import QuantLayer, QuantModule, parts_of
from ptq.layers.read_only import read_only
from ptq.layers.records import WEIGHT_TENSORS, EmbeddingRecord, check_tensors, scheme_of
from ptq.numerics.quantized import Quantized
from ptq.numerics.quantizer import InputTransform


class QuantEmbedding(QuantModule):
    """Stands in for `nn.Embedding`. It decodes only the rows that it looks up."""

    holder: "QuantLayer | QuantEmbedding | None"
    """The module whose table a tied embedding reads. It is not a child, so it is stored once."""

    def __init__(
        self,
        record: EmbeddingRecord,
        table: "Mapping[str, Tensor | None] | QuantLayer | QuantEmbedding",
        dtype: torch.dtype,
    ) -> None:
        """`table` is the embedding's own tensors, or the module that it is tied to."""
        super().__init__()
        self.record, self.float_dtype = record, dtype
        if isinstance(table, nn.Module):
            if table.record.geometry != record.geometry:
                raise PtqError("its table is not that of the module that it is tied to")
            vars(self)["holder"] = table
        else:
            check_tensors(record, table)
            self.holder = None
            for name in WEIGHT_TENSORS:
                self.register_buffer(name, table.get(name))

    num_embeddings = property(lambda self: self.record.geometry.shape[0])
    embedding_dim = property(lambda self: self.record.geometry.shape[1])
    padding_idx = property(lambda self: self.record.padding_idx)

    def forward(self, input: Tensor) -> Tensor:
        (table, transform), shape = table_of(self), (*input.shape, self.embedding_dim)
        if not input.numel():
            return input.new_zeros(shape, dtype=self.float_dtype)
        # A tied embedding has no tensor of its own, so no `Placement` has moved its input.
        ids = input.to(table.codes.device)
        rows = transform.out_of_weight(table.rows(ids).dequantize())
        rows = rows if self.record.gain == 1 else rows * self.record.gain
        return rows.reshape(shape).to(self.float_dtype)

    @property
    def weight(self) -> Tensor:
        """The float table that the embedding stands for, decoded on every access."""
        table, transform = table_of(self)
        return read_only(transform.out_of_weight(table.dequantize()).to(self.float_dtype))

    def extra_repr(self) -> str:
        spec, tied = self.record.weights, ", tied" * (self.holder is not None)
        weights = f"{spec.format}/{spec.group_size or spec.granularity}"
        return f"{self.num_embeddings}, {self.embedding_dim}, weights={weights}{tied}"


def table_of(embedding: QuantEmbedding) -> tuple[Quantized, InputTransform]:
    """The stored table, and the transform that is in it if it is the weight of a smoothed head."""
    owner = embedding.holder or embedding
    if isinstance(owner, QuantLayer):
        parts = parts_of(owner)
        return parts.weight, parts.inputs.transform
    stored: Any = (owner._buffers[name] for name in WEIGHT_TENSORS)
    scheme, shape = scheme_of(owner.record.weights), owner.record.geometry.shape
    return Quantized(scheme, shape, *stored), InputTransform()


def quant_embeddings(model: nn.Module) -> dict[str, QuantEmbedding]:
    """The model's quantized embeddings, each under its first name."""
    return {name: m for name, m in model.named_modules() if isinstance(m, QuantEmbedding)}


def embedding_records(model: nn.Module) -> dict[str, EmbeddingRecord]:
    """Their records, with each tie under the name that the holder has in this model."""
    names, records = {module: name for name, module in model.named_modules()}, {}
    for name, embedding in quant_embeddings(model).items():
        if embedding.holder is not None and embedding.holder not in names:
            raise PtqError(f"{name} is tied to a layer outside this module. Pass the whole model.")
        tied_to = embedding.holder and names[embedding.holder]
        records[name] = embedding.record.model_copy(update={"tied_to": tied_to})
    return records


def row_multiplier(module: nn.Embedding) -> float | None:
    """The constant that the module multiplies its rows by, or None if it does anything else.

    A subclass is tried on a narrow table: with every id, in two shapes, and with ids outside it.
    """
    if type(module).forward is nn.Embedding.forward:
        return 1.0
    has_more = module._parameters.keys() != {"weight"} or module._modules
    if has_more or len(inspect.signature(module.forward).parameters) > 1:
        return None
    probe, generator = copy.copy(module), torch.Generator().manual_seed(0)
    table = torch.randn(module.num_embeddings, 4, generator=generator).to(module.weight.dtype)
    table[0] = 1
    vars(probe)["_parameters"] = {"weight": table}
    vars(probe)["_buffers"] = {k: t if t is None else t.cpu() for k, t in module._buffers.items()}

    def rows(ids: Tensor) -> Tensor | None:
        with suppress(Exception):
            return probe.forward(ids)
        return None

    ids = torch.randperm(len(table), generator=generator).repeat(2, 1)
    first, *outside = (rows(torch.tensor([[one]])) for one in (0, -1, len(table)))
    if not isinstance(first, Tensor) or any(each is not None for each in outside):
        return None
    gain = first.flatten()[0]
    pairs = ((rows(some), F.embedding(some, table) * gain) for some in (ids, ids.T))
    return gain.item() if all(a is not None and torch.equal(a, b) for a, b in pairs) else None
