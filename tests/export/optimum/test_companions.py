"""The config and the tokenizer of an Optimum folder, which transformers 4 has to read."""

import json
import shutil

import pytest
import transformers as hf

import ptq
from ptq.export.optimum.config import for_version_4
from ptq.export.optimum.processor import write_processor
from tests import models

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
LINEAR = {"rope_type": "linear", "factor": 8.0}
PLAIN = {"rope_type": "default", "rope_theta": 44.0}
FACTORS = {"short_factor": [1.0, 1.0], "long_factor": [2.0, 2.0]}


@pytest.mark.parametrize(
    ("name", "settings", "expected"),
    [
        ("Llama", {"rope_parameters": PLAIN}, {"rope_theta": 44.0, "rope_scaling": None}),
        (
            "Qwen2",
            {"rope_parameters": PLAIN | YARN, "max_position_embeddings": 64},
            {"rope_theta": 44.0, "rope_scaling": YARN},
        ),
        (
            "GPTNeoX",
            {"rope_parameters": PLAIN | {"partial_rotary_factor": 0.5}},
            {"rotary_emb_base": 44.0, "rotary_pct": 0.5},
        ),
        (
            "Gemma3Text",
            {"rope_theta": 5.0, "rope_local_base_freq": 44.0, "rope_scaling": LINEAR},
            {"rope_theta": 5.0, "rope_local_base_freq": 44.0, "rope_scaling": LINEAR},
        ),
        (
            "Phi3",
            {"hidden_size": 128, "rope_parameters": PLAIN | FACTORS | {"rope_type": "longrope"}},
            {"rope_scaling": {"type": "longrope"} | FACTORS},
        ),
        ("T5", {"tie_word_embeddings": False}, {"tie_word_embeddings": False}),
        ("Qwen3Moe", {"num_experts": 7}, {"num_experts": 7}),
    ],
)
def test_settings_have_their_old_names_too(name, settings, expected):
    config = getattr(hf, f"{name}Config")(**json.loads(json.dumps(settings)))
    written = for_version_4(json.loads(config.to_json_string()))
    assert {key: written[key] for key in expected} == expected
    again = type(config).from_dict(written)  # and version 5 still reads the same
    for key, value in (getattr(config, "rope_parameters", None) or {}).items():
        assert again.rope_parameters[key] == value


@pytest.fixture
def saved(tmp_path):
    """A function from a checkpoint's tokenizer to the files that an export of it gets."""
    source = tmp_path / "source"
    models.llama().save_pretrained(source)
    models.tokenizer().save_pretrained(source)
    (source / "special_tokens_map.json").write_text('{"pad_token": "[PAD]"}')
    model = hf.AutoModelForCausalLM.from_pretrained(source)
    ptq.quantize(model, models.token_batches(1), models.recipe())

    def export(tokenizer, source_is_gone=False):
        ptq.save(model, tmp_path / "q", processor=tokenizer)
        if source_is_gone:
            shutil.rmtree(source)
        (folder := tmp_path / "o").mkdir()
        write_processor(ptq.load(tmp_path / "q"), None, folder)
        return folder

    return export


def test_the_sources_files_are_copied(saved):
    assert (saved(models.tokenizer()) / "special_tokens_map.json").exists()


@pytest.mark.parametrize("source_is_gone", [False, True])
def test_the_checkpoints_tokenizer_is_converted_if_the_source_lacks_it(saved, source_is_gone):
    tokenizer = models.tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": ["<new>"]})
    folder = saved(tokenizer, source_is_gone)
    config = json.loads((folder / "tokenizer_config.json").read_text())
    assert config["tokenizer_class"] == "PreTrainedTokenizerFast"
    assert config["additional_special_tokens"] == ["<new>"]
    assert "extra_special_tokens" not in config
    assert hf.AutoTokenizer.from_pretrained(folder).get_vocab() == tokenizer.get_vocab()


def test_a_processors_parts_get_files_of_their_own(tmp_path):
    (tmp_path / "vocab.json").write_text('{"<pad>": 0, "<s>": 1, "</s>": 2, "<unk>": 3, "|": 4}')
    tokenizer = hf.Wav2Vec2CTCTokenizer(tmp_path / "vocab.json")
    processor = hf.Wav2Vec2Processor(hf.Wav2Vec2FeatureExtractor(sampling_rate=8000), tokenizer)
    write_processor(models.bert(), processor, tmp_path)
    assert json.loads((tmp_path / "preprocessor_config.json").read_text())["sampling_rate"] == 8000
    assert "extra_special_tokens" not in json.loads(
        (tmp_path / "tokenizer_config.json").read_text()
    )
