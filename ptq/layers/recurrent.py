"""`nn.LSTM`, `nn.GRU` and `nn.RNN` with their matrices in tables, which can be stored in INT8.

The recurrence itself stays one float kernel, in PyTorch and in ONNX. As linear layers it would be
a loop in Python, and a graph of one fixed length. So each call decodes the matrices first.
"""

from typing import Any

import torch
from torch import nn


class WeightTable(nn.Embedding):
    """One of a recurrent layer's matrices. It is quantized, saved and exported as an embedding."""


class Recurrent(nn.Module):
    """Takes the arguments of the torch layer that it is made from, and shares that one's memory."""

    def __init__(self, rnn: Any) -> None:
        super().__init__()
        for name, parameter in rnn.named_parameters():
            if parameter.dim() == 2:
                self.add_module(name, WeightTable(*parameter.shape, _weight=parameter.detach()))
            else:
                self.register_parameter(name, parameter)
        self.settings = _with_parameters(rnn, {})
        """The torch layer, without its parameters."""

    @staticmethod
    def fits(module: nn.Module) -> bool:
        return type(module).forward in (nn.LSTM.forward, nn.GRU.forward, nn.RNN.forward)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        tensors = {name: bias.clone() for name, bias in self.named_parameters(recurse=False)}
        for name, table in self.tables().items():
            device = next(iter(table.state_dict(keep_vars=True).values())).device
            tensors[name] = table(torch.arange(table.num_embeddings, device=device))
        return _with_parameters(self.settings, tensors).forward(*args, **kwargs)

    def tables(self) -> dict[str, Any]:
        return {name: child for name, child in self.named_children() if child is not self.settings}

    def __getattr__(self, name: str) -> Any:
        """Models read such things as `hidden_size` from the layer, and call `flatten_parameters`."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or name == "settings":
                raise
            return getattr(self.settings, name)


def _with_parameters(rnn: Any, tensors: dict[str, Any]) -> Any:
    """A shallow copy of a torch layer that has these parameters, and no hooks."""
    copy = object.__new__(type(rnn))
    vars(copy).update(vars(rnn) | vars(nn.Module()), _parameters=tensors, training=rnn.training)
    copy._init_flat_weights()
    return copy
