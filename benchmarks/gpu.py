"""Runs the GPU tests, then times one large linear layer against bfloat16 and torchao.

python benchmarks/gpu.py    (from a checkout; it installs and downloads nothing)
"""

import argparse
import copy
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import nn

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT))

import ptq  # noqa: E402
from ptq import kernels  # noqa: E402
from ptq.measure import timing  # noqa: E402

CALLS = 10  # between two synchronisations


def contenders(model: nn.Module, x: torch.Tensor) -> Iterator[tuple[str, nn.Module]]:
    yield "bfloat16", model
    fp8 = "fp8-mi300" if kernels.reads_only_fnuz(x.device) else "fp8-h100"
    for recipe, fast in ((fp8, False), (fp8, True), ("int8", False)):
        smoothed = {"extends": recipe, "smoothing": {"alpha": 0.5}}
        quantized = ptq.quantize(copy.deepcopy(model), [x], smoothed)
        yield recipe + ", fast_accum" * fast, ptq.set_mode(quantized, "qop", fast_accum=fast)
    if not (find_spec("torchao") and x.is_cuda):
        print("torchao is left out: it needs to be installed, and a GPU")
        return
    from torchao import quantization as ao

    for granularity in (ao.PerTensor(), ao.PerRow()):
        peer = copy.deepcopy(model)
        ao.quantize_(peer, ao.Float8DynamicActivationFloat8WeightConfig(granularity=granularity))
        yield f"torchao, {type(granularity).__name__}", peer


def repeated(model: nn.Module, x: torch.Tensor) -> None:
    for _ in range(CALLS):
        model(x)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=8192)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--no-tests", action="store_true")
    arguments = parser.parse_args()
    device, size = torch.device(arguments.device), arguments.size
    if device.type == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no GPU")
    tests = [sys.executable, "-m", "pytest", "-m", "gpu", "tests/kernels"]
    status = 0 if arguments.no_tests else subprocess.call(tests, cwd=ROOT)

    x = torch.randn(size, size, device=device, dtype=torch.bfloat16)
    model = nn.Sequential(nn.Linear(size, size)).to(x)
    with torch.no_grad():
        compiled = {name: torch.compile(m, fullgraph=True) for name, m in contenders(model, x)}
        timers = {n: timing.timer_of(partial(repeated, m, x), device) for n, m in compiled.items()}
        seconds = timing.medians(timers)
    where = torch.cuda.get_device_name(device) if x.is_cuda else device.type
    print(f"{where}, torch {torch.__version__}, {size}x{size}x{size}, compiled\n")
    print("| Layer | Milliseconds | Speed-up |\n|---|---|---|")
    for name, taken in seconds.items():
        print(f"| {name} | {1000 * taken / CALLS:.3f} | {seconds['bfloat16'] / taken:.2f} |")
    return status


if __name__ == "__main__":
    raise SystemExit(main())
