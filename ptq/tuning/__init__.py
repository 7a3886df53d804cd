"""Meeting an accuracy budget by moving the fewest weights to dynamic scales or to float."""

from ptq.tuning.budget import Tuning, tune
