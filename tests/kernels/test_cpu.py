import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import ptq
from ptq import kernels
from ptq.kernels import decoding, devices
from ptq.numerics.codes import decode_finite
from ptq.numerics.formats import FORMATS
from tests import models


def finite_codes(format):
    codes = torch.arange(256, dtype=torch.uint8)
    return codes[codes.view(FORMATS[format].dtype).float().isfinite()].view(FORMATS[format].dtype)


@pytest.mark.parametrize("format", models.FORMATS)
def test_the_quick_decodings_are_exact_for_every_code(format):
    codes, one = finite_codes(format), torch.ones(())
    assert torch.equal(decode_finite(codes), codes.float())
    pytest.importorskip("numba")
    from ptq.kernels.vector import few_rows

    diagonal = torch.diag(codes.view(torch.uint8)).view(codes.dtype)
    found = few_rows(torch.ones(1, len(codes)), one, diagonal, one, None)
    assert torch.equal(found[0], codes.float())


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
        verdict = ptq.verify(model, [torch.randn(k, rows).T for rows in (1, 4, 5, 40)])
        assert verdict.ok, verdict


def test_int8_sums_do_not_saturate_or_overflow():
    for terms in (512, 140_000):
        codes = kernels.Operand(torch.full((8, terms), -128, dtype=torch.int8), torch.ones(()))
        kernel = kernels.kernel_for(torch.device("cpu"), "int8", "int8", terms, "")
        assert (kernels.linear(kernel, codes, codes, None, torch.float32) == terms * 128**2).all()


def test_threads_and_forked_processes_get_the_same_results():
    model = ptq.set_mode(ptq.quantize(models.mlp(), models.mlp_batches()), "qop")
    inputs, threads = [torch.randn(1 + 7 * (i % 2), 12) for i in range(64)], torch.get_num_threads()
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
