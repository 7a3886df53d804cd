"""The tensor that `layer.weight` gives: a decoded copy that refuses writes, as they are lost."""

from typing import Any

import torch
from torch import Tensor, nn

from ptq.errors import PtqError

READ_ONLY = (
    "the weight of a quantized layer cannot be changed: it is stored as codes, and `.weight` only "
    "decodes them. Change the float model before you quantize it, or work on `.weight.clone()`."
)
_ASSIGNMENTS = {"__set__", "__setitem__", "__ipow__", "__imod__", "__ifloordiv__"}
_ASSIGNMENTS |= {"__iadd__", "__isub__", "__imul__", "__idiv__", "__itruediv__"}


class DecodedWeight(Tensor):
    """Views of it, such as `.data` and `[0]`, refuse too. Any other result is a plain tensor."""

    is_view = True
    """False for the very tensor that `.weight` gave."""

    @property
    def _is_param(self) -> bool:
        """torch's mark of a Parameter, which a float layer's weight is."""
        return not self.is_view

    @_is_param.setter
    def _is_param(self, _: bool) -> None:
        """`nn.Parameter(layer.weight)` sets it. That is the user's own copy, free to change."""
        self.__class__ = nn.Parameter  # type: ignore[assignment]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        target = args[0] if args else next(iter(kwargs.values()), None)
        in_place = name in _ASSIGNMENTS or (name.endswith("_") and not name.endswith("__"))
        if name == "requires_grad_" or _sets_requires_grad(func):
            wanted = (*args, kwargs.get("requires_grad", True))[1]  # freezing it loses nothing
            in_place = wanted and not getattr(target, "is_view", True)
        if isinstance(kwargs.get("out"), cls) or (in_place and isinstance(target, cls)):
            raise PtqError(READ_ONLY)
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **kwargs)
            if name == "numpy" or name == "__array__":
                result.flags.writeable = False
            return _guarded(result, target) if isinstance(target, cls) else result

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.clone())


def read_only(weight: Tensor) -> Tensor:
    """A traced graph gets the plain tensor, since the tracer does not follow a subclass."""
    if torch.compiler.is_compiling():
        return weight
    guarded = weight.as_subclass(DecodedWeight)
    guarded.is_view = False
    return guarded


def _sets_requires_grad(func: Any) -> bool:
    return func == Tensor.requires_grad.__set__  # type: ignore[attr-defined]


def _guarded(result: Any, weight: Tensor) -> Any:
    if type(result) is tuple:
        return tuple(_guarded(each, weight) for each in result)
    is_view = type(result) is Tensor and result.untyped_storage() is weight.untyped_storage()
    return result.as_subclass(DecodedWeight) if is_view else result
