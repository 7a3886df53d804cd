"""What the exporters of tensor files share: the model's tensors, and the final verdict."""

from collections.abc import Callable, Mapping
from pathlib import Path

from torch import Tensor, nn

from ptq.equivalence import Verdict
from ptq.errors import VerificationError
from ptq.execution.paging import resident
from ptq.layers import QuantLayer, parts_of

LayerTensors = Callable[[QuantLayer], Mapping[str, Tensor | None]]


def tensors_by_module(model: nn.Module, of_layer: LayerTensors) -> dict[str, dict[str, Tensor]]:
    """Each module's own tensors, on the CPU. `of_layer` gives those of a quantized layer.

    A tied tensor appears under each of its names.
    """
    found = {}
    for name, module in model.named_modules(remove_duplicate=False):
        derived = module._non_persistent_buffers_set
        own = {k: t for k, t in (module._parameters | module._buffers).items() if k not in derived}
        with resident(tensor for tensor in own.values() if tensor is not None):
            tensors = of_layer(module) if isinstance(module, QuantLayer) else own
            found[name] = {key: t.detach().cpu() for key, t in tensors.items() if t is not None}
    return found


def stock_bias(layer: QuantLayer) -> Tensor | None:
    """The layer's bias, with any correction, in the dtype of the float layer."""
    bias = parts_of(layer).bias
    return None if bias is None else bias.to(layer.float_dtype)


def require_ok(verdict: Verdict, path: Path) -> Verdict:
    """Return the verdict if it passed. Otherwise raise, which discards the staged export."""
    if not verdict.ok:
        message = f"the export is not equivalent to the model, so {path} was not written"
        raise VerificationError(f"{message}: {verdict}", verdict)
    return verdict
