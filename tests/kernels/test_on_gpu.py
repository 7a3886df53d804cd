import copy

import pytest
import torch
from torch import nn

import ptq
from tests import models

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:QOp is exact here")]
PER_TOKEN = {"granularity": "token", "scaling": "dynamic"}


def native_fp8():
    return "e4m3fnuz" if "gfx942" in torch.cuda.get_device_properties(0).gcnArchName else "e4m3fn"


@pytest.mark.parametrize("format", models.FORMATS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("inputs", [{}, PER_TOKEN, {"shift": True}])
@pytest.mark.parametrize("name", ["cnn", "llama"])
def test_both_forwards_verify(name, inputs, dtype, format):
    build, data = models.ZOO[name]
    batches = [b.to(dtype) if name == "cnn" else b for b in data()]
    model = ptq.quantize(build().to("cuda", dtype), batches, models.recipe(format, inputs=inputs))
    assert (verdict := ptq.verify(model, batches)).ok, verdict


@pytest.mark.parametrize("recipe", ["int4", "nvfp4", "mxfp4", "mxfp8", "fp8-block"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_block_formats_verify(recipe, dtype):
    model = models.llama(hidden_size=256, intermediate_size=384).to("cuda", dtype)
    ptq.quantize(model, batches := models.token_batches(), recipe)
    assert (verdict := ptq.verify(model, batches)).ok, verdict


@pytest.mark.parametrize("recipe", ["fp8-mi300-best", "int8-best", "int4-best"])
def test_calibration_is_as_good_as_on_a_cpu(recipe):
    reference, batches = models.llama(), models.token_batches(8)
    twins = [models.llama().to(device) for device in ("cpu", "cuda")]
    for twin in twins:
        twin.load_state_dict(reference.state_dict())
    cpu, gpu = (ptq.evaluate(ptq.quantize(t, batches, recipe), reference, batches) for t in twins)
    assert gpu.kl == pytest.approx(cpu.kl, rel=0.3)


@pytest.mark.parametrize("mode", ["qdq", "qop"])
@pytest.mark.parametrize("integer", [False, True])
@pytest.mark.parametrize("inputs", [{}, PER_TOKEN])
def test_a_compiled_forward_is_captured_in_a_cuda_graph(mode, integer, inputs):
    x, other = torch.randn(2, 64, 256, device="cuda", dtype=torch.bfloat16)
    model = nn.Sequential(nn.Linear(256, 128)).to(x)
    recipe = models.recipe("int8" if integer else native_fp8(), inputs=inputs)
    ptq.set_mode(ptq.quantize(model, [x], recipe), mode)
    torch.compiler.reset()
    compiled, graph = torch.compile(model, fullgraph=True), torch.cuda.CUDAGraph()
    with torch.no_grad():
        compiled(x)
        with torch.cuda.graph(graph):
            y = compiled(x)
        x.copy_(other)
        graph.replay()
        assert models.distance(y, model(other)) < 0.01


@pytest.mark.parametrize("format", models.FORMATS)
def test_quantized_tensors_multiply(format):
    a, b = (ptq.QuantizedTensor.from_float(t, format) for t in torch.randn(2, 40, 40).cuda())
    assert models.distance(a @ b, a.dequantize().double() @ b.dequantize().double()) < 2e-3


@pytest.mark.parametrize("recipe", ["train-fp8", "train-fp8-delayed", "train-int8"])
def test_training_gradients_are_near_floats(recipe):
    reference, x = nn.Sequential(nn.Linear(40, 24)).cuda(), torch.randn(50, 40).cuda()
    gradients = []
    for model in (ptq.prepare_training(copy.deepcopy(reference), recipe), reference):
        loss = model(x.requires_grad_()).square().sum()
        gradients.append(torch.autograd.grad(loss, (x, model[0].weight)))
    assert all(0 < models.distance(*pair) < 0.15 for pair in zip(*gradients, strict=True))
