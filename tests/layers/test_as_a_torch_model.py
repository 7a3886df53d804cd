"""A quantized model does what a torch model does, or raises an error that names the cause."""

import copy
import pickle

import pytest
import torch
import transformers as hf
from torch import nn

import ptq
from tests import models
from tests.experts.mixtures import KINDS, mixture

LAYERS = {
    "linear": (lambda: nn.Linear(32, 6), (3, 5, 32)),
    "transposed": (lambda: hf.pytorch_utils.Conv1D(6, 32), (2, 32)),
    "conv1d": (lambda: nn.Conv1d(4, 6, 3, 2, 2, padding_mode="reflect"), (2, 4, 9)),
    "conv2d": (lambda: nn.Conv2d(4, 6, 3, padding=1, groups=2), (2, 4, 5, 5)),
}


@pytest.mark.parametrize("mode", ["qdq", "qop"])
@pytest.mark.parametrize("kind", LAYERS)
def test_the_gradient_is_that_of_the_float_layer_with_the_decoded_weight(kind, mode):
    make, shape = LAYERS[kind]
    model, x = nn.Sequential(make(), nn.ReLU(inplace=True)), torch.randn(shape)
    twin = copy.deepcopy(model[0]).double()
    ptq.set_mode(ptq.quantize(model, [x], models.recipe("int8", inputs={"shift": True})), mode)
    twin.weight.data = model[0].weight.double()
    model[0].bias.requires_grad_()
    y = model(given := x.clone().requires_grad_())
    assert torch.equal(y, models.output(model, x))
    found = torch.autograd.grad(y, (given, model[0].bias), direction := torch.randn_like(y))
    expected = torch.autograd.grad(twin(given.double()), (given, twin.bias), direction * (y > 0))
    torch.testing.assert_close(
        found, tuple(each.float() for each in expected), rtol=1e-4, atol=1e-5
    )


@pytest.mark.parametrize("recipe", ["int8", "int4", "mxfp8"])
def test_the_gradient_of_a_whole_model_is_near_floats(recipe):
    reference = models.llama(hidden_size=64, intermediate_size=64)
    model = ptq.quantize(copy.deepcopy(reference), models.token_batches(4), recipe)
    x = 0.1 * torch.randn(2, 8, 64)
    found, expected = (
        torch.func.grad(lambda x, each=each: each(inputs_embeds=x).logits.square().sum())(x)
        for each in (model, reference)
    )
    assert models.distance(found, expected) < (0.6 if recipe == "int4" else 0.25)


def test_forward_mode_is_refused():
    model = ptq.quantize(models.mlp(), batches := models.mlp_batches(1))
    with pytest.raises(ptq.PtqError, match="reverse mode only"):
        torch.func.jvp(model, tuple(batches), tuple(batches))


