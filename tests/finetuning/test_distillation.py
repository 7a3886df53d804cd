import copy

import pytest
import torch
from torch import nn

import ptq
from ptq.calibrate.refine import distillation
from ptq.calibrate.refine.learner import Learner
from ptq.errors import PtqWarning
from ptq.layers import quant_layers
from tests import models
from tests.commands.refusals import assert_refused
from tests.test_architectures import batches_for, build


def pair(name, recipe):
    build, batches = models.ZOO[name]
    reference = build()
    return ptq.quantize(copy.deepcopy(reference), batches(), recipe), reference, batches


def state(model, keep=lambda key: True):
    return {key: t.float().tolist() for key, t in model.state_dict().items() if keep(key)}


@pytest.mark.parametrize("recipe", ["fp8-mi300-best", "int8-onnxruntime", "fp8-comfyui"])
@pytest.mark.parametrize("name", ["gpt2", "resnet"])
def test_a_learner_starts_as_its_layer(name, recipe):
    model, reference, _ = pair(name, recipe)
    for key, layer in quant_layers(model).items():
        learner = Learner(layer, reference.get_submodule(key), torch.Generator())
        x = torch.randn(2, layer.geometry.in_channels, *[8] * layer.geometry.spatial)
        assert models.distance(learner.forward(x), layer(x)) < 2e-3
        assert models.distance(learner.quantized()(x), layer(x)) < 1e-6


CLIPPED = {"range": "percentile", "percentile": 90}


@pytest.mark.parametrize("format", ["int8", "e4m3fn"])
@pytest.mark.parametrize("name", ["llama", "cnn", "resnet"])
def test_it_mends_a_model_that_still_exports(name, format, tmp_path):
    model, reference, batches = pair(name, models.recipe(format, weights=CLIPPED))
    fresh, metric = batches(8), "sqnr_db" if name == "cnn" else "kl"

    def distance():
        found = getattr(ptq.evaluate(model, reference, fresh), metric)
        return found if metric == "kl" else 10 ** (-found / 10)

    def fixed():
        return state(model, lambda key: not key.endswith(("codes", "bias")))

    before, scales, floats = distance(), fixed(), state(reference)
    result = ptq.finetune(model, reference, batches(48), steps=60, learning_rate=2)
    assert result.best_step and distance() < 0.9 * before
    assert (fixed(), state(reference)) == (scales, floats)
    assert all(p.grad is None for p in (*model.parameters(), *reference.parameters()))
    assert ptq.export_onnx(model, fresh[0], tmp_path / "model.onnx").ok


@pytest.mark.parametrize("shift", [False, True])
@pytest.mark.parametrize("conv", [False, True])
def test_rounding_again_cancels_weight_errors_on_correlated_inputs(conv, shift):
    reference = nn.Sequential(nn.Conv2d(16, 8, 3, groups=2) if conv else nn.Linear(16, 8))
    mixing = torch.randn(3, 16)

    def batches(count):
        rows = [torch.randn(4, 8, 8, 3) @ mixing + 1 for _ in range(count)]
        return [x.movedim(-1, 1) if conv else x for x in rows]

    keys = {"weights": {"format": "e5m2"}, "inputs": {"shift": shift}, "bias_correction": True}
    model = ptq.quantize(copy.deepcopy(reference), batches(4), models.recipe("int8", **keys))
    (fresh,) = batches(1)
    before = models.distance(model(fresh), reference(fresh))
    result = ptq.finetune(model, reference, batches(16), steps=1, learning_rate=1e-9)
    assert result.rerounded and models.distance(model(fresh), reference(fresh)) < 0.7 * before


@pytest.mark.filterwarnings("ignore::ptq.errors.PtqWarning")
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("MixtralForCausalLM", torch.float32),
        ("T5ForConditionalGeneration", torch.float32),
        ("Wav2Vec2ForCTC", torch.float32),
        ("LlamaForCausalLM", torch.bfloat16),
    ],
)
def test_other_kinds_of_model_end_no_worse_and_verify(name, dtype):
    reference = build(name).to(dtype)
    model = ptq.quantize(copy.deepcopy(reference), batches := batches_for(reference))
    result = ptq.finetune(model, reference, batches, steps=2)
    assert ptq.evaluate(model, reference, batches[-1:]).kl == result.after.kl <= result.before.kl
    assert ptq.verify(model, batches[:1]).ok


def test_a_run_that_only_does_harm_changes_nothing(monkeypatch):
    model, reference, batches = pair("llama", "int8")
    other = quant_layers(pair("llama", "int8")[0])
    monkeypatch.setattr(distillation, "rerounded", lambda *_: other)
    before = state(model)
    with pytest.warns(PtqWarning, match="nothing better"):
        result = ptq.finetune(model, reference, batches(), steps=4, learning_rate=500)
    assert (result.best_step, result.after, state(model)) == (0, result.before, before)


def test_refusals_leave_the_model_alone():
    model, reference, batches = pair("mlp", "int8")
    before, poisoned = state(model), [torch.full((2, 12), torch.nan)]
    for message, arguments, options in (
        ("no quantized layers", (reference, reference, batches()), {}),
        ("reference is quantized", (model, model, batches()), {}),
        ("1 to hold out", (model, reference, batches(1)), {}),
        ("1 or more", (model, reference, batches()), {"steps": 0}),
        ("NaN or infinity in batch 0", (model, reference, poisoned), {"held_out": batches()}),
    ):
        with pytest.raises(ptq.PtqError, match=message):
            ptq.finetune(*arguments, **options)
    assert state(model) == before


def test_the_command_ends_in_a_checkpoint_that_vllm_takes(cli, folders, tmp_path):
    data = ("--data", folders.text, "--samples", 16, "--seq-len", 24)
    start, out = tmp_path / "start", tmp_path / "out"
    plain = ("--set", "weights={range: percentile, percentile: 90, limit_pairs: false}")
    plain += ("--set", "quality=none")
    cli(
        "calibrate",
        "--model",
        folders.llama,
        *data,
        "--recipe",
        "int8-vllm",
        *plain,
        "--out",
        start,
    )
    result = cli("finetune", start, *data, "--train-steps", 20, "--out", out, "--json").json
    assert result["after"]["kl"] < result["before"]["kl"]
    assert cli("verify", out).code == cli("eval", out, *data).code == 0
    assert cli("export", out, "--format", "compressed-tensors", "--out", tmp_path / "ct").code == 0
    assert_refused(cli("finetune", start, *data, "--out", out, "--learning-rate", 0), "positive")
