"""LoRA adapters are merged into their base, or refused by name."""

import copy
import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

import ptq
from ptq.commands.opening import open_float_model
from ptq.models.loading import ModelOptions, load_float_model
from ptq.models.provenance import model_files
from tests import models

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore:::peft")


@pytest.fixture(autouse=True)
def base(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    models.llama(pad_token_id=0).save_pretrained("base")
    models.tokenizer().save_pretrained("base")


def adapted(folder="adapter", model=None, **settings):
    """Save an adapter whose trainable weights have all moved, and return the unmerged model."""
    model = model or hf.LlamaForCausalLM.from_pretrained("base")
    settings = {"r": 2, "target_modules": ["q_proj", "down_proj"]} | settings
    wrapped = peft.get_peft_model(model, peft.LoraConfig(**settings)).eval()
    for parameter in wrapped.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    wrapped.save_pretrained(folder)
    return wrapped


def loaded(source, **options):
    return load_float_model(ModelOptions(str(source), device="cpu", **options))


def assert_same_outputs(found, expected):
    (batch,) = models.token_batches(1)
    assert models.distance(models.output(found, batch), models.output(expected, batch)) < 1e-5


@pytest.mark.parametrize(
    ("folder", "settings"),
    [
        ("adapter", {}),
        ("base", {}),
        ("base/adapter", {"use_dora": True}),
        ("adapter", {"target_modules": ["lm_head"]}),
        ("adapter", {"target_modules": ["embed_tokens"]}),
        ("adapter", {"modules_to_save": ["lm_head"]}),
    ],
)
def test_the_merged_model_gives_the_adapted_outputs(folder, settings):
    expected = adapted(folder, **settings)
    model = loaded(folder)
    assert type(model) is hf.LlamaForCausalLM
    assert_same_outputs(model, expected)
    is_tied = model.lm_head.weight is model.model.embed_tokens.weight
    assert model.config.tie_word_embeddings == is_tied


def test_an_adapter_brings_its_own_head_or_added_tokens():
    classifier = hf.LlamaForSequenceClassification.from_pretrained("base", num_labels=3)
    expected = adapted("classifier", classifier, task_type="SEQ_CLS")
    assert_same_outputs(loaded("classifier"), expected)
    larger = hf.LlamaForCausalLM.from_pretrained("base")
    larger.resize_token_embeddings(70, mean_resizing=False)
    expected = adapted("larger", larger)
    assert_same_outputs(loaded("larger"), expected)


def test_an_adapter_and_its_base_are_found_by_hub_id(monkeypatch):
    expected = adapted()
    config = json.loads(Path("adapter/adapter_config.json").read_text())
    config["base_model_name_or_path"] = "someone/base"
    Path("adapter/adapter_config.json").write_text(json.dumps(config))
    for name in ("base", "adapter"):
        repository = Path(f"cache/models--someone--{name}")
        shutil.copytree(name, repository / "snapshots" / ("0" * 40))
        (repository / "refs").mkdir()
        (repository / "refs/main").write_text("0" * 40)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(Path("cache").absolute()))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert_same_outputs(loaded("someone/adapter"), expected)


def test_eval_compares_with_the_merged_model(cli, folders):
    expected, data = adapted(), ("--data", folders.text, "--samples", 8, "--seq-len", 16)
    result = cli("calibrate", "--model", "adapter", *data, "--recipe", "int8", "--out", "q")
    assert result.code == 0, result.err
    (batch,) = models.token_batches(1)
    found = models.output(ptq.load("q"), batch)
    assert models.distance(found, models.output(expected, batch)) < 0.1
    assert (result := cli("eval", "q", *data, "--json")).code == 0, result.err
    assert result.json["kl"] < 0.005
    assert Path("base/model.safetensors") in set(model_files("adapter"))


def test_what_cannot_be_merged_is_refused(monkeypatch):
    wrapped = adapted()
    with pytest.raises(ptq.PtqError, match="merge_and_unload"):
        ptq.quantize(wrapped, models.token_batches())
    with pytest.raises(ptq.PtqError, match="--low-memory cannot merge the adapter"):
        loaded("adapter", low_memory=True)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "peft", None)
        with pytest.raises(ptq.PtqError, match=r"adapter.*\[lora\]"):
            loaded("adapter")

    tensors = copy.deepcopy(load_file(weights := "adapter/adapter_model.safetensors"))
    save_file({k.replace("layers.1", "layers.7"): t for k, t in tensors.items()}, weights)
    with pytest.raises(ptq.PtqError, match=r"cannot merge the adapter.*layers\.1"):
        loaded("adapter")
    shutil.copy(weights, "base")
    with pytest.raises(ptq.PtqError, match=r"adapter_config\.json"):
        loaded("base")

    prompts = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    (model := models.llama()).name_or_path = "base"
    peft.get_peft_model(model, prompts).save_pretrained("prompts")
    with pytest.raises(ptq.PtqError, match="PROMPT_TUNING adapter changes no weights"):
        loaded("prompts")


def test_an_adapter_in_a_subfolder_is_not_passed_over():
    adapted("base/checkpoint-10")
    with pytest.raises(ptq.PtqError, match="checkpoint-10 would not be merged"):
        open_float_model(ModelOptions("base"), None)
