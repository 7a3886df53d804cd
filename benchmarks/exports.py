"""Our recipes beside llm-compressor and AutoRound, each scored on its compressed-tensors export.

python benchmarks/exports.py DATA --recipe int4 --peers PYTHON --peer "llm-compressor int4"

PYTHON is that of an environment of the peers' own. Install our version of torch there first, and
keep it pinned while installing llmcompressor and auto-round.

A setting is calibrated in one process (producer.py) and scored in another (consumer.py), so only
one model is in memory at a time. Every export is scored in this environment, by the same code.
"""

import argparse
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import peers
import protocol

HERE = Path(__file__).parent
BLOCK_FORMATS, BLOCK_WINDOWS = "int4|fp4|mxfp|block", 32  # settings so named get more windows
COLUMNS = {
    **protocol.SCORES,
    "Layers": "d",
    "Bits per weight": ".3f",
    "Windows": "d",
    "CPU seconds": ".0f",
    "Float passes": ".1f",
}


def measure(arguments: Any, setting: str, scratch: Path) -> None:
    is_peer = setting in peers.EXPORTING
    python, changes = (arguments.peers, []) if is_peer else (sys.executable, arguments.set)
    label, model = " ".join([setting, *changes]), Path(arguments.model).name
    usual = BLOCK_WINDOWS if re.search(BLOCK_FORMATS, setting) else protocol.WINDOWS
    count = usual if arguments.windows is None else arguments.windows
    own, source = arguments.own_samples, (arguments.data, arguments.model)

    export = scratch / "export"
    cost = protocol.run_script(
        python, HERE / "producer.py", *source, count, own, export, setting, *changes
    )
    if arguments.keep:
        kept = arguments.keep / re.sub(r"[^\w.=]+", "-", f"{model} {label}")
        shutil.rmtree(kept, ignore_errors=True)
        export = shutil.move(export, kept)
    cache = arguments.cache or scratch.parent / "float"
    score = protocol.run_script(
        sys.executable, HERE / "consumer.py", *source, arguments.test_windows, export, cache
    )
    protocol.row(model, label, *map(format, score + cost, COLUMNS.values()))


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse() -> Any:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add, several = parser.add_argument, {"nargs": "+", "action": "extend", "default": []}
    add("data", type=Path)
    add("--model", default=protocol.MODEL, metavar="ID")
    add("--recipe", **several, metavar="NAME")
    add("--set", **several, metavar="KEY=VALUE", help="a change to each of our recipes")
    add("--peers", type=Path, metavar="PYTHON", help="the Python that has the peers")
    add("--peer", **several, choices=peers.EXPORTING, metavar="SETTING", help="of: %(choices)s")
    add("--windows", type=int, metavar="N", help="32 for 4 bits and block formats, or 16")
    add("--own-samples", default="default", metavar="N", help="by default as the command has it")
    add("--test-windows", type=positive, default=protocol.WINDOWS, metavar="N")
    add("--keep", type=Path, metavar="FOLDER", help="keep each export here, replacing its last")
    add("--cache", type=Path, metavar="FOLDER", help="keep float's outputs here for later runs")
    arguments = parser.parse_args()
    if not arguments.recipe and not arguments.peer:
        parser.error("name a --recipe or a --peer")
    if arguments.peer and not arguments.peers:
        parser.error("--peer needs --peers")
    return arguments


def main() -> None:
    arguments = parse()
    os.environ.update(OMP_NUM_THREADS="1", TORCHINDUCTOR_COMPILE_THREADS="1")
    print(protocol.machine(), end="\n\n")
    protocol.row("Model", "Setting", *COLUMNS)
    with tempfile.TemporaryDirectory() as root:
        for setting in [*arguments.recipe, *arguments.peer]:
            with tempfile.TemporaryDirectory(dir=root) as scratch:
                measure(arguments, setting, Path(scratch))


if __name__ == "__main__":
    main()
