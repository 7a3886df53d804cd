"""The operators that ptq quantizes, one kind to a file. `Linear` documents what each provides.

The rest of ptq treats them alike, through a layer's `Geometry`. Recipes read the names here, so
these files import torch only when they need it.
"""

from ptq.operators.conv import Conv
from ptq.operators.linear import Linear

_ALL: list[Linear | Conv] = [Linear(), Conv(1), Conv(2)]
OPERATORS = {operator.name: operator for operator in _ALL}
