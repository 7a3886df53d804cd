"""Attention in FP8: its arithmetic, and how it is found, calibrated, saved and repaired."""

import copy
import pickle

import ml_dtypes
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from diffusers.models.attention_processor import AttnProcessor
from torch import nn

import ptq
from ptq.errors import PtqWarning
from ptq.execution.attention import attend
from ptq.layers.attention import (
    CalibratedAttention,
    QuantAttention,
    quant_attentions,
    remove_attention,
)
from ptq.layers.records import record_of
from ptq.measure.timing import float_twin
from tests import models, tiny_diffusers


def recipe(format="e4m3fnuz", **attention):
    return models.recipe(format, attention={"format": format, **attention})


class Attends(nn.Module):
    """Its queries and keys are mostly a constant, as those of trained models are."""

    def __init__(self, offset=3.0):
        super().__init__()
        self.out = nn.Linear(16, 16)
        self.register_buffer("offsets", offset * torch.randn(2, 2, 1, 8))

    def operands(self, x):
        x = x.unflatten(-1, (2, 8)).transpose(1, 2)
        return x + self.offsets[0], x.flip(-1) + self.offsets[1], x

    def attention(self, x):
        return F.scaled_dot_product_attention(*self.operands(x))

    def forward(self, x):
        return self.out(self.attention(x).transpose(1, 2).flatten(2))


def inputs(count=3):
    return [torch.randn(2, 12, 16) for _ in range(count)]


def before_its_layer(model, x):
    seen = []
    with model.out.register_forward_pre_hook(lambda _, args: seen.append(args[0])):
        model(x)
    return seen[0].unflatten(-1, (2, 8)).transpose(1, 2)


@pytest.mark.parametrize("mode", ["qdq", "qop"])
@pytest.mark.parametrize("format", ["e4m3fnuz", "e4m3fn"])
def test_it_is_the_formula_in_float64(format, mode):
    model, batches, dtype = Attends(), inputs(), getattr(ml_dtypes, f"float8_{format}")
    own = ptq.set_mode(ptq.quantize(model, batches, recipe(format)), mode).ptq_attention
    largest = float(ml_dtypes.finfo(dtype).max)

    def rounded(x, scale):
        codes = (x.float() / scale).clamp(-largest, largest).numpy().astype(dtype)
        return torch.from_numpy(codes.astype("float64")) * scale

    q_mean, k_mean, _ = (t.mean((0, 2))[:, None] for t in model.operands(torch.cat(batches)))
    assert torch.allclose(own.q_mean, q_mean[:, 0], atol=1e-5)
    assert torch.allclose(own.k_mean, k_mean[:, 0], atol=1e-5)
    q, k, v = model.operands(x := torch.randn(1, 7, 16))
    q, k = q - own.q_mean[:, None], k - own.k_mean[:, None]
    scores = rounded(q, own.q_scale) @ rounded(k, own.k_scale).mT + (q_mean @ k.mT).double()
    p = rounded((scores / 8**0.5).softmax(-1), torch.tensor(1 / largest))
    assert models.distance(before_its_layer(model, x), p @ rounded(v, own.v_scale)) < 1e-5


def test_centring_takes_out_most_of_the_error():
    model, batches, errors = Attends(offset=8.0), inputs(), []
    for centre in (True, False):
        quantized = ptq.quantize(copy.deepcopy(model), batches, recipe(centre=centre))
        found = before_its_layer(quantized, batches[0])
        errors.append(models.distance(found, model.attention(batches[0])))
    assert errors[0] < 0.1 and 3 * errors[0] < errors[1]


HIDDEN = torch.tensor([[True, False, True, True, False]] * 3 + [[False] * 5])


@pytest.mark.parametrize(
    "options",
    [
        {"is_causal": True},
        {"attn_mask": HIDDEN, "scale": 0.7},
        {"attn_mask": torch.where(HIDDEN, torch.arange(5.0), -torch.inf)},
    ],
)
def test_masks_and_grouped_heads_are_those_of_torch(options):
    operands = torch.randn(2, 4, 4, 8), torch.randn(2, 2, 5, 8), torch.randn(2, 2, 5, 6)
    expected = F.scaled_dot_product_attention(*operands, **options, enable_gqa=True)
    found = attend(lambda _, a, b: a @ b, *operands, **options, enable_gqa=True)
    assert torch.allclose(found, expected, atol=1e-6)


