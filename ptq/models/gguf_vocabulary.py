"""A tokenizer as the keys of a GGUF file, if it is of a kind that llama.cpp has.

llama.cpp does not read a tokenizer's rules from the file. It has a fixed set of them, and the file
names one. So the rules have to be recognized, and any others refused.
"""

import copy
import json
import re
from pathlib import Path
from typing import Any

from ptq.errors import PtqError, explained
from ptq.models.hub import local_folder
from ptq.models.processors import own_tokenizer, tokenizer_of
from ptq.models.published import sources_of

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = range(1, 7)  # llama.cpp's token types
_SPACE = "▁"

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_REST = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_LLAMA3, _QWEN2 = (_CONTRACTIONS + digits + _REST for digits in (r"\p{N}{1,3}", r"\p{N}"))
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_TEKKEN = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*|\p{{N}}"
    + _REST.replace(r"[\r\n]*", r"[\r\n/]*")
)
# Byte-level BPE. The key is how text is cut into words, and whether a word that is a token skips
# the merges. The value is llama.cpp's name for that.
_PRE_TOKENIZERS = {
    (("words",), False): "gpt-2",
    (("digits", "words"), False): "smollm",
    ((_LLAMA3, "bytes"), True): "llama-bpe",
    ((_LLAMA3, "bytes"), False): "smaug-bpe",
    ((_QWEN2, "bytes"), False): "qwen2",
    ((_TEKKEN, "bytes"), True): "tekken",
}
# SentencePiece's BPE. The key is how spaces are marked, and the value whether one comes first.
_SPACE_PREFIXES = {("prefix", "spaces"): True, ("spaces",): False}


def published_tokenizer(model: Any, processor: Any = None) -> Any:
    """The tokenizer of `processor`, or else the model's, cutting text as its tokenizer.json says.

    transformers gives some tokenizers the rules of their class instead. SmolLM2's then keeps digits
    together, which it did not in training.
    """
    tokenizer = (
        own_tokenizer(model) if processor is None else copy.deepcopy(tokenizer_of(processor))
    )
    if (backend := getattr(tokenizer, "backend_tokenizer", None)) is None:
        return tokenizer
    # The float model's file comes first, since one that transformers has saved has those rules too.
    homes = filter(None, [*sources_of(model)[::-1], tokenizer.name_or_path])
    files = (folder / "tokenizer.json" for folder in map(local_folder, homes) if folder)
    for file in filter(Path.is_file, files):
        with explained(f"cannot read {file.name}"):
            published = type(backend).from_file(str(file))
        if published.get_vocab(False) == backend.get_vocab(False):
            backend.model, backend.normalizer = published.model, published.normalizer
            backend.pre_tokenizer = published.pre_tokenizer
            break
    return tokenizer


def vocabulary_keys(tokenizer: Any, size: int, stops: list[int]) -> dict[str, Any]:
    """The keys for a model with `size` rows of embeddings, which ends its answers with `stops`."""
    rules = _rules_of(tokenizer)
    if rules is None or rules["model"]["type"] != "BPE":
        raise PtqError("it has no tokenizer" if tokenizer is None else "its tokenizer is not BPE")
    added = {token["id"]: token for token in rules["added_tokens"]}
    texts = {index: text for text, index in rules["model"]["vocab"].items()}
    texts |= {index: token["content"] for index, token in added.items()}
    if max(texts) >= size:
        raise PtqError(f"its tokenizer has the id {max(texts)}, and the model only {size} tokens")
    if any(token[key] for token in added.values() for key in ("lstrip", "rstrip", "single_word")):
        raise PtqError("its tokenizer has added tokens that depend on the text around them")
    keys = _of_the_kind(rules, texts, size)
    has_bytes = keys["model"] == "llama"

    def kind(index: int) -> int:
        if has_bytes and re.fullmatch("<0x[0-9A-F]{2}>", texts.get(index, "")):
            return _BYTE
        if has_bytes and index == tokenizer.unk_token_id:
            return _UNKNOWN
        if index in added:
            return _CONTROL if added[index]["special"] else _USER_DEFINED
        return _NORMAL if index in texts else _UNUSED

    keys["tokens"] = [texts.get(index, f"[PAD{index}]") for index in range(size)]
    keys["token_type"] = [kind(index) for index in range(size)]
    keys = {f"tokenizer.ggml.{k}": v for k, v in (keys | _special_ids(tokenizer, stops)).items()}
    return keys | _chat_templates(tokenizer)


