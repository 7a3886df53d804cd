"""Training a calibrated model's codes and biases towards its float model."""

from ptq.finetuning.distillation import Finetuning, finetune
