"""Folders of ONNX graphs that Optimum's ORTModel classes load. docs/optimum.md describes them."""

from ptq.export.optimum.checking import verify_folder
from ptq.export.optimum.folder import is_export
from ptq.export.optimum.running import runner

__all__ = ["is_export", "runner", "verify_folder"]
