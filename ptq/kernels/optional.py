"""The kernels that need numba or Triton, each imported only once it is used."""

from functools import cache
from typing import Any


@cache
def vector() -> Any:
    """The module `vector.py`. numba is slow to import."""
    from ptq.kernels import vector

    return vector


def triton() -> Any:
    """The module `triton_calls.py`. Triton may not be installed."""
    from ptq.kernels import triton_calls

    return triton_calls
