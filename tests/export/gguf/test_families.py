"""The architectures that need no template. llama.cpp is the judge."""

import copy

import gguf
import pytest
import torch
import transformers as hf
from tokenizers import processors

import ptq
from ptq.errors import PtqWarning
from ptq.export.gguf import by_name, llama_cpp, writing
from ptq.models import gguf_metadata, gguf_vocabulary
from tests.export.gguf import families
from tests.export.gguf.families import needs_llama_cpp

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"rope_theta": 500.0, "original_max_position_embeddings": 32}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
LINEAR = {"rope_type": "linear", "factor": 2.0}
WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
WIDE |= {"initializer_range": 0.08}
CASES = {
    "Llama 2": ("Llama", "sentencepiece", "q4_0", {"rope_parameters": LINEAR}),
    "Llama 3": ("Llama", "llama-bpe", "q4_k", WIDE | {"rope_parameters": LLAMA3}),
    "SmolLM2": ("Llama", "smollm", "iq4_nl", {"tie_word_embeddings": True, "attention_bias": True}),
    "SmolLM3": ("SmolLM3", "llama-bpe", "q5_0", {"num_hidden_layers": 4}),
    "Mistral": ("Mistral", "tekken", "q2_k", WIDE | {"head_dim": 128, "sliding_window": None}),
    "Qwen2": ("Qwen2", "qwen2", "q5_1", {"rope_parameters": YARN}),
    "Qwen3": ("Qwen3", "qwen2", "q6_k", WIDE | {"head_dim": 64, "tie_word_embeddings": True}),
    "GPT-2": ("GPT2", "gpt-2", "q4_1", {}),
}


def exported(case, path, *changes):
    family, kind, format, keys = CASES[case]
    model = families.quickly(families.model(family, **keys), format, *changes)
    return model, ptq.export_gguf(model, path, processor=families.tokenizer(kind))


@needs_llama_cpp
@pytest.mark.parametrize("case", CASES)
def test_llama_cpp_gives_the_checkpoints_tokens_and_predictions(case, tmp_path):
    _, verdict = exported(case, tmp_path / "m.gguf")
    assert {r.check for r in verdict.layers if r.name == "llama.cpp"} == {"tokens", "predictions"}
    assert verdict.ok and not verdict.skipped


@needs_llama_cpp
@pytest.mark.parametrize("case", ["SmolLM2", "Qwen3"])
def test_so_do_its_own_kernels_which_round_their_inputs(case, tmp_path, monkeypatch):
    monkeypatch.setenv("LLAMA_ARG_UBATCH", "16")  # too few rows for BLAS
    _, verdict = exported(case, tmp_path / "m.gguf", "exclude=*.0.mlp.up_proj")
    (found,) = (record for record in verdict.layers if record.check == "predictions")
    assert found.tolerance / 20 < found.error < found.tolerance


@needs_llama_cpp
@pytest.mark.parametrize("fault", ["rows", "scaling", "cuts"])
def test_llama_cpp_finds_what_reading_back_cannot(fault, tmp_path, monkeypatch):
    if fault == "rows":
        monkeypatch.setattr(by_name, "_in_pairs", lambda count, _: torch.arange(count))
    elif fault == "scaling":
        monkeypatch.setattr(gguf_metadata, "_rope_keys", lambda _: {"rope.freq_base": 1e4})
    else:
        names = dict.fromkeys(gguf_vocabulary._PRE_TOKENIZERS, "gpt-2")
        monkeypatch.setattr(gguf_vocabulary, "_PRE_TOKENIZERS", names)
    with pytest.raises(ptq.VerificationError, match="cuts a text" if fault == "cuts" else "predic"):
        exported("SmolLM2" if fault == "cuts" else "Llama 2", tmp_path / "m.gguf")
    assert not list(tmp_path.iterdir())


