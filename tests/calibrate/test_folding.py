import copy

import pytest
import torch
import transformers as hf
from torch import nn

import ptq
from ptq.layers import quant_layers
from ptq.layers.records import record_of
from tests import models
from tests.models import _SMALL, distance, output


def folding(fold=True, **keys):
    return models.recipe("int8", **keys) | {"smoothing": {"alpha": 0.5, "fold": fold}}


def unevenly_normed(model):
    """Outlier channels, so that multipliers are far from 1 and a wrong fold shows."""
    for name, parameter in model.named_parameters():
        if parameter.dim() == 1 and ("norm" in name.lower() or "ln_" in name):
            parameter.data = torch.randn_like(parameter).mul(0.7).exp() * 0.5
    return model.eval()


def gemma():
    return hf.GemmaForCausalLM(hf.GemmaConfig(**_SMALL, num_key_value_heads=2, head_dim=8))


def parallel():
    return hf.GPTJForCausalLM(
        hf.GPTJConfig(vocab_size=64, n_embd=32, n_layer=2, n_head=4, rotary_dim=4)
    )


def fused():
    config = hf.Phi3Config(**_SMALL, pad_token_id=0, eos_token_id=0, num_key_value_heads=2)
    return hf.Phi3ForCausalLM(config)


def producers(model):
    """For the layers of the last block, the last part of each one's producer's name."""
    return {
        name.rpartition(".")[2]: (layer.record.statistics.folded_into or "").rpartition(".")[2]
        for name, layer in quant_layers(model).items()
    }


LLAMA = dict.fromkeys(("q_proj", "k_proj", "v_proj"), "input_layernorm") | {
    "o_proj": "v_proj",
    "gate_proj": "post_attention_layernorm",
    "up_proj": "post_attention_layernorm",
    "down_proj": "up_proj",
}


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (models.llama, LLAMA),
        (gemma, LLAMA),
        (models.gpt2, {"c_attn": "ln_1", "c_fc": "ln_2", "c_proj": ""}),
        (models.bert, {"query": "", "key": "", "value": ""}),  # its norms feed the residual
        (parallel, {"q_proj": "ln_1", "fc_in": "ln_1", "out_proj": "v_proj", "fc_out": ""}),
        (fused, {"o_proj": "qkv_proj", "down_proj": "gate_up_proj"}),
    ],
)
def test_folds_are_found_and_cost_no_more_than_explicit_multipliers(build, expected):
    reference, batches = unevenly_normed(build()), models.token_batches()
    folded = ptq.quantize(copy.deepcopy(reference), batches, folding())
    explicit = ptq.quantize(copy.deepcopy(reference), batches, folding(False))
    assert expected.items() <= producers(folded).items()
    for layer in quant_layers(folded).values():
        assert (layer.input_mul is None) == (layer.record.statistics.folded_into is not None)
    errors = [
        distance(output(model, batches[0]), output(reference, batches[0]))
        for model in (folded, explicit)
    ]
    assert errors[0] < 2 * errors[1] < 0.2


def test_consumers_that_stay_in_float_are_compensated():
    reference, batches = unevenly_normed(models.llama()), models.token_batches()
    model = ptq.quantize(copy.deepcopy(reference), batches, folding(include="*.q_proj"))
    for new, old in zip(model.model.layers, reference.model.layers, strict=True):
        assert distance(new.input_layernorm.weight, old.input_layernorm.weight) > 0.1
        x = torch.randn(5, 32)
        torch.testing.assert_close(
            *(block.self_attn.k_proj(block.input_layernorm(x)) for block in (new, old))
        )


def test_fold_only_leaves_no_multiplier():
    model = ptq.quantize(models.gpt2(), models.token_batches(), folding("only"))
    layers = quant_layers(model)
    assert all(layer.input_mul is None for layer in layers.values())
    assert layers["transformer.h.0.mlp.c_proj"].record.statistics.alpha is None
    assert layers["transformer.h.0.mlp.c_fc"].record.statistics.alpha == 0.5


