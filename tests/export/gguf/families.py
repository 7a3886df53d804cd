"""Tiny random models of each family, with tokenizers of the kinds that llama.cpp has."""

import json
import shutil
from functools import cache

import pytest
import torch
import transformers as hf
from tokenizers import Regex, Tokenizer, normalizers, processors, trainers
from tokenizers import pre_tokenizers as pre
from tokenizers.models import BPE

import ptq
from ptq.export.gguf.llama_cpp import _AWKWARD, _PROSE

needs_llama_cpp = pytest.mark.skipif(
    not shutil.which("llama-perplexity"), reason="needs llama.cpp's programs on the PATH"
)
CHAT = "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
SIZE = 700

# As they stand in the tokenizer.json of Llama 3, Qwen2 and Mistral NeMo.
_REGEXES = {
    "llama-bpe": r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    "qwen2": r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    "tekken": r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
}


@cache
def tokenizer(kind):
    """Its merges span any words of the awkward text, so a wrong cut gives other tokens."""
    special, is_spm = ["<unk>", "<s>", "</s>"], kind == "sentencepiece"
    options = {"byte_fallback": is_spm, "ignore_merges": kind in ("llama-bpe", "tekken")}
    own = Tokenizer(BPE(**options))
    if is_spm:
        own.pre_tokenizer = pre.Metaspace(prepend_scheme="first", split=False)
        special += [f"<0x{byte:02X}>" for byte in range(256)]
    else:
        own.pre_tokenizer = pre.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = [] if is_spm else pre.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=SIZE - 20, special_tokens=special, initial_alphabet=alphabet, max_token_length=5
    )
    own.train_from_iterator([_PROSE] if is_spm else [_AWKWARD] * 3 + [_PROSE], trainer)
    rules = json.loads(own.to_str())
    own = Tokenizer.from_str(json.dumps(rules | {"added_tokens": rules["added_tokens"][:3]}))
    if kind in _REGEXES:
        own.pre_tokenizer = pre.Sequence(
            [pre.Split(Regex(_REGEXES[kind]), "isolated"), own.pre_tokenizer]
        )
    elif not is_spm:
        digits = [pre.Digits(individual_digits=True)] * (kind == "smollm")
        own.pre_tokenizer = pre.Sequence([*digits, pre.ByteLevel(add_prefix_space=False)])
    if kind == "qwen2":
        own.normalizer = normalizers.NFC()
    if is_spm or kind in ("llama-bpe", "tekken"):
        own.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokens = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    return hf.PreTrainedTokenizerFast(tokenizer_object=own, chat_template=CHAT, **tokens)


def model(family="Llama", **changes):
    """Its weights are large enough for attention to matter, and no norm or bias is trivial."""
    keys = {"vocab_size": SIZE, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    keys |= {"max_position_embeddings": 128, "initializer_range": 0.15}
    keys |= {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}
    if family != "GPT2":
        keys |= {"intermediate_size": 96, "num_key_value_heads": 2}
    config = getattr(hf, f"{family}Config")(**keys | changes)
    built = hf.AutoModelForCausalLM.from_config(config).eval()
    for parameter in built.parameters():
        if parameter.dim() == 1:
            parameter.data += 0.2 * torch.randn_like(parameter)
    return built


def batches(count=2):
    return [{"input_ids": torch.randint(3, SIZE, (4, 32))} for _ in range(count)]


def quickly(built, format="q8_0", *changes):
    plain = [f"weights.format={format}", f"embeddings.format={format}", "weights.rounding=nearest"]
    recipe = ptq.Recipe.load("gguf-q8_0", [*plain, "quality=none", *changes])
    return ptq.quantize(built, batches(1), recipe)


def saved(built, folder, kind="smollm"):
    built.save_pretrained(folder)
    tokenizer(kind).save_pretrained(folder)
    return folder