@pytest.mark.parametrize(
    ("make", "recipe"),
    [
        (models.llama, "fp8-mi300"),
        (models.llama, "int8-onnxruntime-fast"),
        (models.llama, "nvfp4"),
        (models.llama, {"extends": "fp8-vllm-dynamic", "kv_cache": "e4m3fn"}),
        *((lambda family=family: mixture(family), "fp8-h100") for family in KINDS),
    ],
)
def test_it_pickles(make, recipe):
    model = ptq.set_mode(ptq.quantize(make(), models.token_batches(2), recipe), "qop")
    expected = models.output(model, batch := models.token_batches(1, 1, 2)[0])
    for twin in (pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
        assert torch.equal(models.output(twin, batch), expected)


WRITES = [
    lambda layer: layer.weight.mul_(2),
    lambda layer: layer.weight.data.copy_(layer.weight.clone()),
    lambda layer: layer.weight.detach()[0].zero_(),
    lambda layer: layer.weight.T.chunk(2)[0].fill_(1),
    lambda layer: layer.weight.__setitem__(0, 0),
    lambda layer: layer.weight.__iadd__(1),
    lambda layer: layer.weight.requires_grad_(),
    lambda layer: torch._foreach_mul_([layer.weight], 0),
    lambda layer: nn.functional.relu(layer.weight, inplace=True),
    torch.inference_mode()(lambda layer: layer.weight.data.zero_()),
    torch.inference_mode()(lambda layer: layer.weight[0].zero_()),
    lambda layer: nn.init.normal_(layer.weight),
    lambda layer: nn.init.zeros_(layer.weight),
    lambda layer: torch.mul(layer.weight.clone(), 2, out=layer.weight),
    lambda layer: setattr(layer.weight, "data", layer.weight.clone()),
    lambda layer: setattr(layer, "weight", nn.Parameter(layer.weight.clone())),
    lambda layer: layer.load_state_dict({"weight": layer.weight.clone()}, strict=False),
]


def test_a_write_to_the_weight_is_refused_and_a_copy_is_plain():
    recipe = {"extends": "int8", "embeddings": "int8", "quantize_head": True}
    model = ptq.quantize(models.llama(), models.token_batches(1), recipe)
    for layer in (model.model.layers[0].mlp.up_proj, model.model.embed_tokens):
        for write in WRITES:
            with pytest.raises(ptq.PtqError, match="stored as codes"):
                write(layer)
        layer.weight.requires_grad = False
        torch.testing.assert_close(own := nn.Parameter(layer.weight), layer.weight)
        assert type(own) is nn.Parameter and not own.data.zero_().any()
        for plain in (layer.weight.clone(), layer.weight * 2, copy.deepcopy(layer.weight)):
            assert type(plain.zero_()) is torch.Tensor
    with pytest.raises(ptq.PtqError, match="Resize the float model"):
        model.resize_token_embeddings(80)


def test_float_embeddings_still_resize(tmp_path):
    model = ptq.quantize(models.llama(), batches := models.token_batches(1), "int8")
    model.resize_token_embeddings(80)
    ptq.save(model, tmp_path / "q")
    found = models.output(ptq.load(tmp_path / "q"), batches[0])
    assert found.shape[-1] == 80 and torch.equal(found, models.output(model, batches[0]))


def test_the_whole_of_a_quantized_part_is_not_saved_wrongly(tmp_path):
    model, batches = models.llama(), models.token_batches(1)
    ptq.quantize(model.model, batches)
    for state in (None, model.state_dict()):
        with pytest.raises(ptq.PtqError, match=r"ptq\.save"):
            model.save_pretrained(tmp_path / "whole", state_dict=state)
    ptq.save(model, tmp_path / "q")
    assert torch.equal(*(models.output(m, batches[0]) for m in (model, ptq.load(tmp_path / "q"))))
    ptq.quantize((model := mixture("Mixtral")).model, batches)
    with pytest.raises(ptq.PtqError, match="quantized on its own"):
        ptq.save(model, tmp_path / "q")


def test_a_callers_autocast_changes_nothing():
    def work():
        torch.manual_seed(0)
        model, batches = models.mlp(), models.mlp_batches()
        reference = copy.deepcopy(model)
        ptq.quantize(model, batches, "int8-best")
        ptq.finetune(model, reference, batches, steps=2)
        assert ptq.verify(model, batches)
        return model.state_dict(), ptq.evaluate(model, reference, batches).sqnr_db

    expected = work()
    with torch.autocast("cpu", torch.bfloat16):
        found = work()
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


class Restless(nn.Module):
    def __init__(self, write):
        super().__init__()
        self.layer, self.gain, self.write = nn.Linear(12, 4), nn.Parameter(torch.ones(512)), write

    def forward(self, x):
        self.write(self.gain.data)
        return self.layer(x) * self.gain[0]


def test_a_model_that_changes_its_weights_is_refused_and_one_that_settles_is_not():
    with pytest.raises(ptq.PtqError, match=r"rewrites its own weights.*\(gain\)"):
        ptq.quantize(model := Restless(lambda gain: gain.div_(2)), models.mlp_batches(1))
    assert type(model.layer) is nn.Linear
    ptq.quantize(model := Restless(lambda gain: gain.clamp_(max=0.5)), models.mlp_batches(1))
    assert type(model.layer) is ptq.QuantLinear


@pytest.mark.parametrize("called_before", [False, True])
def test_rwkv_is_refused_unless_it_does_not_rescale(called_before):
    def rwkv(every):
        config = hf.RwkvConfig(
            vocab_size=64, hidden_size=16, num_hidden_layers=2, rescale_every=every
        )
        model = hf.RwkvForCausalLM(config).eval()
        if called_before:
            models.output(model, batches[0])
        return model

    batches = models.token_batches(1)
    with pytest.raises(ptq.PtqError, match=r"attention\.output.*rescale_every"):
        ptq.quantize(rwkv(1), batches, "int8")
    assert ptq.verify(ptq.quantize(rwkv(0), batches, "int8"), batches)


def test_a_model_that_was_only_loaded_is_called_on_its_batches_alone(folders):
    model, devices = hf.AutoModelForCausalLM.from_pretrained(folders.llama), set()

    def watch(module, args):
        devices.update([args[0].device.type] if isinstance(module, nn.Embedding) else [])

    with nn.modules.module.register_module_forward_pre_hook(watch):
        ptq.quantize(model, models.token_batches(1), "int8")
    assert devices == {"cpu"}


@pytest.mark.parametrize("length", [8, 24, 64])
def test_buffers_that_a_long_call_replaced_reload_with_their_meaning(tmp_path, length):
    rope = {"rope_type": "dynamic", "factor": 4.0}
    model = models.llama(max_position_embeddings=16, rope_parameters=rope)
    models.output(ptq.quantize(model, models.token_batches(1)), models.token_batches(1, 1, 48)[0])
    ptq.save(model, tmp_path / "q")
    (batch,) = models.token_batches(1, 1, length)
    assert torch.equal(models.output(ptq.load(tmp_path / "q"), batch), models.output(model, batch))
