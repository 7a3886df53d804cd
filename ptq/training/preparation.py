"""`prepare_training`: swap a model's linear layers for ones that train with 8-bit matmuls."""

from collections.abc import Callable

from torch import nn
from torch.nn.utils.parametrize import is_parametrized

from ptq.calibrate.selection import select_layers
from ptq.errors import PtqError, listing, warn
from ptq.execution.batches import require_module
from ptq.execution.placement import placed
from ptq.layers import swap_layers
from ptq.layers.experts import is_stacked
from ptq.layers.swap import Model, float_originals
from ptq.recipe import Recipe, RecipeLike
from ptq.training.linear import TrainLinear
from ptq.training.ranks import Histories


def prepare_training(
    model: Model,
    recipe: RecipeLike = "train-fp8",
    select: Callable[[nn.Module, str], bool] | None = None,
) -> Model:
    """Make the linear layers that the recipe includes, and that `select` accepts, train in 8 bits.

    The model is changed in place and returned. Its parameters stay the same objects, in float.
    After training, `quantize` and `save` make an ordinary checkpoint of it.
    """
    recipe = Recipe.load(recipe)
    require_module(model)
    if recipe.training is None:
        raise PtqError(
            "the recipe has no training section. Use train-fp8, train-fp8-delayed or train-int8, "
            "or a recipe that extends one."
        )
    if select is not None and not callable(select):
        raise PtqError("select is a function of a module and its name. Patterns go in the recipe.")
    if float_originals(model):
        raise PtqError("the model is already prepared for training")
    with placed(model):
        candidates = select_layers(model, recipe, select, keeps_ties=True).layers

    # Layers inside these modules cannot be swapped: the module reads their weights without calling
    # them, or computes its weights anew for each call.
    out_of_reach = {
        part: name
        for name, module in model.named_modules()
        if isinstance(module, nn.MultiheadAttention)
        or is_stacked(module)
        or is_parametrized(module)
        for part in module.modules()
    }
    histories, layers = Histories(), dict[nn.Module, nn.Module]()
    for c in candidates:
        if c.geometry.spatial:
            out_of_reach[c.module] = c.name
        elif c.module not in out_of_reach:
            rules = c.settings.training or recipe.training
            layers[c.module] = TrainLinear(c.module, c.name, c.settings, rules, histories)
    left = listing(list(dict.fromkeys(out_of_reach.values())))
    if not layers:
        raise PtqError(f"nothing to convert: no plain linear layer is selected, only {left}")
    if left:
        warn(f"these modules are not plain linear layers, so they train in float: {left}")
    swap_layers(model, layers)
    return model
