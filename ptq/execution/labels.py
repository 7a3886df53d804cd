"""Class labels that travel with a batch, under the key `labels`."""

import inspect
from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn

from ptq.errors import PtqError
from ptq.execution.batches import Batch

LABELS = "labels"
UNLABELLED = -100


def needs_labels(model: nn.Module) -> bool:
    """Whether `labels` is a required argument of the model, as in class conditioning."""
    parameter = inspect.signature(model.forward).parameters.get(LABELS)
    return parameter is not None and parameter.default is parameter.empty


def labelled(
    model: nn.Module, batches: Iterable[Batch], labels: Iterable[Any] | None = None
) -> Iterator[tuple[Batch, Any]]:
    """Yield (batch, labels) pairs, with the `labels` key taken out of each batch.

    The labels come from the `labels` argument if it is given, else from that key, else are None. A
    model that requires `labels` as an input keeps the key, and it is not used as the labels.
    """
    given = None if labels is None else iter(labels)
    for batch in batches:
        kwargs = dict(batch.kwargs)
        targets = None if needs_labels(model) else kwargs.pop(LABELS, None)
        if given is not None and (targets := next(given, None)) is None:
            raise PtqError("labels has fewer items than there are batches")
        yield Batch(batch.args, kwargs), targets
    if given is not None and next(given, None) is not None:
        raise PtqError("labels has more items than there are batches. Give one for each batch.")
