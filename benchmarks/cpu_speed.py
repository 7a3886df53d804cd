"""The time of QDQ and QOp as a multiple of float's, and the memory of the quantized layers.

python benchmarks/cpu_speed.py DATA [--quark PYTHON] [--plain]
"""

import argparse
import copy
import os
from pathlib import Path

import peers
import protocol
import torch

import ptq
from ptq.layers import quant_layers
from ptq.measure.timing import generation_timer
from ptq.models.provenance import size_in_bytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--quark", type=Path, help="the Python that has amd-quark")
    parser.add_argument("--plain", action="store_true", help="without numba, oneDNN and VNNI")
    arguments = parser.parse_args()
    if arguments.plain:
        os.environ["PTQ_NUMBA"] = "0"
        torch.backends.mkldnn.enabled = False
    reference, batches = protocol.load_model(), protocol.windows(arguments.data, "valid", 2)
    print(protocol.machine(), end="\n\n")
    protocol.row("Recipe", "QDQ, 256 tokens", "QOp, 256 tokens", "QOp, generating", "Memory")
    for recipe in ("fp8-mi300", "int8", "int4"):
        # GPTQ would only change the codes, and not the time.
        nearest = ["weights.sequential=false", "weights.rounding=nearest"]
        qdq = ptq.quantize(copy.deepcopy(reference), batches, protocol.as_written(recipe, *nearest))
        models = {"qdq": qdq, "qop": ptq.set_mode(copy.deepcopy(qdq), "qop")}
        prompt = protocol.ratios(protocol.prompt_timer, reference, models, batches[0])
        token = protocol.ratios(
            lambda model, ids: generation_timer(model, ids, compiled=False),
            reference,
            {"qop": models["qop"]},
            batches[0]["input_ids"][:, :16],
        )
        layers = quant_layers(qdq)
        before = sum(size_in_bytes(reference.get_submodule(name)) for name in layers)
        memory = sum(map(size_in_bytes, layers.values())) / before
        times = (f"{ratio:.2f}" for ratio in (*prompt.values(), token["qop"]))
        protocol.row(recipe, *times, f"{memory:.3f}")
    for setting in ("Quark fp8", "Quark int8") if arguments.quark else ():
        ratio = peers.run(arguments.quark, "speed", setting, arguments.data)
        protocol.row(setting, f"{ratio:.2f}", "", "", "")


if __name__ == "__main__":
    main()
