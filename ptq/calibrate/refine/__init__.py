"""Improving a calibrated model: repairs, block reconstruction and distillation."""
