"""The released name of the type that `ptq.finetune` returns."""

from ptq.finetuning import Finetuning as Finetuning
