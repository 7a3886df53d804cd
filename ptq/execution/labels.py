"""Class labels that travel with a batch, under the key `labels`, or in an (input, label) pair."""

import inspect
from collections.abc import Iterable, Iterator, Mapping
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ptq.errors import PtqError, warn
from ptq.execution.batches import Batch
from ptq.execution.padding import is_mask, mask_polarity
from ptq.execution.patching import inference
from ptq.execution.resizing import accepts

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

    The labels come from the `labels` argument if it is given, else from that key or from an
    (input, label) pair, else are None. A model that requires `labels` as an input keeps the key,
    and it is not used as the labels.
    """
    given = None if labels is None else iter(labels)
    for batch, second in split_pairs(model, batches):
        kwargs = dict(batch.kwargs)
        targets = None if needs_labels(model) else kwargs.pop(LABELS, None)
        if given is None and second is not None:
            targets = _class_indices(second)
        if given is not None and (targets := next(given, None)) is None:
            raise PtqError("labels has fewer items than there are batches")
        yield Batch(batch.args, kwargs), targets
    if given is not None and next(given, None) is not None:
        raise PtqError("labels has more items than there are batches. Give one for each batch.")


def marks_scored_tokens(labels: Any) -> bool:
    """For a language model, boolean labels say which tokens to measure on."""
    return isinstance(labels, Tensor) and labels.dtype == torch.bool and labels.dim() == 2


def with_scored_tokens(batch: Batch, labels: Any) -> Batch:
    """The batch with its labels put back, if they are of that kind."""
    kept = {LABELS: labels} if marks_scored_tokens(labels) else {}
    return Batch(batch.args, batch.kwargs | kept)


def inputs_only(model: nn.Module, batches: Iterable[Batch]) -> Iterator[Batch]:
    """The batches, with each (input, label) pair reduced to its input."""
    return (batch for batch, _ in split_pairs(model, batches))


def split_pairs(model: nn.Module, batches: Iterable[Batch]) -> Iterator[tuple[Batch, Any]]:
    """Yield each batch with the label that it held as a pair, or with None.

    A pair that the forward accepts is two arguments. The first pair decides that for all.
    """
    positional = None
    for batch in batches:
        if len(batch.args) != 2 or batch.kwargs:
            yield batch, None
            continue
        first, second = batch.args
        if isinstance(first, Mapping) and _are_keywords(model, first):
            yield Batch((), dict(first)), second
            continue
        name = _second_parameter(model)
        _refuse_labels_as_mask(name, first, second)
        positional = _takes_pair(model, batch) if positional is None else positional
        if positional:
            # A transformers classifier takes its labels as an argument, only to return a loss.
            is_classifier = hasattr(getattr(model, "config", None), "num_labels")
            for_loss = name == LABELS and is_classifier and not needs_labels(model)
            yield batch, second if for_loss else None
        else:
            _refuse_mask_as_labels(model, first, second)
            yield Batch((first,), {}), second


def _binds(model: nn.Module, /, *args: Any, **kwargs: Any) -> bool:
    try:
        inspect.signature(model.forward).bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def _are_keywords(model: nn.Module, mapping: Mapping[Any, Any]) -> bool:
    names = inspect.signature(model.forward).parameters
    known = any(key in names for key in mapping) and all(isinstance(key, str) for key in mapping)
    return known and _binds(model, **mapping)


def _second_parameter(model: nn.Module) -> str:
    parameters = inspect.signature(model.forward).parameters.values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return names[1] if names[1:] else ""


def _takes_pair(model: nn.Module, pair: Batch) -> bool:
    """Whether both items are arguments. Where the signature allows either, the model is tried."""
    if not _binds(model, pair.args[0]):
        return True
    if not _binds(model, *pair.args):
        return False
    with inference(model):
        return accepts(model, pair) or not accepts(model, Batch(pair.args[:1], {}))


def _is_integer(x: Any) -> bool:
    return isinstance(x, Tensor) and not x.is_floating_point() and not x.is_complex()


def _only_0_and_1(x: Tensor) -> bool:
    return bool(((x == 0) | (x == 1)).all())


def _refuse_labels_as_mask(name: str, first: Any, second: Any) -> None:
    """Raise if `second` would become the mask `name` and cannot be one. Many models would run."""
    if not is_mask(name) or not isinstance(first, Tensor) or not isinstance(second, Tensor):
        return
    of_tokens = mask_polarity(name) is not None or _is_integer(first)
    per_sample = first.dim() > 1 and second.shape in (first.shape[:1], (len(first), 1))
    if _is_integer(second) and not _only_0_and_1(second) and (of_tokens or per_sample):
        problem = "a mask holds only 0 and 1"
    elif name == "attention_mask" and per_sample and second.shape != first.shape[:2]:
        problem = "a mask holds a 0 or 1 for each token, not for each sample"
    else:
        return
    raise PtqError(
        f"the second item of a pair would be passed as the model's {name}, but {problem}. If "
        'it is labels, name the inputs: ({"input_ids": ids, "attention_mask": mask}, labels)'
    )


def _refuse_mask_as_labels(model: nn.Module, first: Any, second: Any) -> None:
    """Raise for (input_ids, attention_mask) where the mask is not the model's second argument."""
    takes_mask = "attention_mask" in inspect.signature(model.forward).parameters
    alike = _is_integer(first) and _is_integer(second) and first.shape == second.shape
    if takes_mask and alike and _only_0_and_1(second):
        raise PtqError(
            "the second item of a pair looks like a mask, which is not the model's second "
            'argument. Name the inputs: {"input_ids": ids, "attention_mask": mask}'
        )


def are_classes(label: Any) -> bool:
    if isinstance(label, np.ndarray):
        return np.issubdtype(label.dtype, np.integer)
    numbers = label if isinstance(label, list | tuple) else [label]
    return _is_integer(label) or all(isinstance(number, Integral) for number in numbers)


def _class_indices(label: Any) -> Any:
    """A pair's label if accuracy can be measured with it. A regression target gives None."""
    if are_classes(label):
        return label
    warn("the labels of the (input, label) pairs are not class indices, so they are not used")
    return None
