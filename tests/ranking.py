"""Each layer's effect on a model's output, as repairs rank it."""

from contextlib import closing

import ptq
from ptq.calibrate.refine.sensitivity import effects
from ptq.calibrate.selection import select_layers
from ptq.calibrate.solver import Solver
from ptq.calibrate.walk.ranks import ALONE
from ptq.execution.batches import as_batches
from ptq.layers.records import ModelRecord
from ptq.measure.meaning import Meaning


def effects_of(model, calibration, recipe, batches, metric="kl", logits=None):
    recipe = ptq.Recipe.load(recipe)
    selection = select_layers(model, recipe)
    with closing(Solver(model, calibration, selection, recipe, ALONE, None)) as solver:
        solution = solver.first(recipe, selection, ModelRecord())
    pairs = [(batch, None) for batch in as_batches(batches)]
    return effects(solution, Meaning(model, logits, None), pairs, metric, solution.by_name())
