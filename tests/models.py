"""Tiny random models and data."""

import random

import torch
import transformers as hf
from tokenizers import Tokenizer, pre_tokenizers
from tokenizers.models import WordLevel
from torch import nn

WORDS = [a + b for a in ("ka", "lo", "mi", "nu", "pe", "ro") for b in "bdfglmnrst"]
VOCABULARY = ["[PAD]", "[UNK]", ",", '"', *WORDS]
FORMATS = ["e4m3fnuz", "e4m3fn", "e5m2", "e5m2fnuz", "int8"]


def settings(format="e4m3fnuz", alpha=0.5, weights=None, inputs=None):
    return {
        "weights": {"format": format, **(weights or {})},
        "inputs": {"format": format, **(inputs or {})},
        "smoothing": {"alpha": alpha},
    }


def recipe(format="e4m3fnuz", alpha=0.5, weights=None, inputs=None, **keys):
    """A plain recipe with no ceiling, which does not change when the built-in ones improve."""
    return settings(format, alpha, weights, inputs) | {"quality": None} | keys


def mlp():
    return nn.Sequential(
        nn.Linear(12, 24), nn.ReLU(), nn.Linear(24, 20), nn.ReLU(), nn.Linear(20, 5)
    ).eval()


def mlp_batches(count=4):
    return [torch.randn(16, 12) * torch.logspace(-1, 1, 12) for _ in range(count)]


def cnn():
    return nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(8, 8, 3, padding=1, groups=2),
        nn.Conv2d(8, 6, 1),
        nn.ReLU6(),
        nn.Flatten(),
        nn.Linear(6 * 16, 5),
    ).eval()


def cnn_batches(count=3):
    return [torch.randn(4, 3, 8, 8) for _ in range(count)]


_SMALL = {
    "vocab_size": len(VOCABULARY),
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 64,
    "initializer_range": 0.1,
}


def llama(**changes):
    config = hf.LlamaConfig(
        **_SMALL | {"num_key_value_heads": 2, "tie_word_embeddings": True} | changes
    )
    return hf.LlamaForCausalLM(config).eval()


def gpt2():
    config = hf.GPT2Config(
        vocab_size=len(VOCABULARY),
        n_embd=32,
        n_layer=2,
        n_head=4,
        n_positions=64,
        bos_token_id=0,
        eos_token_id=0,
    )
    return hf.GPT2LMHeadModel(config).eval()


def bert():
    config = hf.BertConfig(**_SMALL, id2label={0: "bad", 1: "good"}, label2id={"bad": 0, "good": 1})
    return hf.BertForSequenceClassification(config).eval()


def resnet():
    config = hf.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1], num_labels=4)
    model = hf.ResNetForImageClassification(config).eval()
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm2d):
            for tensor, low in ((norm.weight, 0.5), (norm.running_var, 0.5)):
                nn.init.uniform_(tensor, low, 2)
            for tensor in (norm.bias, norm.running_mean):
                nn.init.normal_(tensor, std=0.3)
    return model


def token_batches(count=3, size=2, length=16):
    ids = [torch.randint(4, len(VOCABULARY), (size, length)) for _ in range(count)]
    return [{"input_ids": i, "attention_mask": torch.ones_like(i)} for i in ids]


def image_batches(count=2):
    return [{"pixel_values": torch.randn(4, 3, 32, 32)} for _ in range(count)]


ZOO = {
    "mlp": (mlp, mlp_batches),
    "cnn": (cnn, cnn_batches),
    "llama": (llama, token_batches),
    "gpt2": (gpt2, token_batches),
    "bert": (bert, token_batches),
    "resnet": (resnet, image_batches),
}


def output(model, batch):
    with torch.no_grad():
        return model(**batch).logits if isinstance(batch, dict) else model(batch)


def distance(found, expected):
    return ((found.double() - expected.double()).norm() / expected.double().norm()).item()


def tokenizer():
    words = Tokenizer(WordLevel({w: i for i, w in enumerate(VOCABULARY)}, unk_token="[UNK]"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return hf.PreTrainedTokenizerFast(tokenizer_object=words, unk_token="[UNK]", pad_token="[PAD]")


def image_processor():
    return hf.ConvNextImageProcessorPil(size={"shortest_edge": 32})


def sentences(count):
    generator = random.Random(0)
    return [" ".join(generator.choices(WORDS, k=generator.randint(4, 12))) for _ in range(count)]
