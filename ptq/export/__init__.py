"""Exporters. Each checks what it wrote before putting it in place."""

from ptq.export.onnx_file import export_onnx

__all__ = ["export_onnx"]
