"""Quantized embeddings, alone and tied: their values, their checkpoints and their graphs."""

import copy

import ml_dtypes
import numpy as np
import onnx
import pytest
import torch
import transformers as hf
from torch import nn

import ptq
from ptq.layers import quant_embeddings
from ptq.layers.records import record_of
from ptq.models.provenance import size_in_bytes
from tests import models

TIED = {"extends": "int8", "embeddings": "int8", "quantize_head": True}


def lookup(embedding=None):
    return nn.Sequential(embedding or nn.Embedding(50, 41), nn.Linear(41, 8)).eval()


def ids():
    return [torch.randint(50, (3, 7)) for _ in range(2)]


def reasons(model):
    return {each.name: each.reason for each in record_of(model).skipped}


@pytest.mark.parametrize(
    ("format", "largest", "dtype"),
    [("int8", 127, None), ("e4m3fnuz", 240, ml_dtypes.float8_e4m3fnuz)],
)
def test_each_row_is_rounded_at_its_own_scale(format, largest, dtype):
    model = lookup()
    table = (model[0].weight.data.mul_(torch.logspace(-4, 4, 50)[:, None])).numpy().copy()
    ptq.quantize(model, ids(), {"extends": "int8", "embeddings": format})
    scale = np.abs(table).max(axis=1, keepdims=True) / np.float32(largest)
    codes = np.rint(table / scale) if dtype is None else (table / scale).astype(dtype)
    expected = torch.from_numpy(codes.astype(np.float32) * scale)
    assert torch.equal(model[0](torch.arange(50)), expected)
    assert torch.equal(model[0](torch.tensor(7)), expected[7])
    assert torch.equal(model[0].weight, expected)
    assert model[0](torch.zeros(2, 0, dtype=torch.int64)).shape == (2, 0, 41)
    with pytest.raises(IndexError):
        model[0](torch.tensor([-1]))


@pytest.mark.parametrize(
    ("spec", "most"),
    [
        ({"format": "int8", "group_size": 16}, 0.01),
        ({"format": "e4m3fn"}, 0.04),
        ({"format": "int4", "group_size": 16}, 0.11),
        ({"format": "e2m1"}, 0.13),
    ],
    ids=str,
)
def test_every_kind_of_table_saves_and_exports(tmp_path, spec, most):
    model = lookup()
    table, batch = model[0].weight.detach(), ids()[0]
    ptq.quantize(model, ids(), {"extends": "int8", "embeddings": spec})
    assert models.distance(model[0].weight, table) < most
    ptq.save(model, tmp_path / "q")
    assert torch.equal(ptq.load(tmp_path / "q", lookup())(batch), model(batch))
    checks = {(r.name, r.check) for r in ptq.export_onnx(model, batch, tmp_path / "m.onnx").layers}
    assert {("0", "rows"), ("0", "weights")} <= checks


def test_one_wrong_code_in_a_row_that_no_input_reaches_is_found(tmp_path):
    model, path = ptq.quantize(models.bert(), models.token_batches(), TIED), tmp_path / "m.onnx"
    ptq.export_onnx(model, batch := models.token_batches()[0], path, shapes={"input_ids": (2, 16)})
    graph = onnx.load(path)
    table = next(t for t in graph.graph.initializer if t.name.endswith("position_embeddings.rows"))
    table.raw_data = table.raw_data[:-1] + bytes([table.raw_data[-1] ^ 1])
    onnx.save(graph, path)
    failed = [r.name for r in ptq.verify(model, [batch], path).layers if not r.ok]
    assert failed == ["bert.embeddings.position_embeddings"]


