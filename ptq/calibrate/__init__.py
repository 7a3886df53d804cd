"""Calibration: from a float model and some data to a quantized model."""

from ptq.calibrate.whole_model import quantize
