"""A CPU runs `_scaled_mm` and `_int_mm` but enforces no GPU's rules, so these stand-ins do."""

from types import SimpleNamespace

import ml_dtypes
import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode

from ptq.kernels import devices, table

FNUZ = {torch.float8_e4m3fnuz, torch.float8_e5m2fnuz}
REAL_SCALED_MM = F.scaled_mm
OCP = {torch.float8_e4m3fn, torch.float8_e5m2}


def check_scaled_mm(arch, a, b, scale_a, scale_b, bias, out_dtype):
    (m, k), n = a.shape, b.shape[1]
    assert {a.dtype, b.dtype} <= (FNUZ if arch == "gfx942" else OCP)
    assert arch.startswith("gfx") or {a.dtype, b.dtype} != {torch.float8_e5m2}
    assert k % 16 == n % 16 == 0
    assert (a.stride(), b.stride()) == ((k, 1), (1, k)), "A is row-major, B column-major"
    assert scale_a.dtype == scale_b.dtype == torch.float32
    assert out_dtype in (torch.float32, torch.bfloat16, torch.float16)
    if scale_a.numel() > 1 or scale_b.numel() > 1:
        assert (scale_a.shape, scale_b.shape) == ((m, 1), (1, n))
        assert scale_a.is_contiguous() and scale_b.is_contiguous()
        assert out_dtype == torch.bfloat16
        assert b.dtype in (torch.float8_e4m3fn, torch.float8_e4m3fnuz)
    if bias is not None:
        assert (bias.shape, bias.dtype) == ((n,), out_dtype)
        assert out_dtype != torch.float32


def block_scaled_mm(arch, a, b, scale_a, kind_a, scale_b, kind_b, *swizzles, output_dtype):
    """Checked by torch's own rules for CUDA, and computed from cuBLAS's documented layouts."""
    kind, swizzled = F.ScalingType, arch.startswith("sm") and kind_a != F.ScalingType.BlockWise1x128
    assert swizzles == (F.SwizzleType.SWIZZLE_32_4_4 if swizzled else F.SwizzleType.NO_SWIZZLE,) * 2
    assert a.is_contiguous() and b.T.is_contiguous() and output_dtype == torch.bfloat16
    is_mxfp4 = a.dtype == torch.float4_e2m1fn_x2 and kind_a == kind.BlockWise1x32
    if arch.startswith("sm") and not is_mxfp4:  # there the Python rule takes a byte for one code
        with FakeTensorMode():
            x, w, s, t = (
                torch.empty_strided(v.shape, v.stride(), dtype=v.dtype, device="cuda")
                for v in (a, b, scale_a, scale_b)
            )
            REAL_SCALED_MM(x, w, s, kind_a, t, kind_b, *swizzles, output_dtype=output_dtype)

    def values(codes, scales, own):
        if codes.dtype == torch.float4_e2m1fn_x2:
            pairs = codes.view(torch.uint8)
            nibbles = torch.stack([pairs & 15, pairs >> 4], dim=-1).flatten(1).numpy()
            codes = torch.from_numpy(nibbles.view(ml_dtypes.float4_e2m1fn).astype("float32"))
        assert len(codes) % 16 == codes.shape[1] % 128 == 0
        size = {kind.BlockWise1x16: 16, kind.BlockWise1x32: 32}.get(own, 128)
        row, group = torch.arange(len(codes))[:, None], torch.arange(codes.shape[1]) // size
        if swizzled:
            tile = row // 128 * (codes.shape[1] // size // 4) + group // 4
            place = 512 * tile + row % 32 * 16 + row % 128 // 32 * 4 + group % 4
            return codes.double() * scales.double()[place]
        if own == kind.BlockWise128x128:
            return codes.double() * scales[group, row // 128]
        assert scales.shape == (len(codes), codes.shape[1] // size)
        return codes.double() * scales.double()[row, group]

    return (values(a, scale_a, kind_a) @ values(b.T, scale_b, kind_b).T).to(output_dtype)


@pytest.fixture
def pretend(monkeypatch):
    """Take the CPU for a GPU. Returns the list that each kernel call is added to."""

    def on(arch):
        calls = []

        def scaled_mm(a, b, *, scale_a, scale_b, bias, out_dtype, use_fast_accum):
            check_scaled_mm(arch, a, b, scale_a, scale_b, bias, out_dtype)
            calls.append(SimpleNamespace(kernel="scaled_mm", out=out_dtype, fast=use_fast_accum))
            y = (a.double() @ b.double()) * scale_a * scale_b
            return (y if bias is None else y + bias).to(out_dtype)

        def int_mm(a, b):
            (m, k), n = a.shape, b.shape[1]
            assert a.dtype == b.dtype == torch.int8
            assert m > 16 and k % 8 == n % 8 == 0
            assert (a.stride(), b.stride()) == ((k, 1), (1, k))
            calls.append(SimpleNamespace(kernel="int_mm"))
            return a.int() @ b.int()

        def block_mm(*args, **kwargs):
            calls.append(SimpleNamespace(kernel="block_mm"))
            return block_scaled_mm(arch, *args, **kwargs)

        monkeypatch.setattr(F, "scaled_mm", block_mm)
        monkeypatch.setattr(devices, "_architecture", lambda device: arch)
        monkeypatch.setattr(devices, "has_vector_kernel", lambda: False)
        monkeypatch.setattr(torch, "_scaled_mm", scaled_mm)
        monkeypatch.setattr(torch, "_int_mm", int_mm)
        table._announced.cache_clear()
        table._warn_once.cache_clear()
        return calls

    return on
