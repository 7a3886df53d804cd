"""The released name of the type that `ptq.evaluate` returns."""

from ptq.measure.evaluation import Evaluation as Evaluation
