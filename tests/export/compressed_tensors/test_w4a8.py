"""int4 weights with FP8 inputs: the arithmetic of vLLM's kernel, its rules, and the export."""

import ml_dtypes
import numpy as np
import pytest
import torch
from torch import nn

import ptq
from ptq.calibrate.serving import gpu_counts
from ptq.execution.batches import as_batch
from ptq.export.compressed_tensors.checking import verify_folder
from ptq.export.compressed_tensors.reading import load_folder
from ptq.layers import parts_of, quant_layers
from ptq.layers.records import record_of
from ptq.targets import VLLM
from ptq.targets.repairs import repairs
from tests import models
from tests.experts.mixtures import expert_layers, mixture
from tests.export.compressed_tensors.folders import config_of, published, stored

pytestmark = pytest.mark.filterwarnings("ignore::ptq.errors.PtqWarning")
QUICK = {"extends": "w4a8", "weights": {"rounding": "nearest"}, "quality": None}


def llama(**changes):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_key_value_heads": 4}
    return models.llama(**sizes | {"num_hidden_layers": 1} | changes)


def fp8(values):
    return values.astype(ml_dtypes.float8_e4m3fn).astype(np.float64)


@pytest.mark.parametrize("steps", [0, 5])
def test_both_modes_compute_what_the_kernel_does(tmp_path, steps):
    """Its scales are FP8 under a factor for each row, and a table has each code times the scale."""
    model, x = nn.Sequential(nn.Linear(384, 128)), torch.randn(64, 384)
    model[0].weight.data *= torch.logspace(-7, 2, 128)[:, None]
    model[0].weight.data[::3, :128] *= 1e-4
    model[0].weight.data[::5, 256:] = 0
    ptq.save(ptq.quantize(model, [x], QUICK | {"block_tuning_steps": steps}), tmp_path / "q")
    layer = ptq.load(tmp_path / "q", nn.Sequential(nn.Linear(384, 128)))[0]
    weight = parts_of(layer).weight
    scale, codes = weight.scale.double().numpy(), weight.float_codes().numpy()
    unit = np.maximum(abs(scale).max(1, keepdims=True) / 448, 1 / (448 * 512))
    in_fp8 = fp8(fp8(scale / unit) / 8)
    np.testing.assert_allclose(in_fp8 * 8 * unit, scale, rtol=2**-8)  # so loading loses nothing
    decoded = fp8(codes * in_fp8.repeat(128, 1)) * 8 * unit
    np.testing.assert_allclose(weight.dequantize(), decoded, rtol=1e-6)
    for rows in x[:1], x:
        step = rows.abs().amax(1, keepdim=True) / 448
        expected = fp8((rows / step).numpy()) * step.numpy() @ decoded.T + layer.bias.numpy()
        for forward in layer.qdq_forward, layer.qop_forward:
            np.testing.assert_allclose(forward(rows), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_export_has_the_form_that_vllm_takes(tmp_path, dtype):
    model, batches = published(llama(), tmp_path / "float").to(dtype), models.token_batches()
    ptq.quantize(model, batches, "w4a8", target="vllm")
    with pytest.warns(ptq.errors.PtqWarning) as said:
        ptq.export_compressed_tensors(model, out := tmp_path / "out")
        load_folder(model, out)
    for words in "NVIDIA Hopper. It runs on no other", "SGLang will refuse", "does not round int4":
        assert any(words in str(warning.message) for warning in said)
    assert verify_folder(model, [as_batch(batches[0])], out).ok
    group = config_of(out)["quantization_config"]["config_groups"]["group_0"]
    keys = "type", "num_bits", "strategy", "symmetric", "dynamic"
    assert [group["weights"][key] for key in keys] == ["int", 4, "group", True, False]
    assert [group["input_activations"][key] for key in keys] == ["float", 8, "token", True, True]
    assert (group["format"], group["weights"]["group_size"]) == ("pack-quantized", 128)
    scale = stored(out)["model.layers.0.mlp.down_proj.weight_scale"]
    assert (scale.dtype, scale.shape) == (torch.bfloat16, (128, 2))


def test_a_repaired_layer_is_fp8_and_exports(tmp_path):
    recipe = ptq.Recipe.load("w4a8")
    (repair,) = repairs(recipe.weights, recipe.inputs, VLLM)
    keys = QUICK | {"overrides": [{"match": "*.mlp.*", **repair.override}]}
    model = ptq.quantize(llama(), models.token_batches(1), keys, target="vllm")
    assert model.model.layers[0].mlp.up_proj.weight_codes.dtype == torch.float8_e4m3fn
    assert ptq.export_compressed_tensors(model, tmp_path / "out").ok


@pytest.mark.parametrize(("width", "count"), [(128, 0), (256, 8)])
def test_experts_need_sizes_that_256_divides(tmp_path, width, count):
    sizes = {"hidden_size": 256, "intermediate_size": width, "num_local_experts": 4}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 128}
    model = ptq.quantize(mixture("Mixtral", **sizes, **heads), models.token_batches(1), QUICK)
    assert len(expert_layers(model)) == count
    assert gpu_counts(model) == ([1] if count else [1, 2])
    assert ptq.export_compressed_tensors(model, tmp_path / "out").ok


