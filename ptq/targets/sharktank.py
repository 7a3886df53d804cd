"""AMD's sharktank, which imports a quant_params.json. Read in amdsharktank 3.9.0."""

from ptq.targets.features import Feature, formats
from ptq.targets.record import Target

SHARKTANK = Target(
    "sharktank",
    "sharktank",
    export="quant-params",
    recipes=("fp8-mi300", "int8"),
    accepts=formats("e4m3fnuz", "e4m3fn", "e5m2", "e5m2fnuz", "int8")
    | {Feature.OTHER_OPERATOR, Feature.LONG_INTEGER_SUM, Feature.ADDED_BIAS, Feature.HALF_BIAS}
    | {Feature.CHANNEL_SCALES, Feature.ZERO_POINT, Feature.MULTIPLIER, Feature.OUTPUT_SCALE}
    | {Feature.ATTENTION, Feature.FNUZ_ATTENTION},
    release="3.9",
    evidence="checked",  # docs/benchmarks.md
)
