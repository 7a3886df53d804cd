"""Exporters. Each refuses what it cannot represent, and checks its output before keeping it."""

from ptq.export.comfyui import export_comfyui
from ptq.export.compressed_tensors.writing import export_compressed_tensors
from ptq.export.onnx.writing import export_onnx
from ptq.export.optimum.writing import export_optimum
from ptq.export.quant_params.importing import import_quant_params
from ptq.export.quant_params.writing import export_quant_params