def test_other_sizes_stay_in_float_or_are_refused(tmp_path):
    batches = models.token_batches(1)
    model = ptq.quantize(llama(intermediate_size=192), batches, QUICK)
    assert not any(".mlp." in name for name in quant_layers(model))
    assert sum("needs 128 to divide" in each.reason for each in record_of(model).skipped) == 3
    with pytest.raises(ptq.PtqError, match=r"nothing to quantize.*the recipe int4"):
        ptq.quantize(llama(hidden_size=64), batches, QUICK)
    model = ptq.quantize(llama(intermediate_size=192), batches, QUICK | {"server": None})
    with pytest.raises(ptq.PtqError, match="needs 128 to divide"):
        ptq.export_compressed_tensors(model, tmp_path / "out")


@pytest.mark.parametrize("server", ["vllm", None])
def test_an_embedding_is_never_decoded_via_fp8(server):
    keys = QUICK | {"quantize_head": True, "embeddings": "int8", "server": server}
    model, batches = llama(vocab_size=256, tie_word_embeddings=True), models.token_batches(1)
    ptq.quantize(model, batches, keys)
    assert isinstance(model.model.embed_tokens, ptq.layers.QuantEmbedding) == (server is None)
    assert ptq.verify(model, batches).ok


@pytest.mark.parametrize(
    ("changes", "target", "message"),
    [
        (["weights.group_size=64"], "vllm", "int4 per 64 via FP8"),
        (["weights.via_fp8=false"], "vllm", "int4 per group with inputs in e4m3fn"),
        (["weights.via_fp8=false", "inputs.format=int8"], "vllm", "with inputs in int8"),
        (["weights.zero_point=true"], "vllm", "via_fp8 needs"),
        (["inputs.format=none"], "vllm", "via_fp8 needs"),
        *(([], target, "decoded to FP8") for target in ("onnxruntime", "iree", "tensorrt")),
    ],
)
def test_what_no_kernel_takes_is_refused(changes, target, message):
    with pytest.raises(ptq.PtqError, match=message):
        ptq.quantize(nn.Linear(4, 4), [], ptq.Recipe.load("w4a8", changes), target=target)


def test_an_onnx_export_is_refused(tmp_path):
    model = ptq.quantize(nn.Sequential(nn.Linear(128, 128)), [x := torch.randn(8, 128)], QUICK)
    with pytest.raises(ptq.PtqError, match=r"decoded to FP8.*recipe int4"):
        ptq.export_onnx(model, x, tmp_path / "m.onnx")