def test_a_relu_lets_a_fold_through_and_a_gelu_does_not():
    model = models.mlp()
    model[3] = nn.GELU()
    ptq.quantize(model, lambda m: [m(x) for x in models.mlp_batches()], folding())
    assert producers(model) == {"0": "", "2": "0", "4": ""}


class Leaky(nn.Module):
    """Each block leaves its norm's output where the model picks it up."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(12), nn.Linear(12, 12)) for _ in range(2)
        )
        self.blocks[1][0].register_forward_hook(lambda _, args, y: setattr(self, "kept", y))

    def forward(self, x):
        return self.blocks[1](self.blocks[0](x)) + self.kept


def test_a_fold_that_only_the_whole_model_shows_wrong_is_refused():
    model = Leaky()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ptq.PtqError, match="changes the float model"):
        ptq.quantize(model, models.mlp_batches(), folding())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_batchnorm_is_merged_and_stays_merged_after_a_reload(tmp_path):
    reference, batches = models.resnet(), models.image_batches()
    model = copy.deepcopy(reference)
    ptq.quantize(model, batches, models.recipe("int8", fold_batchnorm=True))
    assert not any(isinstance(module, nn.BatchNorm2d) for module in model.modules())
    assert distance(output(model, batches[0]), output(reference, batches[0])) < 0.05
    ptq.save(model, tmp_path / "checkpoint")
    for loaded in (ptq.load(tmp_path / "checkpoint"), ptq.load(tmp_path / "checkpoint", reference)):
        assert torch.equal(output(loaded, batches[0]), output(model, batches[0]))


def test_a_batchnorm_whose_input_is_used_again_is_kept():
    class Tapped(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = nn.Conv2d(3, 4, 1), nn.Conv2d(4, 4, 1)
            self.tapped, self.alone = nn.BatchNorm2d(4), nn.BatchNorm2d(4)

        def forward(self, x):
            x = self.a(x)
            return self.alone(self.b(self.tapped(x))) + x

    model = ptq.quantize(Tapped(), models.cnn_batches(), models.recipe(fold_batchnorm=True))
    assert record_of(model).folded_norms == ("alone",)


class LaterBranch(nn.Module):
    """Only a long batch reads what the first layer, or the convolution, gives."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4)
        self.a, self.b, self.c = nn.Linear(4, 8), nn.Linear(8, 8), nn.Linear(8, 4)
        nn.init.uniform_(self.norm.weight, 2, 4)

    def forward(self, x):
        raw = self.conv(x)
        first = self.a((self.norm(raw) + (raw if len(x) > 4 else 0)).movedim(1, -1))
        return self.c(self.b(first.relu()).relu()) + (first[..., :4] if len(x) > 4 else 0)


@pytest.mark.parametrize("given_as", [list, lambda xs: lambda model: [model(x) for x in xs]])
def test_a_branch_that_only_a_later_batch_takes_stops_its_folds(given_as):
    model, batches = LaterBranch().eval(), [torch.randn(n, 4, 3, 3) for n in (4, 4, 9)]
    expected = model(batches[-1])
    ptq.quantize(model, given_as(batches), folding())
    assert distance(model(batches[-1]), expected) < 0.03
    assert not record_of(model).folded_norms
    assert (producers(model)["b"], producers(model)["c"]) == ("", "b")


@pytest.mark.parametrize("operator", [nn.ReLU6(), nn.Hardtanh(-50, 50)], ids=repr)
def test_an_operator_that_is_linear_only_on_small_inputs_is_not_folded_through(operator):
    model = nn.Sequential(nn.Linear(16, 32), operator, nn.Linear(32, 8))
    ptq.quantize(model, [0.1 * torch.randn(64, 16)], folding())
    assert model[2].record.statistics.folded_into is None


def test_proofs_run_in_full_precision():
    model, seen = models.cnn(), set()
    model.register_forward_hook(lambda *_: seen.add(torch.backends.cudnn.conv.fp32_precision))
    ptq.verify(ptq.quantize(model, batches := models.cnn_batches(), folding()), batches)
    assert seen == {"ieee"} and torch.backends.cudnn.conv.fp32_precision == "tf32", "the default"
