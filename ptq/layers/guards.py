"""Refusing the methods of transformers and diffusers that would go wrong on quantized layers."""

import sys
from typing import Any, NoReturn

from ptq.errors import PtqError

_SAVING_LIBRARIES = ("transformers", "diffusers", "huggingface_hub")


def already_tied(*args: Any, **kwargs: Any) -> None:
    """Replaces `tie_weights`, which would look for parameters that a quantized tie lacks."""


def refuse_resizing(*args: Any, **kwargs: Any) -> NoReturn:
    raise PtqError(
        "resize_token_embeddings cannot resize a quantized embedding or head. Resize the float "
        "model, and then quantize it."
    )


def refuse_save_pretrained(*args: Any, **kwargs: Any) -> NoReturn:
    raise PtqError(
        "save_pretrained cannot store quantized layers: they would load with random weights. Use "
        "ptq.save(model, folder) and ptq.load(folder), or ptq.export_compressed_tensors for a "
        "folder that transformers loads."
    )


def refuse_if_in_save_pretrained() -> None:
    """Raise if a library's `save_pretrained` is what asks for a quantized layer's tensors.

    When only a part of a model is quantized, ptq never sees the whole, so it cannot replace that
    method. The call stack is all that tells. peft is let through: it saves only its adapters.
    """
    frame: Any = sys._getframe()
    while frame := frame.f_back:
        if frame.f_code.co_name == "save_pretrained":
            library = frame.f_globals.get("__name__", "").partition(".")[0]
            if library == "peft":
                return
            if library in _SAVING_LIBRARIES:
                refuse_save_pretrained()
