"""One safetensors file, with FP8 linear layers as ComfyUI reads them."""

from ptq.export.comfyui.writing import export_comfyui

__all__ = ["export_comfyui"]
