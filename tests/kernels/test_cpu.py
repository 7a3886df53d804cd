import copy
import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import ptq
from ptq import kernels
from ptq.kernels import decoding, devices
from ptq.layers import parts_of
from ptq.numerics.codes import decode_finite
from ptq.numerics.formats import FORMATS
from ptq.numerics.quantizer import InputTransform, Quantizer
from ptq.numerics.schemes import Scheme
from tests import models


def finite_codes(format):
    codes = torch.arange(256, dtype=torch.uint8)
    return codes[codes.view(FORMATS[format].dtype).float().isfinite()].view(FORMATS[format].dtype)


@pytest.mark.parametrize("format", models.FORMATS)
def test_the_quick_decodings_are_exact_for_every_code(format):
    codes, one = finite_codes(format), torch.ones(())
    assert torch.equal(decode_finite(codes), codes.float())
    diagonal = kernels.Operand(torch.diag(codes.view(torch.uint8)).view(codes.dtype), one)
    for rows in (1, 9):
        x = kernels.Operand(torch.arange(len(codes)).float().repeat(rows, 1), one)
        found = kernels.linear(kernels.FLOAT, x, diagonal, None, torch.float32)
        assert torch.equal(found, x.codes * codes.float())


@pytest.mark.parametrize("format", FORMATS)
def test_rounding_in_one_pass_gives_the_same_bits(format):
    vector, fmt = pytest.importorskip("ptq.kernels.vector"), FORMATS[format]
    grid = torch.arange(-4096, 4096) * (fmt.smallest_step / 4)
    special = torch.tensor([torch.inf, -torch.inf, torch.nan, 1e-40] * 16)
    x = torch.cat([grid, grid * 64, special, torch.randn(4096) * fmt.largest]).reshape(-1, 64)
    for transform, scale in ((InputTransform(), 1.0), (InputTransform(*torch.randn(2, 64)), 0.37)):
        inputs = Quantizer(Scheme(fmt), torch.tensor(scale), transform)
        found = vector.rounded(inputs, x, times_scale=True)[0]
        torch.testing.assert_close(found, inputs.fake_quantize(x), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"weights": {"group_size": 32, "scale_format": "float32"}},
        {"weights": {"group_size": 128}, "smoothing": {"alpha": 0.5, "fold": False}},
        {"weights": {"group_size": None, "scale_format": "float32"}, "inputs": {"shift": True}},
        {"weights": {"zero_point": True}, "inputs": {"rotation": 32}},
        {"weights": {"format": "int8", "group_size": None, "scale_format": "float32"}},
        {"inputs": {"format": "int8"}},
    ],
    ids=str,
)
@pytest.mark.parametrize("threads", [1, 2])
def test_packed_weights_and_float_inputs_match_float64(monkeypatch, keys, threads):
    monkeypatch.setattr(decoding, "_TILE", 4096)
    monkeypatch.setattr(decoding, "_SCRATCH", type(decoding._SCRATCH)())
    model = nn.Sequential(nn.Linear(192, 71))
    ptq.quantize(model, [torch.randn(50, 192)], {"extends": "int4", "server": None} | keys)
    try:
        torch.set_num_threads(threads)
        verdict = ptq.verify(model, [torch.randn(192, rows).T for rows in (1, 3, 9, 50)])
    finally:
        torch.set_num_threads(1)
    assert verdict.ok, verdict


def test_the_scales_of_groups_may_be_negative():
    model = ptq.quantize(nn.Sequential(nn.Linear(192, 7)), [torch.randn(50, 192)], "int4")
    model[0].weight_scale.view(-1)[::2].neg_()
    verdict = ptq.verify(model, [torch.randn(rows, 192) for rows in (1, 9, 50)])
    assert verdict.ok, verdict


@pytest.mark.parametrize(
    ("layer", "recipe", "takes_it"),
    [
        (nn.Linear(64, 8), "int8", True),
        (nn.Linear(64, 8), {"extends": "int4", "inputs": {"format": "int8"}, "server": None}, True),
        (nn.Linear(16, 8), "int8", False),
        (nn.Linear(96, 8), {"extends": "int4", "server": None}, False),
        (nn.Linear(64, 8), {"extends": "mxfp4", "server": None}, False),
        (nn.Linear(64, 8), models.recipe("e5m2fnuz"), False),
        (nn.Conv1d(64, 8, 1), "int8", False),
    ],
)
def test_the_vector_kernel_is_named_only_where_it_runs(monkeypatch, layer, recipe, takes_it):
    vector, calls = pytest.importorskip("ptq.kernels.vector"), []
    x = torch.randn(9, layer.weight.shape[1], *[5] * (layer.weight.dim() - 2))
    model, real = ptq.quantize(nn.Sequential(layer), [x], recipe), vector.FewRows.__call__
    monkeypatch.setattr(vector.FewRows, "__call__", lambda *given: calls.append(1) or real(*given))
    model[0].qop_forward(x[:1])
    assert bool(calls) == ("vector kernel" in parts_of(model[0]).kernel().reason) == takes_it


