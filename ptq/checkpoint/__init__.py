"""Checkpoints: a folder with ptq.json, safetensors, and the model's config and tokenizer."""

from ptq.checkpoint.reading import load
from ptq.checkpoint.writing import save
