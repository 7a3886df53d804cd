"""Post-training FP8, INT8 and 4-bit quantization for PyTorch.

The names in `__all__` are the public API. They are imported on first use, so that the command
line answers `--help` without loading torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ptq.version import __version__ as __version__

if TYPE_CHECKING:
    from ptq.calibrate.pipeline import quantize, tune
    from ptq.calibrate.refine.distillation import finetune
    from ptq.checkpoint import load, save
    from ptq.errors import PtqError, VerificationError
    from ptq.export.comfyui.writing import export_comfyui
    from ptq.export.compressed_tensors.writing import export_compressed_tensors
    from ptq.export.gguf.writing import export_gguf
    from ptq.export.onnx.writing import export_onnx
    from ptq.export.optimum.writing import export_optimum
    from ptq.export.quant_params.importing import import_quant_params
    from ptq.export.quant_params.writing import export_quant_params
    from ptq.export.verification import verify
    from ptq.layers import QuantConv1d, QuantConv2d, QuantEmbedding, QuantLinear, set_mode
    from ptq.layers.tensor import QuantizedTensor
    from ptq.measure.evaluation import evaluate
    from ptq.recipe import Recipe
    from ptq.report import write_report
    from ptq.training import prepare_training

__all__ = [
    "PtqError",
    "QuantConv1d",
    "QuantConv2d",
    "QuantEmbedding",
    "QuantLinear",
    "QuantizedTensor",
    "Recipe",
    "VerificationError",
    "evaluate",
    "export_comfyui",
    "export_compressed_tensors",
    "export_gguf",
    "export_onnx",
    "export_optimum",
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
    "errors": ("PtqError", "VerificationError"),
    "recipe": ("Recipe",),
    "layers": ("QuantConv1d", "QuantConv2d", "QuantEmbedding", "QuantLinear", "set_mode"),
    "layers.tensor": ("QuantizedTensor",),
    "checkpoint": ("load", "save"),
    "measure.evaluation": ("evaluate",),
    "calibrate.pipeline": ("quantize", "tune"),
    "export.comfyui.writing": ("export_comfyui",),
    "export.compressed_tensors.writing": ("export_compressed_tensors",),
    "export.gguf.writing": ("export_gguf",),
    "export.onnx.writing": ("export_onnx",),
    "export.optimum.writing": ("export_optimum",),
    "export.quant_params.writing": ("export_quant_params",),
    "export.quant_params.importing": ("import_quant_params",),
    "export.verification": ("verify",),
    "calibrate.refine.distillation": ("finetune",),
    "training": ("prepare_training",),
    "report": ("write_report",),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"ptq.{module}"), name)
    raise AttributeError(f"module 'ptq' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
