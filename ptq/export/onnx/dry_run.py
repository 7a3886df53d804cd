"""Calling a model only to learn whether it takes some shapes, and what its outputs are named.

Neither depends on values in a model that can be traced, since the tracer sees none.
"""

from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ptq.execution.batches import is_graph
from ptq.execution.patching import patched
from ptq.layers import QuantLinear


def without_products(model: nn.Module) -> AbstractContextManager[None]:
    """While this is open, each linear layer returns made-up values, which takes almost no time."""
    if is_graph(model):  # it is not traced, and its shapes may well depend on values
        return nullcontext()
    plain = (m for m in model.modules() if "forward" not in vars(m))  # as no hook has wrapped
    linears = (m for m in plain if type(m) in (nn.Linear, QuantLinear))
    return patched("forward", [(m, partial(_made_up_output, m, m.forward)) for m in linears])


def _made_up_output(layer: Any, forward: Any, input: Tensor, **options: Any) -> Tensor:
    dtype = layer.float_dtype if isinstance(layer, QuantLinear) else layer.weight.dtype
    if input.shape[-1:] != (layer.in_features,) or input.dtype != dtype:
        return forward(input, **options)  # which may refuse it
    # Not zeros, since a model may divide by their norm.
    row = torch.linspace(-1, 1, layer.out_features, dtype=dtype, device=input.device)
    return row.repeat(*input.shape[:-1], 1)
