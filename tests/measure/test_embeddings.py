"""A sentence encoder is scored after its own pooling."""

import copy
import json

import pytest
import torch
import transformers as hf
from safetensors.torch import save_file

import ptq
from ptq.errors import PtqWarning
from tests import models

WEIGHT = torch.randn(8, 32, generator=torch.Generator().manual_seed(0)) / 4
RANKS = torch.arange(1.0, 17)


def encoder(folder, pooling, *after):
    hf.BertModel(models.bert().config).save_pretrained(folder)
    modules = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    for kind in ("Pooling", *after):
        modules.append({"path": kind, "type": f"sentence_transformers.models.{kind}"})
        (folder / kind).mkdir()
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "Pooling/config.json").write_text(json.dumps(pooling))
    if "Dense" in after:
        (folder / "Dense/config.json").write_text(
            '{"activation_function": "torch.nn.modules.activation.Tanh"}'
        )
        save_file({"linear.weight": WEIGHT}, folder / "Dense/model.safetensors")
    return hf.AutoModel.from_pretrained(folder)


@pytest.mark.parametrize(
    ("pooling", "after", "embed"),
    [
        ({"pooling_mode_mean_tokens": True}, ["Normalize"], lambda x: x.mean(0)),
        ({"pooling_mode": "lasttoken"}, [], lambda x: x[-1]),
        ({"pooling_mode": "weightedmean"}, [], lambda x: RANKS[: len(x)] @ x),
        ({"pooling_mode": ["cls", "max"]}, [], lambda x: torch.cat([x[0], x.amax(0)])),
        (
            {"pooling_mode_mean_sqrt_len_tokens": True},
            ["Dense"],
            lambda x: (WEIGHT @ x.sum(0) / len(x) ** 0.5).tanh(),
        ),
    ],
)
def test_the_cosine_is_that_of_the_models_own_embeddings(tmp_path, pooling, after, embed):
    reference, (batch,) = encoder(tmp_path, pooling, *after), models.token_batches(1)
    batch["attention_mask"][0, 9:] = 0
    model = ptq.quantize(copy.deepcopy(reference), [batch], models.recipe("e5m2"))
    states = (m(**batch).last_hidden_state for m in (reference, model))
    a, b = (torch.stack([embed(x[0, :9]), embed(x[1])]).double() for x in states)
    found = ptq.evaluate(model, reference, [batch])
    expected = 1 - torch.cosine_similarity(a, b).mean().item()
    assert 1 - found.embedding_cosine == pytest.approx(expected, rel=1e-3)
    assert "embedding_cosine" in found.intervals


def test_checkpoints_keep_the_pooling(tmp_path):
    model = encoder(tmp_path / "float", {"pooling_mode": "cls"}, "Dense")
    ptq.save(ptq.quantize(model, models.token_batches(1), models.recipe()), tmp_path / "q")
    (tmp_path / "float").rename(tmp_path / "moved")
    ptq.save(ptq.load(tmp_path / "q"), tmp_path / "q")
    for name in ("modules.json", "Pooling/config.json", "Dense/model.safetensors"):
        assert (tmp_path / "q" / name).read_bytes() == (tmp_path / "moved" / name).read_bytes()


@pytest.mark.parametrize(
    ("mode", "after", "message"), [("median", [], "median"), ("cls", ["LSTM"], "models.LSTM")]
)
def test_a_pooling_that_cannot_be_run_is_named(tmp_path, mode, after, message):
    model = encoder(tmp_path, {"pooling_mode": mode}, *after)
    with pytest.warns(PtqWarning, match=message):
        assert ptq.evaluate(model, model, models.token_batches(1)).embedding_cosine is None
