"""Calibration's time in float passes, and its peak memory as the samples grow tenfold.

python benchmarks/calibration_cost.py DATA    (DATA holds wikitext-2/valid.txt; Linux only)
"""

import argparse
import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import protocol

import ptq

FIXED_ALPHA = {"smoothing": {"alpha": 0.5}}


def measure(data: Path, recipe: str | None, count: int) -> tuple[float, float]:
    """Float passes, and peak resident megabytes while calibrating."""
    model, batches = protocol.load_model(), protocol.windows(data, "valid", count)
    one_pass = protocol.float_pass(model, batches[: protocol.WINDOWS]) * count / protocol.WINDOWS
    quantize = ptq.quantize  # imported before the clock starts
    Path("/proc/self/clear_refs").write_text("5")  # forget the peak of loading the model
    keys = protocol.as_written(recipe or FIXED_ALPHA)
    seconds = protocol.cpu_seconds(lambda: quantize(model, iter(batches), keys))
    peak = re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0]
    return seconds / one_pass, int(peak) * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--recipe", help="default: e4m3fnuz with alpha 0.5")
    arguments = parser.parse_args()
    print(protocol.machine(), end="\n\n")
    protocol.row("Windows", "Float passes", "Peak memory")
    for count in (protocol.WINDOWS, 10 * protocol.WINDOWS):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            passes, peak = fresh.submit(measure, arguments.data, arguments.recipe, count).result()
        protocol.row(count, f"{passes:.2f}", f"{peak:.0f} MB")


if __name__ == "__main__":
    main()