def gemma():
    """It caps its scores, so their constant for each query matters."""
    sizes = models._SMALL | {"head_dim": 8, "num_key_value_heads": 2, "attn_logit_softcapping": 1.0}
    config = hf.Gemma2Config(**sizes, query_pre_attn_scalar=1, attn_implementation="eager")
    return hf.Gemma2ForCausalLM(config).eval()


def bloom():
    return hf.BloomForCausalLM(hf.BloomConfig(vocab_size=64, hidden_size=32, n_head=4)).eval()


@pytest.mark.parametrize("build", [models.llama, models.bert, gemma, bloom])
def test_it_is_found_proven_and_saved(build, tmp_path):
    model, batches = build(), models.token_batches(2)
    batches[0]["attention_mask"][0, -5:] = 0
    ptq.quantize(model, batches, recipe())
    names = quant_attentions(model)
    assert len(names) == 2 and not record_of(model).attention.in_float
    checks = {(r.name, r.check) for r in ptq.verify(model, batches[:1]).layers if r.ok}
    assert checks >= {(f"{n}.{m}", c) for n in names for m in ("qk", "pv") for c in ("qdq", "qop")}
    ptq.save(model, tmp_path / "q")
    expected = models.output(model, batches[0])
    for other in (ptq.load(tmp_path / "q"), copy.deepcopy(model)):
        assert torch.equal(models.output(other, batches[0]), expected)

    # With nothing rounded, what is left has to be the model's own attention.
    twin = float_twin(model)
    assert not quant_attentions(twin) and quant_attentions(model)
    plain = models.output(twin, batches[0])
    for attention in names.values():
        attention.product = lambda _, a, b: a @ b
    CalibratedAttention(record_of(model).attention, names).apply(twin)
    assert models.distance(models.output(twin, batches[0]), plain) < 1e-5


@pytest.mark.parametrize("processor", [None, AttnProcessor()])
def test_both_of_diffusers_processors_are_found(processor):
    model, batch = tiny_diffusers.unet(32, 16, mid_block_type=None), tiny_diffusers.unet_batch(16)
    if processor:
        model.set_attn_processor(processor)
    ptq.quantize(model.eval(), [batch], recipe() | {"include": "*.to_q"})
    assert {f"{name}.processor" for name in quant_attentions(model)} == set(model.attn_processors)
    assert ptq.verify(model, [batch])


def test_steps_through_a_cache_are_one_call_in_a_padded_batch():
    model = ptq.quantize(models.llama(num_hidden_layers=1), models.token_batches(), recipe())
    ids, mask = models.token_batches(1)[0].values()
    mask[0, :3] = 0
    with torch.no_grad():
        whole = model(ids, mask).logits[:, -1]
        past = model(ids[:, :-1], mask[:, :-1]).past_key_values
        step = model(ids[:, -1:], mask, None, past).logits[:, -1]
    assert models.distance(step, whole) < 1e-5


def test_padding_is_out_of_the_scales_and_the_means():
    model, (batch,) = models.llama(num_hidden_layers=1), models.token_batches(1, 1)
    padded = {name: F.pad(tensor, (0, 9)) for name, tensor in batch.items()}
    first, second = (
        ptq.quantize(copy.deepcopy(model), [each], recipe()).model.layers[0].self_attn.ptq_attention
        for each in (batch, padded)
    )
    torch.testing.assert_close(first.state_dict(), second.state_dict())


def test_it_stays_a_torch_model():
    model, x = ptq.quantize(Attends(), inputs(), recipe()), torch.randn(2, 5, 16)
    assert torch.equal(pickle.loads(pickle.dumps(model))(x), expected := model(x))
    model(x.requires_grad_()).sum().backward()
    assert x.grad.isfinite().all() and x.grad.any()
    half = copy.deepcopy(model).half()
    assert half.ptq_attention.q_scale.dtype == torch.float32
    assert models.distance(half(x.detach().half()), expected) < 0.1
    with pytest.raises(RuntimeError):
        model(torch.randn(2, 5, 3))
    assert not torch.overrides._get_current_function_mode_stack()
    remove_attention(model)
    assert "forward" not in vars(model) and not torch.equal(model(x), expected)


