"""The record of one layer on its way through calibration."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from torch import Tensor

from ptq.calibrate.candidate import Candidate
from ptq.calibrate.observe.observers import Hessian, Histogram
from ptq.calibrate.observe.statistics import InputStats
from ptq.calibrate.transform.smoothing import InputPlan
from ptq.calibrate.walk.stand_ins import StandIn
from ptq.layers import QuantLayer
from ptq.numerics.quantizer import Quantizer


@dataclass(eq=False, repr=False)
class LayerProgress:
    """What is known of one layer so far. The stages of a block fill in the fields in this order."""

    stats: InputStats
    owner: int = 0
    """The rank that solves the layer. Only there are `histogram` and `hessian` complete."""
    plan: InputPlan = field(init=False)
    output_mul: Tensor | None = None
    """A later layer's multiplier, if that is folded into this layer's outputs."""
    histogram: Histogram | None = None
    hessian: Hessian | None = None
    output_hessian: Tensor | None = None
    inputs: Quantizer = field(init=False)
    shared_weight_scale: Tensor | None = None
    """The scale that it has in common with the layers that a server fuses it with."""
    result: QuantLayer = field(init=False)
    stand_in: StandIn = field(init=False)
    """It runs `result` in the float layer's place, for the stages that need that."""

    @property
    def candidate(self) -> Candidate:
        return self.stats.candidate

    @property
    def name(self) -> str:
        return self.stats.candidate.name

    def siblings(self, layers: Iterable["LayerProgress"]) -> list["LayerProgress"]:
        """Those of `layers` that get this layer's input, as q, k and v do, itself included."""
        return [layer for layer in layers if layer.stats.first_sibling == self.stats.first_sibling]
