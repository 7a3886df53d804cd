"""`nn.LSTM`, `nn.GRU` and `nn.RNN` with their matrices in tables, which can be stored in INT8.

The recurrence itself stays one float kernel, in PyTorch and in ONNX. As linear layers it would be
a loop in Python, and a graph of one fixed length. So each call decodes the matrices first.
"""

from typing import Any, ClassVar

import torch
from torch import nn


class WeightTable(nn.Embedding):
    """One of a recurrent layer's matrices. It is quantized, saved and exported as an embedding."""


class Recurrent(nn.RNNBase):
    """Takes the arguments of the torch layer that it is made from, and shares that one's memory.

    Each subclass also derives from torch's class, since models ask which kind of layer they have.
    """

    stock: ClassVar[Any]

    def __init__(self, rnn: Any) -> None:
        vars(self).update(vars(rnn) | vars(nn.Module()), _names=rnn._flat_weights_names)
        vars(self).update(_flat_weights_names=[], _flat_weights=[], _flat_weight_refs=[])
        for name, parameter in rnn.named_parameters():
            if parameter.dim() == 2:
                rows, columns = parameter.shape
                self.add_module(name, WeightTable(rows, columns, _weight=parameter.detach()))
            else:
                self.register_parameter(name, parameter)

    @classmethod
    def fits(cls, module: nn.Module) -> bool:
        return type(module).forward is cls.stock.forward

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        tensors = {name: bias.clone() for name, bias in self.named_parameters(recurse=False)}
        tables: Any = self._modules
        for name, table in tables.items():
            device = next(iter(table.state_dict(keep_vars=True).values())).device
            tensors[name] = table(torch.arange(table.num_embeddings, device=device))
        layer = object.__new__(self.stock)  # torch's own, with these settings and those tensors
        vars(layer).update(vars(self), _modules={}, _parameters=tensors)
        layer._flat_weights_names = vars(self)["_names"]
        layer._init_flat_weights()
        return layer.forward(*args, **kwargs)

    def flatten_parameters(self) -> None:
        """Each call does that for the matrices that it decodes."""


class LSTM(Recurrent, nn.LSTM):
    stock = nn.LSTM


class GRU(Recurrent, nn.GRU):
    stock = nn.GRU


class RNN(Recurrent, nn.RNN):
    stock = nn.RNN
