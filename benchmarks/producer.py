"""Calibrate one setting and export it, for exports.py. Prints the time taken as one JSON line.

python benchmarks/producer.py DATA MODEL WINDOWS OWN_SAMPLES FOLDER SETTING [KEY=VALUE ...]
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import peers
import protocol

TIMED_WINDOWS = 4  # float runs on so many, and its time is scaled to all


def ours(name: str, changes: tuple[str, ...], own: str) -> peers.Quantize:
    import ptq  # not at the top, since the peers' environment lacks it
    from ptq.calibrate import own_batches
    from ptq.targets.choosing import bits_of

    own_batches.DEFAULT_SEQ_LEN = protocol.LENGTH  # for a run with no windows

    recipe, calibrate = protocol.as_written(name, *changes), ptq.quantize

    def quantize(model: Any, batches: list[protocol.Batch]) -> Any:
        usual = len(batches) if bits_of(recipe) < 8 else 0
        calibrate(model, batches, recipe, own_samples=usual if own == "default" else int(own))
        return lambda folder: ptq.export_compressed_tensors(model, folder)

    return quantize


def main(
    data: str, name: str, count: str, own: str, folder: str, setting: str, *changes: str
) -> Any:
    quantize = (
        peers.exporting(setting) if setting in peers.EXPORTING else ours(setting, changes, own)
    )
    batches = protocol.windows(Path(data), "valid", int(count), name)
    model, timed = (
        protocol.load_model(name),
        protocol.windows(Path(data), "valid", TIMED_WINDOWS, name),
    )
    one_pass = protocol.float_pass(model, timed) * (len(batches) or int(own)) / len(timed)
    start = time.process_time()
    export = quantize(model, batches)
    seconds = time.process_time() - start
    export(folder)
    return len(batches), seconds, seconds / one_pass


if __name__ == "__main__":
    print(json.dumps(main(*sys.argv[1:])))