def test_a_tied_head_is_stored_once_everywhere(tmp_path):
    reference, data = models.llama(vocab_size=999), models.token_batches()
    model = ptq.quantize(copy.deepcopy(reference), data, TIED)
    assert not reasons(model)
    assert size_in_bytes(model) < 0.4 * size_in_bytes(reference)
    assert models.distance(models.output(model, data[0]), models.output(reference, data[0])) < 0.06
    ptq.save(model, tmp_path / "q")
    for each in (ptq.load(tmp_path / "q"), copy.deepcopy(model).half().float()):
        assert torch.equal(each.model.embed_tokens.weight, each.lm_head.weight)
        assert sum(t.numel() == 999 * 32 for t in each.state_dict().values()) == 1
    assert torch.equal(
        models.output(ptq.load(tmp_path / "q"), data[0]), models.output(model, data[0])
    )
    ptq.export_onnx(model, data[0], tmp_path / "m.onnx")
    assert (
        sum(np.prod(t.dims) == 999 * 32 for t in onnx.load(tmp_path / "m.onnx").graph.initializer)
        == 1
    )
    with pytest.raises(ptq.PtqError, match="tied to a layer outside"):
        ptq.save(model.model, tmp_path / "part")
    with pytest.raises(ptq.PtqError, match="quantized embeddings"):
        ptq.export_quant_params(model, tmp_path / "amd")


@pytest.mark.parametrize("gain", [1e-4, 1e3])
@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"smoothing": {"alpha": 0.8}},
        {"inputs": {"format": "none"}, "quantize_conv_outputs": False},
    ],
    ids=str,
)
def test_a_head_with_uneven_inputs_does_not_spoil_its_table(gain, keys):
    model = models.llama()
    model.model.norm.weight.data.copy_(torch.logspace(-1, 1, 32))[:3] *= gain
    table = model.lm_head.weight.detach()
    ptq.quantize(model, models.token_batches(8), {"extends": "int8-onnxruntime-fast"} | keys)
    model.tie_weights()
    assert models.distance(model.model.embed_tokens.weight, table) < 0.02


def test_the_tie_holds_through_tuning_and_fine_tuning():
    reference, data = models.llama(), models.token_batches(8)
    model = copy.deepcopy(reference)
    ptq.tune(model, data, TIED, max_kl=1.0)
    ptq.finetune(model, reference, data, steps=2)
    assert model.model.embed_tokens.holder is model.lm_head


@pytest.mark.parametrize("change", [{"quantize_head": False}, {"embeddings": None}])
def test_half_of_a_tie_is_never_quantized(change):
    model = ptq.quantize(models.llama(), models.token_batches(), TIED | change)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert sum("is tied to" in reason for reason in reasons(model).values()) == 1


def test_embeddings_that_share_a_table_keep_it_and_their_own_gains(tmp_path):
    sizes = {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
    config = hf.BartConfig(vocab_size=99, d_model=32, scale_embedding=True, **sizes)
    model, words = hf.BartModel(config).eval(), torch.randint(99, (2, 9))
    expected = model.encoder.embed_tokens(words)
    ptq.quantize(model, [{"input_ids": words}], TIED)
    assert [e.holder for e in quant_embeddings(model).values()] == [
        None,
        model.shared,
        model.shared,
    ]
    assert models.distance(model.encoder.embed_tokens(words), expected) < 0.01
    assert "a forward of its own" in reasons(model)["encoder.embed_positions"]
    ptq.save(model, tmp_path / "q")
    assert torch.equal(ptq.load(tmp_path / "q")(words)[0], model(words)[0])


class Remapping(nn.Embedding):
    def __init__(self, remap):
        super().__init__(500, 41)
        self.remap = remap

    def forward(self, ids):
        return super().forward(self.remap(ids))


@pytest.mark.parametrize(
    ("make", "keys", "why"),
    [
        (lambda: nn.Embedding(50, 41, max_norm=100), {}, "max_norm"),
        (lambda: Remapping(lambda i: i.masked_fill(i == 490, 1)), {}, "forward of its own"),
        (lambda: Remapping(lambda i: i.clamp(max=499)), {}, "forward of its own"),
        (lambda: nn.Embedding(50, 41), {"exclude": "0"}, "excluded"),
        (lambda: nn.Embedding(50, 41), {"server": "vllm"}, "vLLM"),
    ],
)
def test_an_embedding_in_float_has_its_reason(make, keys, why):
    model = ptq.quantize(lookup(make()), ids(), TIED | keys)
    assert isinstance(model[0], nn.Embedding)
    assert why in reasons(model)["0"]
