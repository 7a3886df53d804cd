"""Check the oldest release that `ptq export` names for ONNX files, by loading them in old ones.

    python benchmarks/old_onnxruntime.py FOLDER_OF_EXPORTS ort-1.17/bin/python ort-1.18/bin/python

Each interpreter has one release of onnxruntime; those before 1.19 need NumPy 1. This exits 1 if a
release that should load a file does not.
"""

import subprocess
import sys
from pathlib import Path

from ptq.export.onnx.releases import oldest_release

LOAD = """import sys, onnxruntime
print(onnxruntime.__version__, flush=True)
onnxruntime.InferenceSession(sys.argv[1])"""


def numbers(release: str) -> list[int]:
    return [int(part) for part in release.split(".")]


def main(folder: str, *interpreters: str) -> bool:
    wrong = False
    for file in sorted(Path(folder).rglob("*.onnx")):
        runs = [subprocess.run([p, "-c", LOAD, file], capture_output=True) for p in interpreters]
        failing = [run.stdout.decode().split()[0] for run in runs if run.returncode]
        oldest = oldest_release(file)
        wrong |= any(numbers(release) >= numbers(oldest) for release in failing)
        print(f"{file}: said to load from {oldest}; fails in {', '.join(failing) or 'none'}")
    return wrong


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
