"""ggml's block types, against the decoder and the encoders of the `gguf` package."""

import gguf
import numpy as np
import pytest
import torch

from ptq import kernels
from ptq.calibrate.solve.rounding import Grid, gptq
from ptq.numerics.ggml_scheme import GgmlScheme
from ptq.numerics.ggml_types import GGML_TYPES
from ptq.numerics.quantized import Quantized
from tests import models

each_type = pytest.mark.parametrize("name", GGML_TYPES)


def rounded(name, weight, method="mse", **options):
    scheme = GgmlScheme.named(name)
    fitted = scheme.fit(weight, method, **{"errors": kernels.rounding_errors} | options)
    return Quantized.from_codes(scheme, scheme.round_weight(weight, fitted), fitted)


def theirs(weight):
    kind = gguf.GGMLQuantizationType[weight.scheme.format.name.upper()]
    rows = weight.scheme.file_rows(weight.codes, weight.stored_scale).numpy()
    return torch.from_numpy(gguf.dequantize(rows, kind))


@each_type
def test_any_bytes_decode_bit_for_bit_as_in_the_gguf_package(name):
    scheme, shape = GgmlScheme.named(name), (16, 512)
    sizes = scheme.storage(shape)
    codes, stored = (torch.randint(256, sizes[k][0], dtype=torch.uint8) for k in ("codes", "scale"))
    stored[..., 1 : GGML_TYPES[name].part_bytes["floats"] : 2] &= 0xBF  # so that each is finite
    weight = Quantized(scheme, shape, codes := codes + (codes == 128) * (name == "q8_0"), stored)
    assert torch.equal(weight.dequantize(), theirs(weight))
    assert torch.equal(scheme.pack(weight.float_codes()), codes)
    ids = torch.tensor([5, 0, 5])
    assert torch.equal(weight.rows(ids).dequantize(), theirs(weight)[ids])


@each_type
def test_the_search_reaches_the_noise_that_mixes_count_on(name):
    exact = torch.randn(64, 512) / 50
    noise = models.distance(theirs(rounded(name, exact)), exact) ** 2
    assert noise == pytest.approx(GGML_TYPES[name].noise, rel=0.05)
    assert noise < 0.92 * models.distance(theirs(rounded(name, exact, "max")), exact) ** 2


@pytest.mark.parametrize("name", ["q4_0", "q4_1", "q5_0", "q5_1", "q8_0"])
def test_the_search_beats_the_packages_own_encoder(name):
    exact, kind = torch.randn(32, 256) ** 3, gguf.GGMLQuantizationType[name.upper()]
    plain = torch.from_numpy(gguf.dequantize(gguf.quantize(exact.numpy(), kind), kind))
    assert models.distance(theirs(rounded(name, exact)), exact) < models.distance(plain, exact)


@each_type
def test_odd_rows_stay_near_and_finite(name):
    exact = torch.randn(6, 256)
    exact[0], exact[1], exact[2] = 0, 0.37, -2.5
    exact[3] = exact[3].abs() + 3
    exact[4, :32] *= 1e-9
    exact[5] *= 3000
    weight = rounded(name, exact)
    assert weight.scale.all()
    assert theirs(weight)[0].abs().max() < 1e-6
    for found, row in zip(theirs(weight)[1:], exact[1:], strict=True):
        assert models.distance(found, row) < 1.5 * GGML_TYPES[name].noise ** 0.5


@pytest.mark.parametrize("name", ["q2_k", "iq4_nl", "q5_1", "q6_k"])
def test_strong_inputs_get_the_smallest_errors_with_or_without_the_kernel(name):
    exact, power = torch.randn(32, 256), torch.ones(256)
    power[::32] = 1000

    def loss(weight):
        return ((theirs(weight) - exact).square() * power).sum().item()

    found = loss(rounded(name, exact, "weighted", power=power))
    assert found < 0.5 * loss(rounded(name, exact))
    in_torch = rounded(name, exact, "weighted", power=power, errors=None)
    assert loss(in_torch) == pytest.approx(found, rel=1e-3)


@each_type
def test_gptq_moves_errors_on_every_grid(name):
    exact, x = torch.randn(16, 256), torch.randn(1024, 24) @ torch.randn(24, 256)
    x += torch.randn_like(x)
    nearest = rounded(name, exact)
    codes = gptq(exact, (x.T @ x)[None], Grid.of(exact, nearest.scheme, nearest.fitted), 0.01)
    solved = Quantized.from_codes(nearest.scheme, codes, nearest.fitted)
    errors = [np.linalg.norm(x @ (theirs(each) - exact).T) for each in (solved, nearest)]
    assert errors[0] < 0.6 * errors[1]
