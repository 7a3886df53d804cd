"""Runs the GPU tests, then times large layers against bfloat16 and torchao, with Triton too.

python benchmarks/gpu.py    (from a checkout; it installs and downloads nothing)
"""

import argparse
import copy
import os
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import nn

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT))

import ptq  # noqa: E402
from ptq import kernels  # noqa: E402
from ptq.layers import parts_of  # noqa: E402
from ptq.measure import timing  # noqa: E402

CALLS = 10  # between two synchronisations
QUICK = {"smoothing": {"alpha": 0.5}, "server": None}  # the values do not change the time
QUICK["weights"] = {"rounding": "nearest", "range": "max", "sequential": False}


def workloads(size: int, fp8: str) -> Iterator[tuple[str, nn.Module, tuple[int, ...], list[str]]]:
    """Each one's name, float layer, input shape and recipes."""
    blocks = ["int4", "fp8-block", "mxfp8", "mxfp4", "nvfp4"]
    yield f"Linear, {size} cubed", nn.Linear(size, size), (size, size), [fp8, "int8", *blocks]
    yield "The same, on one row", nn.Linear(size, size), (1, size), [fp8, "int4"]
    channels = max(8, size // 16)
    conv = nn.Conv2d(channels, channels, 3, padding=1)
    yield f"Conv2d, {channels} channels", conv, (8, channels, 64, 64), [fp8, "int8"]


def contenders(
    model: nn.Module, x: torch.Tensor, recipes: list[str]
) -> Iterator[tuple[str, nn.Module, bool]]:
    """Each one's name, its model, and whether it runs with Triton's kernels, not compiled."""
    yield "bfloat16", model, False
    for recipe in recipes:
        keys = (
            QUICK
            | {"extends": recipe, "quality": None}
            | ({"smoothing": {}} if recipe == "int4" else {})
        )
        quantized = ptq.set_mode(ptq.quantize(copy.deepcopy(model), [x], keys), "qop")
        yield recipe, quantized, False
        if parts_of(quantized[0]).kernel().kernel == kernels.SCALED_MM:
            fast = ptq.set_mode(copy.deepcopy(quantized), "qop", fast_accum=True)
            yield f"{recipe}, fast_accum", fast, False
        if find_spec("triton") and x.is_cuda:
            yield f"{recipe}, PTQ_TRITON=1", quantized, True
    if not (find_spec("torchao") and x.is_cuda and isinstance(model[0], nn.Linear)):
        print("torchao is left out: it needs to be installed, a GPU and a linear layer")
        return
    from torchao import quantization as ao

    for granularity in (ao.PerTensor(), ao.PerRow()):
        peer = copy.deepcopy(model)
        ao.quantize_(peer, ao.Float8DynamicActivationFloat8WeightConfig(granularity=granularity))
        yield f"torchao, {type(granularity).__name__}", peer, False


def repeated(model: Any, x: torch.Tensor, with_triton: bool) -> None:
    with patch.dict(os.environ, PTQ_TRITON=str(int(with_triton))):
        for _ in range(CALLS):
            model(x)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=8192)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--no-tests", action="store_true")
    arguments = parser.parse_args()
    device = torch.device(arguments.device)
    if device.type == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no GPU")
    tests = [sys.executable, "-m", "pytest", "-m", "gpu", "tests/kernels"]
    status = 0 if arguments.no_tests else subprocess.call(tests, cwd=ROOT)

    where = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    print(f"{where}, torch {torch.__version__}. Rows without PTQ_TRITON are compiled.")
    fp8 = "fp8-mi300" if kernels.reads_only_fnuz(device) else "fp8-h100"
    torch._dynamo.config.recompile_limit = 64  # every contender is the same nn.Sequential to it
    for title, layer, shape, recipes in workloads(arguments.size, fp8):
        x, timers = torch.randn(shape, device=device, dtype=torch.bfloat16), {}
        with torch.no_grad():
            for name, model, with_triton in contenders(nn.Sequential(layer).to(x), x, recipes):
                run = model if with_triton else torch.compile(model, fullgraph=True, dynamic=False)
                timers[name] = timing.timer_of(partial(repeated, run, x, with_triton), device)
            seconds = timing.medians(timers)
        print(f"\n| {title} | Milliseconds | Speed-up |\n|---|---|---|")
        for name, taken in seconds.items():
            print(
                f"| {name} | {1000 * taken / CALLS:.3f} | {seconds['bfloat16'] / taken:.2f} |",
                flush=True,
            )
    return status


if __name__ == "__main__":
    raise SystemExit(main())
