"""What the exporters of tensor files share: the model's tensors, and the place to write them."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from torch import Tensor, nn

from ptq.equivalence import Verdict
from ptq.errors import PtqError, VerificationError, listing
from ptq.execution.paging import resident
from ptq.files import check_writable, refuse_overwriting, staged
from ptq.layers import QuantLayer, parts_of
from ptq.models.provenance import source_files

LayerTensors = Callable[[QuantLayer], Mapping[str, Tensor | None]]


def tensors_by_module(
    model: nn.Module, of_layer: LayerTensors, repeat_tied: bool
) -> Iterator[dict[str, Tensor]]:
    """Yield the state dict one module at a time. `of_layer` gives a quantized layer's tensors.

    With `repeat_tied`, a tied tensor appears under each of its names, and otherwise under the
    first.
    """
    seen: set[int] = set()
    for prefix, module in model.named_modules(remove_duplicate=False):
        derived = module._non_persistent_buffers_set
        own = {k: t for k, t in (module._parameters | module._buffers).items() if k not in derived}
        if not repeat_tied and not isinstance(module, QuantLayer):
            own = {key: tensor for key, tensor in own.items() if id(tensor) not in seen}
            seen.update(map(id, own.values()))
        with resident(tensor for tensor in own.values() if tensor is not None):
            tensors = of_layer(module) if isinstance(module, QuantLayer) else own
            copies = {key: t.detach().cpu() for key, t in tensors.items() if t is not None}
        yield {f"{prefix}.{key}".lstrip("."): tensor for key, tensor in copies.items()}


def stock_bias(layer: QuantLayer) -> Tensor | None:
    """The layer's bias, with any correction, in the dtype of the float layer."""
    bias = parts_of(layer).bias
    return None if bias is None else bias.to(layer.float_dtype)


def check_folder_destination(
    folder: Path, is_export: Callable[[Path], bool], inputs: Iterable[Path]
) -> None:
    """Require a folder that is new, empty or an earlier export, and holds none of `inputs`."""
    check_writable(folder)
    refuse_overwriting(folder.rglob("*"), inputs)
    replaceable = folder.is_dir() and (not any(folder.iterdir()) or is_export(folder))
    if folder.exists() and not replaceable:
        raise PtqError(f"will not replace {folder}, which is not such an export. Choose another.")


@contextmanager
def staged_export(
    model: nn.Module, folder: Path, is_export: Callable[[Path], bool]
) -> Iterator[Path]:
    """Yield a temporary folder to write the export in, which becomes `folder` on success.

    An earlier export is replaced only if that loses no file other than its old weights.
    """
    check_folder_destination(folder, is_export, source_files(model))
    with staged(folder) as new:
        new.mkdir()
        yield new
        old = [path.name for path in folder.glob("*") if not (new / path.name).exists()]
        if lost := [name for name in old if not name.startswith(("model-", "model.safetensors"))]:
            raise PtqError(f"will not replace {folder}: that would lose {listing(lost)}")


def require_ok(verdict: Verdict, path: Path) -> Verdict:
    """Return the verdict if it passed. Otherwise raise, which discards the staged export."""
    if not verdict.ok:
        message = f"the export is not equivalent to the model, so {path} was not written"
        raise VerificationError(f"{message}: {verdict}", verdict)
    return verdict
