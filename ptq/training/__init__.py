"""Training with 8-bit matmuls, on float master weights."""

from ptq.training.preparation import prepare_training
