"""With vLLM as the target, a model is refused before it is calibrated, or else it exports."""

import pytest
import torch
import transformers as hf
from torch import nn

import ptq
from ptq.layers import quant_layers
from ptq.targets import VLLM
from tests import models
from tests.experts.mixtures import mixture
from tests.export.compressed_tensors.folders import PER_TOKEN, loaded, published
from tests.test_architectures import LM, build

WIDE = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}


def with_another_module():
    model = models.llama()
    model.model.norm = nn.Identity()
    return model


@pytest.mark.parametrize(
    ("build_model", "keys", "problem"),
    [
        (lambda: nn.Sequential(nn.Linear(8, 8)), {}, "transformers builds from a config"),
        (with_another_module, {}, "transformers builds from a config"),
        (lambda: build("GPT2LMHeadModel"), {}, "other than nn.Linear"),
        (lambda: build("Dinov2Model"), {}, "cannot load a quantized Dinov2Model: .*weights_in"),
        (models.llama, {"include": "*.up_proj"}, "runs it as one with a layer that stays in float"),
        (lambda: hf.Lfm2ForCausalLM(hf.Lfm2Config(**LM)), {"kv_cache": True}, "cache of lfm2"),
        (models.llama, {"kv_cache": "e5m2"}, "KV cache is e4m3fn"),
        (
            models.llama,
            {"overrides": [{"match": "*.up_proj", "inputs": PER_TOKEN}]},
            r"not quantized alike \(model.layers.0.mlp.gate_proj",
        ),
        (
            lambda: mixture("Mixtral"),
            {"overrides": [{"match": "*.1.down_proj", "weights": {"granularity": "tensor"}}]},
            r"not quantized alike \(model.layers.0.mlp.experts",
        ),
        (lambda: mixture("Mixtral"), {"inputs": {"format": "none"}}, "no kernel for experts"),
    ],
)
def test_what_the_export_would_refuse_is_refused_before_the_model_runs(build_model, keys, problem):
    def never(_):
        raise AssertionError("calibration began")

    with pytest.raises(ptq.PtqError, match=problem):
        ptq.quantize(build_model(), never, {"extends": "fp8-vllm"} | keys, target="vllm")


def test_a_repair_takes_a_fused_group_along_and_exports(tmp_path):
    def build_model():
        torch.manual_seed(0)
        model = models.llama(**WIDE)
        model.model.layers[0].self_attn.v_proj.weight.data *= 8  # the one layer that does harm
        return published(model, tmp_path / "float")

    batches, keys = models.token_batches(4), {"extends": "int4", "quality": None}
    plain = ptq.quantize(build_model(), batches, keys, target="vllm")
    far = ptq.evaluate(plain, build_model(), batches).kl
    keys["quality"] = {"max_kl": 0.7 * far}
    model = ptq.quantize(build_model(), batches, keys, target="vllm", held_out=batches)

    def settings(model, name):
        layer = quant_layers(model).get(name)
        return layer and (layer.record.weights, layer.record.inputs)

    group = VLLM.fused_groups(quant_layers(plain))[0]
    assert len(group) == 3 and all(settings(model, n) != settings(plain, n) for n in group)
    assert ptq.export_compressed_tensors(model, tmp_path / "out").ok
    found, expected = (models.output(m, batches[0]) for m in (loaded(tmp_path / "out"), model))
    assert models.distance(found, expected) < 0.02
