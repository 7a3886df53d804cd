"""Folders of ONNX graphs that Optimum's ORTModel classes load. See docs/onnxruntime.md."""

from ptq.export.optimum.checking import verify_folder
from ptq.export.optimum.folder import is_export
from ptq.export.optimum.running import runner

__all__ = ["is_export", "runner", "verify_folder"]