def test_generation_follows_every_change_to_the_layer():
    x, layers = torch.randn(1, 64), []
    for _ in range(3):
        model = ptq.quantize(
            nn.Sequential(nn.Linear(64, 8)), [torch.randn(50, 64)], models.recipe("int8")
        )
        layers.append(ptq.set_mode(model, "qop")[0])
    layer, expected = layers[0], [each.qdq_forward(x) for each in layers]
    torch.testing.assert_close(layer(x), expected[0])
    twin = copy.deepcopy(layer)
    layer.load_state_dict(layers[1].state_dict())
    torch.testing.assert_close((layer(x), twin(x)), (expected[1], expected[0]))
    layer.load_state_dict(layers[2].state_dict(), assign=True)
    torch.testing.assert_close(layer(x), expected[2])
    assert layer.half()(x.half()).dtype == torch.float16
    layer.weight_scale = torch.ones(3)
    with pytest.raises(ptq.PtqError, match="does not fit"):
        layer(x)


@pytest.mark.parametrize("format", models.FORMATS)
@pytest.mark.parametrize("vector", [True, False])
@pytest.mark.parametrize("inputs", [{}, {"granularity": "token", "scaling": "dynamic"}])
def test_every_cpu_path_matches_float64(monkeypatch, format, vector, inputs):
    monkeypatch.setattr(decoding, "_TILE", 512)
    monkeypatch.setattr(decoding, "_SCRATCH", type(decoding._SCRATCH)())
    if not vector:
        monkeypatch.setattr(devices, "has_vector_kernel", lambda: False)
    for k, n in ((1, 5), (5, 1), (67, 35)):
        model = nn.Sequential(nn.Linear(k, n))
        ptq.quantize(model, [torch.randn(50, k)], models.recipe(format, inputs=inputs))
        verdict = ptq.verify(model, [torch.randn(k, rows).T for rows in (1, 4, 5, 47, 50)])
        assert verdict.ok, verdict


def test_int8_sums_do_not_saturate_or_overflow():
    for terms in (512, 140_000):
        codes = kernels.Operand(torch.full((8, terms), -128, dtype=torch.int8), torch.ones(()))
        kernel = kernels.kernel_for(torch.device("cpu"), "int8", "int8", terms, "")
        assert (kernels.linear(kernel, codes, codes, None, torch.float32) == terms * 128**2).all()
        model = nn.Sequential(nn.Linear(terms, 2, bias=False))
        nn.init.ones_(model[0].weight)
        ptq.quantize(model, [x := torch.ones(1, terms)], models.recipe("int8"))
        torch.testing.assert_close(
            model[0].qop_forward(x), torch.full((1, 2), terms * 1.0), rtol=1e-3, atol=0
        )


def test_threads_and_forked_processes_get_the_same_results():
    model = ptq.set_mode(ptq.quantize(nn.Sequential(nn.Linear(40, 9)), [torch.randn(9, 40)]), "qop")
    inputs, threads = (
        [torch.randn(1 + 49 * (i % 2), 40) for i in range(64)],
        torch.get_num_threads(),
    )
    with torch.inference_mode():
        expected = [model(x) for x in inputs]
    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(list(pool.map(model, inputs)), expected)
    assert torch.get_num_threads() == threads

    def in_child():
        torch.set_num_threads(1)
        torch.testing.assert_close(model(inputs[0]), expected[0])

    child = multiprocessing.get_context("fork").Process(target=in_child)
    child.start()
    child.join()
    assert child.exitcode == 0


@pytest.mark.parametrize("mode", ["qdq", "qop"])
@pytest.mark.parametrize("rows", [1, 50])
def test_a_tracer_sees_every_step(mode, rows):
    model = ptq.quantize(nn.Sequential(nn.Linear(64, 8)), [torch.randn(50, 64)], "int8")
    traced_on, x = torch.randn(2, rows, 64)
    torch.testing.assert_close(make_fx(ptq.set_mode(model, mode))(traced_on)(x), model(x))
