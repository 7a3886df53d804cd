"""Training through the quantizer: in 8 bits from the start, or to mend a calibrated model."""

from ptq.training.distillation import Finetuning, finetune
from ptq.training.preparation import prepare_training

__all__ = ["Finetuning", "finetune", "prepare_training"]
