"""A CPU runs `_scaled_mm` and `_int_mm` but enforces no GPU's rules, so these stand-ins do."""

from types import SimpleNamespace

import pytest
import torch

from ptq.kernels import devices, table

FNUZ = {torch.float8_e4m3fnuz, torch.float8_e5m2fnuz}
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

        monkeypatch.setattr(devices, "_architecture", lambda device: arch)
        monkeypatch.setattr(devices, "has_vector_kernel", lambda: False)
        monkeypatch.setattr(torch, "_scaled_mm", scaled_mm)
        monkeypatch.setattr(torch, "_int_mm", int_mm)
        table._announced.cache_clear()
        table._warn_once.cache_clear()
        return calls

    return on
