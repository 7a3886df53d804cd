"""Calibrate one setting and export it, for exports.py. Prints the time taken as one JSON line.

python benchmarks/producer.py DATA MODEL WINDOWS FOLDER SETTING [KEY=VALUE ...]
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import peers
import protocol

TIMED_WINDOWS = 4  # float runs on so many, and its time is scaled to all


def ours(name: str, changes: tuple[str, ...]) -> peers.Quantize:
    import ptq  # not at the top, since the peers' environment lacks it

    recipe, calibrate = protocol.as_written(name, *changes), ptq.quantize

    def quantize(model: Any, batches: list[protocol.Batch]) -> Any:
        model = calibrate(model, batches, recipe)
        return lambda folder: ptq.export_compressed_tensors(model, folder)

    return quantize


def main(data: str, name: str, count: str, folder: str, setting: str, *changes: str) -> Any:
    quantize = peers.exporting(setting) if setting in peers.EXPORTING else ours(setting, changes)
    batches = protocol.windows(Path(data), "valid", int(count), name)
    model, timed = protocol.load_model(name), batches[:TIMED_WINDOWS]
    one_pass = protocol.float_pass(model, timed) * len(batches) / len(timed)
    start = time.process_time()
    export = quantize(model, batches)
    seconds = time.process_time() - start
    export(folder)
    return len(batches), seconds, seconds / one_pass


if __name__ == "__main__":
    print(json.dumps(main(*sys.argv[1:])))
