"""Backward passes through a user's model, which calibration otherwise runs for inference."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ptq.errors import PtqError, cause


@contextmanager
def outside_inference_mode() -> Iterator[None]:
    """Tensors that are made while this is open can take part in a backward pass."""
    with (
        torch.inference_mode(False),
        torch.autograd.set_multithreading_enabled(False),  # the line above turns it on
    ):
        yield


@contextmanager
def attempted_backward(failures: list[str]) -> Iterator[None]:
    """Record gradients while this is open. If that fails, add the cause to `failures`.

    A model may have an operator with no gradient, or change a tensor that one needs.
    """
    try:
        with torch.enable_grad():
            yield
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, PtqError) as error:
        failures.append(cause(error))
