"""The operators that ptq quantizes, one kind to a file. `Linear` documents what each provides.

The rest of ptq treats them alike, through a layer's `Geometry`. Recipes read the names here, so
these files import torch only when they need it.
"""

from ptq.operators.conv import Conv
from ptq.operators.conv_transpose import ConvTranspose
from ptq.operators.linear import Linear

_AXES = (1, 2, 3)
_ALL: list[Linear | Conv | ConvTranspose] = [
    Linear(),
    *map(Conv, _AXES),
    *map(ConvTranspose, _AXES),
]
OPERATORS = {operator.name: operator for operator in _ALL}
COMMON_OPERATORS = ("linear", "conv1d", "conv2d")
"""Any other needs `Feature.OTHER_CONVOLUTION` of a target."""
