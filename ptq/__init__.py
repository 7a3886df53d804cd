"""Post-training FP8 and INT8 quantization for PyTorch.

The names in `__all__` are the public API. They are imported on first use, so that the command
line answers `--help` without loading torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ptq.calibrate import quantize
    from ptq.checkpoint import load, save
    from ptq.equivalence import verify
    from ptq.errors import PtqError, VerificationError
    from ptq.evaluation import evaluate
    from ptq.export import (
        export_comfyui,
        export_compressed_tensors,
        export_onnx,
        export_quant_params,
    )
    from ptq.importing import import_quant_params
    from ptq.layers import QuantConv1d, QuantConv2d, QuantLinear, set_mode
    from ptq.recipe import Recipe
    from ptq.report import write_report
    from ptq.tensor import QuantizedTensor
    from ptq.training import finetune, prepare_training
    from ptq.tuning import tune

__version__ = "0.1.0"

__all__ = [
    "PtqError",
    "QuantConv1d",
    "QuantConv2d",
    "QuantLinear",
    "QuantizedTensor",
    "Recipe",
    "VerificationError",
    "evaluate",
    "export_comfyui",
    "export_compressed_tensors",
    "export_onnx",
    "export_quant_params",
    "finetune",
    "import_quant_params",
    "load",
    "prepare_training",
    "quantize",
    "save",
    "set_mode",
    "tune",
    "verify",
    "write_report",
]

_HOMES = {
    "PtqError": "errors",
    "QuantConv1d": "layers",
    "QuantConv2d": "layers",
    "QuantLinear": "layers",
    "QuantizedTensor": "tensor",
    "Recipe": "recipe",
    "VerificationError": "errors",
    "evaluate": "evaluation",
    "export_comfyui": "export",
    "export_compressed_tensors": "export",
    "export_onnx": "export",
    "export_quant_params": "export",
    "finetune": "training",
    "import_quant_params": "importing",
    "load": "checkpoint",
    "prepare_training": "training",
    "quantize": "calibrate",
    "save": "checkpoint",
    "set_mode": "layers",
    "tune": "tuning",
    "verify": "equivalence",
    "write_report": "report",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'ptq' has no attribute {name!r}")
    return getattr(import_module(f"ptq.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
