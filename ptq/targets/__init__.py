"""One record for each target: the program that will run the model. Nothing here imports torch.

Calibration, the list of repairs, the exporters and the advice in their errors all read these.
"""

from ptq.errors import PtqError
from ptq.recipe import Recipe
from ptq.targets.comfyui import COMFYUI
from ptq.targets.features import Feature
from ptq.targets.llama_cpp import LLAMA_CPP
from ptq.targets.onnx_runtimes import IREE, MIGRAPHX, ONNXRUNTIME, TENSORRT, OnnxTarget
from ptq.targets.record import Target
from ptq.targets.sharktank import SHARKTANK
from ptq.targets.vllm import VLLM

TARGETS = {
    t.name: t for t in (ONNXRUNTIME, IREE, MIGRAPHX, TENSORRT, VLLM, COMFYUI, SHARKTANK, LLAMA_CPP)
}


def target_of(recipe: Recipe) -> Target | None:
    """The target that the recipe's key `server` names, if any."""
    return TARGETS[recipe.server] if recipe.server else None


def onnx_target(name: str) -> OnnxTarget:
    choices = {t.name: t for t in TARGETS.values() if isinstance(t, OnnxTarget)}
    if name not in choices:
        raise PtqError(f"the target {name!r} is not one of: {', '.join(choices)}")
    return choices[name]
