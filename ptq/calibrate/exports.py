"""Which targets can take a selection of layers, told before they are calibrated."""

from collections import defaultdict
from collections.abc import Iterator

from torch import nn

from ptq.calibrate.candidate import Candidate
from ptq.calibrate.selection import Selection
from ptq.calibrate.servable import require_servable
from ptq.errors import PtqError, listing
from ptq.execution.batches import is_graph
from ptq.operators import COMMON_OPERATORS
from ptq.recipe import Recipe
from ptq.targets import TARGETS, VLLM, Feature, Target
from ptq.targets.choosing import features_of, refuse


def require_accepted(
    model: nn.Module, selection: Selection, recipe: Recipe, target: Target
) -> None:
    """Raise if this model's layers need something that the target lacks."""
    if is_graph(model) and Feature.ONNX_SOURCE not in target.accepts:
        raise PtqError(f"an ONNX source comes back as ONNX, which {target.title} does not read")
    needs = _needs(selection, recipe)
    refused = [feature for feature in needs if feature not in target.accepts]
    refuse(target, recipe, refused, f" ({listing(needs[refused[0]], 3)})" if refused else "")
    if target is VLLM:
        require_servable(model, selection.layers, recipe)


def exports_of(selection: Selection, recipe: Recipe) -> list[Target]:
    """The targets that the model can be exported for, which a repair has to keep."""
    needs = _needs(selection, recipe).keys()
    return [target for target in TARGETS.values() if needs <= target.accepts]


def _needs(selection: Selection, recipe: Recipe) -> dict[str, list[str]]:
    """Each feature that the layers may use, with their names."""
    needs = defaultdict[str, list[str]](list)
    for layer in selection.layers:
        for feature in (*features_of(recipe, layer.settings), *_of_the_model(layer)):
            needs[feature].append(layer.name)
    return needs


def _of_the_model(layer: Candidate) -> Iterator[str]:
    settings, geometry, bias = layer.settings, layer.geometry, layer.module.bias
    corrected, is_half = settings.bias_correction, layer.module.weight.element_size() < 4
    rounds_outputs = layer.rounds_outputs
    has = {
        Feature.EXPERTS: layer.routed,
        Feature.OTHER_OPERATOR: geometry.op != "linear" or geometry.transposed,
        Feature.OTHER_CONVOLUTION: geometry.op not in COMMON_OPERATORS,
        Feature.ADDED_BIAS: corrected and bias is None,
        Feature.HALF_BIAS: corrected and bias is not None and is_half,
        Feature.OUTPUT_SCALE: rounds_outputs,
        Feature.CHANNEL_OUTPUT_SCALES: rounds_outputs,
    }
    return (feature for feature, applies in has.items() if applies)
