"""The name under which files from `torch.save` may refer to `QuantizedTensor`."""

from ptq.layers.tensor import QuantizedTensor as QuantizedTensor
