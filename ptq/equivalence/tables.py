"""Checking every row of each quantized embedding against float64."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from ptq.equivalence.verdict import Findings
from ptq.execution.batches import device_of
from ptq.layers import QuantEmbedding, quant_embeddings
from ptq.layers.embedding import table_of
from ptq.numerics.quantized import Quantized

_ROWS_AT_ONCE = 2048


def check_tables(model: nn.Module, findings: Findings) -> None:
    """Each row that an embedding looks up has to be its codes times their scales."""
    for name, embedding in quant_embeddings(model).items():
        table, transform = table_of(embedding)
        tolerance = 4 * torch.finfo(embedding.float_dtype).eps
        for ids in all_ids(embedding, device_of(model)):
            exact = transform.out_of_weight(_in_float64(table, ids)) * embedding.record.gain
            error = (embedding(ids) - exact).norm(dim=1) / exact.norm(dim=1).clamp(min=1e-3)
            findings.add(name, "rows", error.max().item(), tolerance)


def _in_float64(table: Quantized, ids: Tensor) -> Tensor:
    """Consecutive rows of the table, with the scale of each weight found by its coordinates."""
    (count, width), scheme = table.shape, table.scheme
    stored = table.codes[int(ids[0]) : int(ids[-1]) + 1]
    codes = table._replace(shape=(len(ids), width), codes=stored).float_codes().double()
    height, size = scheme.block_rows or count, scheme.block_columns or width
    columns = torch.arange(width, device=ids.device) // size

    def of_each(values: Tensor) -> Tensor:
        return values.reshape(-(-count // height), -1)[ids // height][:, columns]

    return (codes - (0 if table.zero_point is None else of_each(table.zero_point))) * of_each(
        table.scale
    )


def all_ids(embedding: QuantEmbedding, device: torch.device) -> Iterator[Tensor]:
    yield from torch.arange(embedding.num_embeddings, device=device).split(_ROWS_AT_ONCE)
