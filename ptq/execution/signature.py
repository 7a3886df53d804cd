"""What a model's inputs look like, recorded without their values, and made-up inputs to match."""

import inspect
import re
from collections.abc import Container, Iterator
from types import CodeType
from typing import Any, Literal

import torch
from pydantic import Field, NonNegativeInt
from torch import Tensor, nn

from ptq.errors import PtqError
from ptq.execution.batches import Batch, float_dtype_of, named_inputs
from ptq.execution.padding import mask_polarity
from ptq.execution.resizing import Axis
from ptq.recipe.settings import Strict

_MOST_SETTINGS = 8  # a longer list of plain values is data


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_named(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise PtqError(f"{name!r} is not a torch dtype")
    return dtype


class Argument(Strict):
    """A description of one argument of a call, which may hold nested arguments in `items`.

    A whole signature is an `Argument` too: the tuple (args, kwargs).
    """

    kind: Literal["tensor", "constant", "tuple", "list", "dict", "other"]
    name: str | None = None
    dtype: str | None = None
    shape: tuple[NonNegativeInt, ...] = ()
    low: float = 0
    high: float = 0
    """For integers, `low` and `high` are the extremes. For floats, the mean -/+ one sigma."""
    value: bool | int | float | str | None = None
    items: dict[str, "Argument"] = Field(default_factory=dict)
    varied: tuple[NonNegativeInt, ...] = ()
    """The axes whose size was not the same in all of calibration's batches."""

    def can_be_made_up(self) -> bool:
        return self.kind != "other" and all(item.can_be_made_up() for item in self.items.values())

    def varied_axes(self) -> set[Axis]:
        own = {(str(self.name), axis) for axis in self.varied}
        return own.union(*(item.varied_axes() for item in self.items.values()))


class ShapeWatch:
    """Notes which axes of a model's inputs change size from call to call."""

    def __init__(self) -> None:
        self.varied: set[Axis] = set()
        self._first: dict[str, torch.Size] = {}

    def see(self, model: nn.Module, batch: Batch) -> None:
        for name, tensor in named_inputs(model, batch).items():
            first = self._first.setdefault(name, tensor.shape)
            if len(first) == tensor.dim():
                axes = (axis for axis, size in enumerate(first) if size != tensor.shape[axis])
                self.varied.update((name, axis) for axis in axes)


def record_signature(model: nn.Module, batch: Batch, varied: Container[Axis] = ()) -> Argument:
    """Describe the batch's structure, shapes and value ranges, for `make_inputs` to imitate."""
    names = {id(tensor): name for name, tensor in named_inputs(model, batch).items()}

    def describe(value: Any) -> Argument:
        if isinstance(value, Tensor):
            low, high = _spread(value)
            name = names.get(id(value))
            return Argument(
                kind="tensor",
                name=name,
                varied=tuple(axis for axis in range(value.dim()) if (name, axis) in varied),
                dtype=dtype_name(value.dtype),
                shape=tuple(value.shape),
                low=low,
                high=high,
            )
        if isinstance(value, dict) and all(isinstance(key, str) for key in value):
            return Argument(kind="dict", items={k: describe(v) for k, v in value.items()})
        if isinstance(value, tuple | list):
            items = {str(i): describe(v) for i, v in enumerate(value)}
            return Argument(kind="list" if isinstance(value, list) else "tuple", items=items)
        finite = isinstance(value, float) and abs(value) < float("inf")
        if finite or isinstance(value, int | str | None):
            return Argument(kind="constant", value=value)
        return Argument(kind="other", name=type(value).__name__)

    # The root's `dtype` records the model's float dtype. If the model is later converted,
    # `make_inputs` converts the inputs that had that dtype too.
    return describe(batch).model_copy(update={"dtype": dtype_name(float_dtype_of(model))})


def without_samples(signature: Argument, model: nn.Module, ignores_extras: bool) -> Argument:
    """The signature as a checkpoint may hold it. A batch can carry raw samples beside its tensors.

    A word is kept only if the model's own code has it, as with `mode="fast"`. Any other text, and
    any long list, is only described, and such a batch cannot be made up. If the model
    `ignores_extras`, a keyword that its code never names is dropped instead.
    """
    words = _words_in_code(model)

    def has_tensors(argument: Argument) -> bool:
        return argument.kind == "tensor" or any(map(has_tensors, argument.items.values()))

    def is_setting(argument: Argument) -> bool:
        return argument.kind == "constant" and not isinstance(argument.value, str)

    def public(argument: Argument) -> Argument:
        items = argument.items
        if isinstance(argument.value, str) and argument.value not in words:
            return Argument(kind="other", name="str")
        has_names = all(re.fullmatch(r"\w+", key) for key in items)  # and not those of files
        is_data = len(items) > _MOST_SETTINGS or (argument.kind == "dict" and items.keys() - words)
        if not has_names or (is_data and not has_tensors(argument)):
            return Argument(kind="other", name=argument.kind)
        return argument.model_copy(update={"items": {k: public(v) for k, v in items.items()}})

    args, kwargs = signature.items.values()
    used = {}
    for key, item in kwargs.items.items():
        if key in words or has_tensors(item) or is_setting(item):
            used[key] = public(item)
        elif not ignores_extras:
            used[key] = Argument(kind="other", name=item.kind)
    both = {"0": public(args), "1": kwargs.model_copy(update={"items": used})}
    return signature.model_copy(update={"items": both})


def _words_in_code(model: nn.Module) -> set[str]:
    """The strings and argument names in the model's methods, and the names of its modules."""

    def strings(value: Any) -> Iterator[str]:
        if isinstance(value, CodeType):
            arguments = value.co_varnames[: value.co_argcount + value.co_kwonlyargcount]
            value = (*value.co_consts, *arguments)
        if isinstance(value, tuple | frozenset):
            yield from (text for item in value for text in strings(item))
        elif isinstance(value, str):
            yield value

    classes = {cls for m in model.modules() for cls in type(m).__mro__ if "forward" in vars(cls)}
    members = (member for cls in classes - {nn.Module} for member in vars(cls).values())
    methods = map(inspect.unwrap, filter(inspect.isfunction, members))
    code = tuple((f.__code__, f.__defaults__) for f in methods if inspect.isfunction(f))
    return {*strings(code), *(name for module in model.modules() for name in module._modules)}


def _spread(tensor: Tensor) -> tuple[float, float]:
    values = tensor.detach().flatten().cpu().double()
    values = values[values.isfinite()]
    if not len(values):
        return 0, 0
    if not tensor.is_floating_point():
        return values.min().item(), values.max().item()
    mean, sigma = values.mean().item(), values.std(correction=0).item()
    return mean - sigma, mean + sigma


def make_inputs(signature: Argument, seed: int, float_dtype: torch.dtype) -> Batch:
    """Seeded random inputs of the recorded shapes and ranges, with nothing padded."""
    generator = torch.Generator().manual_seed(seed)

    def make(argument: Argument) -> Any:
        if argument.kind == "other":
            raise PtqError(
                f"the model takes a {argument.name}, which cannot be made up. Pass real data."
            )
        if argument.kind == "constant":
            return argument.value
        if argument.kind == "tensor":
            tensor = _random_tensor(argument, generator)
            in_model_dtype = argument.dtype == signature.dtype
            return tensor.to(float_dtype) if in_model_dtype else tensor
        items = {key: make(item) for key, item in argument.items.items()}
        if argument.kind == "dict":
            return items
        return (list if argument.kind == "list" else tuple)(items.values())

    return Batch(*make(signature))


def _random_tensor(argument: Argument, generator: torch.Generator) -> Tensor:
    dtype, shape = dtype_named(argument.dtype or ""), argument.shape
    low, high = argument.low, argument.high
    real = mask_polarity(argument.name or "")
    if real is not None and len(shape) == 2:
        return torch.full(shape, real and low >= 0, dtype=dtype)
    if dtype.is_floating_point:
        noise = torch.randn(shape, generator=generator)
        return (noise * (high - low) / 2 + (high + low) / 2).to(dtype)
    return torch.randint(int(low), int(high) + 1, shape, generator=generator).to(dtype)