def test_without_llama_cpp_the_file_is_read_back_and_the_rest_is_reported(tmp_path, monkeypatch):
    monkeypatch.setattr(llama_cpp.shutil, "which", lambda _: None)
    model = families.quickly(families.model("Mistral", sliding_window=48, eos_token_id=[2, 7]))
    with pytest.warns(PtqWarning, match="llama-perplexity is not on the PATH"):
        verdict = ptq.export_gguf(
            model, tmp_path / "m.gguf", processor=families.tokenizer("tekken")
        )
    assert {skip.check for skip in verdict.skipped} == {"tokens", "predictions"}
    keys = {k: field.contents() for k, field in gguf.GGUFReader(tmp_path / "m.gguf").fields.items()}
    assert keys["llama.context_length"] == 48  # llama.cpp would attend past the window
    assert keys["tokenizer.chat_template"] == families.CHAT
    assert (keys["tokenizer.ggml.eos_token_id"], keys["tokenizer.ggml.eot_token_id"]) == (2, 7)
    assert len(keys["tokenizer.ggml.tokens"]) == families.SIZE


@pytest.mark.parametrize(
    ("family", "keys", "reason"),
    [
        ("Llama", {"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ("Qwen2", {"rope_parameters": LLAMA3}, "rope_type='llama3'"),
        ("Qwen2", {"rope_parameters": YARN | {"beta_fast": 8}}, "beta_fast=8"),
        ("SmolLM3", {"no_rope_layer_interval": 2}, "no_rope_layers"),
        ("GPT2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
    ],
)
def test_what_llama_cpp_would_compute_otherwise_is_refused(family, keys, reason, tmp_path):
    with pytest.raises(ptq.PtqError, match=f"would compute another model.*{reason}"):
        families.quickly(families.model(family, **keys))
    model = families.quickly(families.model(family, **keys), "q8_0", "server=none")
    with pytest.raises(ptq.PtqError, match=f"would compute another model.*{reason}"):
        ptq.export_gguf(model, tmp_path / "m.gguf", tmp_path / "f16.gguf")


@pytest.mark.parametrize(
    ("family", "reason"),
    [("Gemma", "no table for the architecture GemmaForCausalLM"), ("Llama", "it has no tokenizer")],
)
def test_calibration_says_that_a_template_will_be_needed(family, reason, tmp_path):
    with pytest.warns(PtqWarning, match=f"will need a template, since .*{reason}.*convert_hf"):
        model = families.quickly(families.model(family))
    with pytest.raises(ptq.PtqError, match=f"needs a template, since .*{reason}"):
        ptq.export_gguf(model, tmp_path / "m.gguf")


def test_other_formats_and_ggmls_stay_out_of_each_others_exports(tmp_path):
    plain = ptq.Recipe.load("int8", ["quality=none", "embeddings=q8_0", "smoothing.alpha=none"])
    model = ptq.quantize(families.model(), families.batches(1), plain)
    with pytest.raises(
        ptq.PtqError, match=r"llama\.cpp cannot represent the format int8.*gguf-q8_0"
    ):
        ptq.export_gguf(model, tmp_path / "m.gguf")
    with pytest.raises(ptq.PtqError, match=r"the format q8_0 \(model.embed_tokens"):
        ptq.export_onnx(model, families.batches(1), tmp_path / "m.onnx")
    with pytest.raises(ptq.PtqError, match="the format q8_0"):
        writing.features.require(families.quickly(families.model()), ptq.targets.VLLM)


def test_the_rules_in_tokenizer_json_win_over_those_of_its_class(tmp_path):
    families.tokenizer("smollm").save_pretrained(tmp_path)
    loaded = hf.GPT2Tokenizer.from_pretrained(tmp_path)
    text, before = "or 20261", loaded.encode("or 20261")
    tokenizer = gguf_vocabulary.published_tokenizer(families.model(), loaded)
    assert tokenizer.encode(text) == families.tokenizer("smollm").encode(text)
    assert loaded.encode(text) == before
    keys = gguf_vocabulary.vocabulary_keys(tokenizer, families.SIZE, [])
    assert keys["tokenizer.ggml.pre"] == "smollm"


@needs_llama_cpp
def test_a_tokenizer_that_ends_each_text(tmp_path):
    tokenizer = copy.deepcopy(families.tokenizer("sentencepiece"))
    ends = processors.TemplateProcessing("<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)])
    tokenizer.backend_tokenizer.post_processor = ends
    model = families.quickly(families.model())
    assert not ptq.export_gguf(model, tmp_path / "m.gguf", processor=tokenizer).skipped
