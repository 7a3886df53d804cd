"""Exporters. Each refuses what it cannot represent, and checks what it wrote before placing it."""

from ptq.export.comfyui import export_comfyui
from ptq.export.onnx_file import export_onnx
from ptq.export.quant_params import export_quant_params
from ptq.export.vllm import export_compressed_tensors

__all__ = ["export_comfyui", "export_compressed_tensors", "export_onnx", "export_quant_params"]
