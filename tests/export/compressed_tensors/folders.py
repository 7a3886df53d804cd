"""Sources on disk, and exports read without ptq."""

import json

import torch
import transformers as hf
from safetensors.torch import load_file
from torch import nn

from tests import models

PER_TOKEN = {"granularity": "token", "scaling": "dynamic"}


def stored(folder):
    return {k: t for file in folder.glob("model*.safetensors") for k, t in load_file(file).items()}


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def published(model, folder, dtype=torch.bfloat16):
    """Save the model as its makers would, and load it in float32, as the command does on a CPU."""
    for parameter in (p for p in model.parameters() if p.dim() == 1):
        nn.init.normal_(parameter, parameter.mean().item(), 0.2)  # ones and zeros fold too easily
    model.to(dtype).save_pretrained(folder)
    models.tokenizer().save_pretrained(folder)
    return type(model).from_pretrained(folder, dtype=torch.float32)


def loaded(folder, cls=hf.AutoModelForCausalLM):
    model, report = cls.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    return model