def test_a_repair_moves_only_the_attention_that_does_the_harm():
    blocks = [Attends(offset) for offset in (0.0, 30.0)]
    keys = recipe(centre=False) | {"quality": {"min_cosine": 0.997}}
    with pytest.warns(PtqWarning, match="The attention of 1 went to float"):
        model = ptq.quantize(nn.Sequential(*blocks), inputs(24), keys)
    assert list(quant_attentions(model)) == ["0"]
    assert record_of(model).recipe["attention"]["exclude"] == ["1"]
    ptq.tune(model := nn.Sequential(Attends(), Attends()), inputs(4), keys, max_size=10**6)
    assert list(quant_attentions(model)) == ["0", "1"]


class ByEinsum(Attends):
    def attention(self, x):
        q, k, v = self.operands(x)
        return torch.einsum("bhtd,bhsd->bhts", q, k).softmax(-1) @ v


def test_attention_that_stays_in_float_is_named():
    with pytest.warns(PtqWarning, match="the attention of 1 stays in float"):
        model = ptq.quantize(nn.Sequential(Attends(), ByEinsum()), inputs(), recipe())
    assert list(record_of(model).attention.in_float) == ["1"]
    with pytest.raises(ptq.PtqError, match="cannot quantize attention: the data reached none"):
        ptq.quantize(models.mlp(), models.mlp_batches(), recipe())
    with pytest.raises(ptq.PtqError, match=r"attention\.exclude pattern 'atn' matches no"):
        ptq.quantize(Attends(), inputs(), recipe(exclude="atn"))
    llama = ptq.quantize(models.llama(), batches := models.token_batches(1), recipe())
    llama.set_attn_implementation("eager")
    with pytest.warns(PtqWarning, match="LlamaAttention did not compute attention as it did"):
        llama(**batches[0])


def test_a_wrong_qop_fails_its_check(monkeypatch):
    model, right = ptq.quantize(Attends(), inputs(), recipe()), QuantAttention.qop_product
    monkeypatch.setattr(QuantAttention, "qop_product", lambda *args: right(*args) * 1.001)
    failed = {(r.name, r.check) for r in ptq.verify(model, inputs(1)).layers if not r.ok}
    assert failed == {("qk", "qop"), ("pv", "qop")}


def test_the_commands_report_it(cli, folders, tmp_path):
    changes = "--set", "attention={exclude: '*.1.*'}", "--set", "quality=none"
    data = "--data", folders.text, "--samples", 4, "--seq-len", 8
    made = cli("calibrate", "--model", folders.llama, *data, *changes, "--out", tmp_path / "q")
    for result in (made, cli("inspect", tmp_path / "q")):
        assert "1 of 2 in e4m3fnuz" in result.out
        assert "the attention of model.layers.1.self_attn: excluded" in result.out
    assert cli("report", tmp_path / "q", "--out", tmp_path / "r.html").code == 0
    assert "e4m3fnuz in 1 of 2 modules" in (tmp_path / "r.html").read_text()


@pytest.mark.parametrize(
    "export",
    [
        ptq.export_compressed_tensors,
        lambda model, out: ptq.export_comfyui(model, out.with_suffix(".safetensors")),
    ],
)
def test_an_exporter_that_cannot_hold_it_refuses_it_by_name(export, tmp_path):
    batches = models.token_batches(1)
    model = ptq.quantize(models.llama(num_hidden_layers=1), batches, recipe("e4m3fn"))
    with pytest.raises(ptq.PtqError, match=r"quantized attention \(model\.layers\.0\.self_attn\)"):
        export(model, tmp_path / "out")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("target", ["vllm", "comfyui"])
def test_a_target_that_cannot_hold_it_refuses_it_before_any_work(target):
    keys = {"extends": f"fp8-{target}", "attention": "e4m3fn"}
    with pytest.raises(ptq.PtqError, match=r"quantized attention.*`attention: none`"):
        ptq.quantize(models.llama(), [], keys, target=target)