def vocabulary_bytes(tokenizer: Any) -> int:
    """At least what the tokenizer takes in a GGUF file, whoever writes that."""
    merges = (_rules_of(tokenizer) or {}).get("model", {}).get("merges", ())
    texts = [*map(" ".join, merges), *_chat_templates(tokenizer).values()]
    return sum(len(token.encode()) + 16 for token in tokenizer.get_vocab()) + sum(
        len(str(text).encode()) + 8 for text in texts
    )


def _rules_of(tokenizer: Any) -> Any:
    backend = getattr(tokenizer, "backend_tokenizer", None)
    return None if backend is None else json.loads(backend.to_str())


def _of_the_kind(rules: Any, texts: dict[int, str], size: int) -> dict[str, Any]:
    """The keys that say how text becomes tokens."""
    model, steps = rules["model"], (*_steps(rules["normalizer"]), *_steps(rules["pre_tokenizer"]))
    is_plain = not any(map(model.get, ("continuing_subword_prefix", "end_of_word_suffix")))
    if is_plain and (name := _PRE_TOKENIZERS.get((steps, model["ignore_merges"]))):
        return {"model": "gpt2", "pre": name, "merges": [*map(" ".join, model["merges"])]}
    has_every_byte = all(f"<0x{byte:02X}>" in model["vocab"] for byte in range(256))
    if not (is_plain and steps in _SPACE_PREFIXES and model["byte_fallback"] and has_every_byte):
        raise PtqError("its tokenizer cuts text by rules that ptq does not know")
    # llama.cpp joins the neighbours that make the token with the highest score.
    ranks = {"".join(pair): rank for rank, pair in reversed([*enumerate(model["merges"])])}
    scores = [-float(ranks.get(texts.get(index, ""), 10**9)) for index in range(size)]
    prefix = _SPACE_PREFIXES[steps]
    return {"model": "llama", "pre": "default", "scores": scores, "add_space_prefix": prefix}


def _steps(step: Any) -> list[str]:
    """A normalizer or a pre-tokenizer in the words of the tables above."""
    match step:
        case None | {"type": "NFC"}:  # llama.cpp takes text as it comes, nearly always in NFC
            return []
        case {"type": "Sequence"}:
            parts = step.get("normalizers") or step.get("pretokenizers") or ()
            return [word for part in parts for word in _steps(part)]
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return ["words" if step["use_regex"] else "bytes"]
        case {"type": "Digits", "individual_digits": True}:
            return ["digits"]
        case {
            "type": "Split",
            "pattern": {"Regex": regex},
            "behavior": "Isolated",
            "invert": False,
        }:
            return [regex]
        case {"type": "Prepend", "prepend": mark} if mark == _SPACE:
            return ["prefix"]
        case {"type": "Replace", "pattern": {"String": " "}, "content": mark} if mark == _SPACE:
            return ["spaces"]
        case {"type": "Metaspace", "replacement": mark, "split": False} if mark == _SPACE:
            return ["prefix"] * (step["prepend_scheme"] != "never") + ["spaces"]
    return ["unknown"]


def _special_ids(tokenizer: Any, stops: list[int]) -> dict[str, Any]:
    bos, plain = tokenizer.bos_token_id, tokenizer.encode("a", add_special_tokens=False)
    ends = [each for each in dict.fromkeys([tokenizer.eos_token_id, *stops]) if each is not None]
    whole = tokenizer.encode("a")
    starts, closes = whole[:1] == [bos], whole[-1:] == [tokenizer.eos_token_id]
    if whole != [bos] * starts + plain + [tokenizer.eos_token_id] * closes:
        raise PtqError("its tokenizer puts other tokens around a text than a start and an end")
    ids = {"bos": bos, "unknown": tokenizer.unk_token_id, "padding": tokenizer.pad_token_id}
    ids |= dict(zip(("eos", "eot", "eom"), ends, strict=False))  # llama.cpp stops at each of these
    keys = {f"{name}_token_id": index for name, index in ids.items() if index is not None}
    return keys | {"add_bos_token": starts, "add_eos_token": closes}


def _chat_templates(tokenizer: Any) -> dict[str, Any]:
    own = tokenizer.chat_template or {}
    named = {"default": own} if isinstance(own, str) else own
    others = {re.sub(r"\W", "_", name): text for name, text in named.items() if name != "default"}
    keys = {"tokenizer.chat_template": named.get("default"), "tokenizer.chat_templates": [*others]}
    keys |= {f"tokenizer.chat_template.{name}": text for name, text in others.items()}
    return {key: value for key, value in keys.items() if value}
