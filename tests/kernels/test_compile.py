import shutil
import warnings

import pytest
import torch
from torch import nn

import ptq
from tests import models

PER_TOKEN = {"granularity": "token", "scaling": "dynamic", "power_of_two": True}


@pytest.fixture(autouse=True)
def _fresh():
    torch.compiler.reset()


@pytest.mark.parametrize("mode", ["qdq", "qop"])
@pytest.mark.parametrize("inputs", [{"shift": True}, PER_TOKEN])
@pytest.mark.parametrize("format", ["e4m3fnuz", "int8"])
def test_a_model_is_one_graph_that_never_reads_a_value_back(mode, inputs, format):
    model = ptq.quantize(models.cnn(), models.cnn_batches(), models.recipe(format, inputs=inputs))
    (x,), graphs = models.cnn_batches(1), []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    found = torch.compile(ptq.set_mode(model, mode), fullgraph=True, backend=backend)(x)
    torch.testing.assert_close(found, model(x))
    # A tensor on the meta device has no values, so any synchronisation with the host raises.
    with warnings.catch_warnings(action="ignore"):
        assert model.to("meta")(x.to("meta")).shape == found.shape
    assert len(graphs) == 1


@pytest.mark.parametrize(
    ("arch", "format"), [("sm90", "e4m3fn"), ("gfx942", "e4m3fn"), ("sm90", "int8")]
)
def test_the_gpu_paths_compile_with_dynamic_shapes(pretend, monkeypatch, arch, format):
    x, real = torch.randn(2, 20, 21).bfloat16(), (torch._scaled_mm, torch._int_mm)
    model = ptq.quantize(nn.Sequential(nn.Linear(21, 7).bfloat16()), [x], models.recipe(format))
    pretend(arch)
    expected = ptq.set_mode(model, "qop")(x)
    monkeypatch.setattr(torch, "_scaled_mm", real[0])
    monkeypatch.setattr(torch, "_int_mm", real[1])
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    torch.testing.assert_close(compiled(x), expected)


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
def test_inductor_gives_the_same_codes_in_every_format():
    class Side(nn.ModuleList):
        def forward(self, x):
            return [layer(x, qop) for layer in self for qop in (False, True)]

    x = torch.randn(8, 32) * torch.logspace(-4, 1, 32)
    recipes = (models.recipe(format, "none") for format in models.FORMATS)
    model = Side(ptq.quantize(nn.Sequential(nn.Linear(32, 16)), [x / 2], r)[0] for r in recipes)
    options = {"cpp.vec_isa_ok": True}  # or it builds and runs a probe for each instruction set
    torch.testing.assert_close(torch.compile(model, fullgraph=True, options=options)(x), model(x))
