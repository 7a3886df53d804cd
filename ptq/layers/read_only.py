"""The tensor that `layer.weight` gives: a decoded copy that refuses writes, as they are lost."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ptq.errors import PtqError

READ_ONLY = (
    "the weight of a quantized layer cannot be changed: it is stored as codes, and `.weight` only "
    "decodes them. Change the float model before you quantize it, or work on `.weight.clone()`."
)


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
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            target = args[0] if args else next(iter(kwargs.values()), None)
            if isinstance(target, cls) and _assigns(func, target, (*args[1:], *kwargs.values())):
                raise PtqError(READ_ONLY)
            # This is a copy, so it may be written to first, to see whether the call writes.
            own = [t for t in tree_leaves((args, kwargs)) if isinstance(t, cls)]
            versions = [t._version for t in own]
            result = func(*args, **kwargs)
            if versions != [t._version for t in own]:
                raise PtqError(READ_ONLY)
            if isinstance(result, np.ndarray):
                result.flags.writeable = False
            return _guarded(result, own[0]) if own else result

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
    with torch.inference_mode(False):  # a tensor made in that mode does not count its writes
        guarded = (weight.clone() if weight.is_inference() else weight).as_subclass(DecodedWeight)
    guarded.is_view = False
    return guarded


def _assigns(func: Any, weight: DecodedWeight, values: tuple[Any, ...]) -> bool:
    """Whether the call replaces the weight's data, or would have it trained."""
    setters: Any = Tensor
    if func in (setters.requires_grad.__set__, Tensor.requires_grad_):
        return not weight.is_view and all(values)
    return func == setters.data.__set__


def _guarded(result: Any, weight: Tensor) -> Any:
    if type(result) is tuple:
        return tuple(_guarded(each, weight) for each in result)
    is_dense = type(result) is Tensor and result.layout == torch.strided
    is_view = is_dense and result.untyped_storage() is weight.untyped_storage()
    return result.as_subclass(DecodedWeight) if is_view else result
