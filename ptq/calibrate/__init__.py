"""Calibration: from a float model and some data to a quantized model. Start at pipeline.py."""
