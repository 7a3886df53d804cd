"""The time of QDQ and QOp as a multiple of float's, and the memory of the quantized layers.

python benchmarks/cpu_speed.py DATA [--quark PYTHON] [--plain]
"""

import argparse
import copy
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import peers
import protocol
import torch

import ptq
from ptq.layers import quant_layers
from ptq.models.provenance import size_in_bytes

PROMPT_TOKENS, NEW_TOKENS = 16, 24


def answer_timer(model: Any, ids: torch.Tensor) -> Callable[[], float]:
    """One whole call of `generate`, as a user waits for it: the prompt, and each new token."""
    ids = ids[:, :PROMPT_TOKENS]
    options = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "do_sample": False}
    answer = partial(model.generate, ids, attention_mask=torch.ones_like(ids), **options)
    return partial(protocol.cpu_seconds, answer)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--quark", type=Path, help="the Python that has amd-quark")
    parser.add_argument("--plain", action="store_true", help="without numba, oneDNN and VNNI")
    arguments = parser.parse_args()
    if arguments.plain:
        os.environ["PTQ_NUMBA"] = "0"
        torch.backends.mkldnn.enabled = False
    reference, batches = protocol.load_model(), protocol.windows(arguments.data, "valid", 1)
    print(protocol.machine(), end="\n\n")
    generating = "QOp, generating", "With the head quantized"
    protocol.row("Recipe", "QDQ, 256 tokens", "QOp, 256 tokens", *generating, "Memory")
    for recipe, table in (("fp8-mi300", "e4m3fnuz"), ("int8", "int8"), ("int4", "int4")):
        # GPTQ would only change the codes, and not the time.
        nearest = ["weights.sequential=false", "weights.rounding=nearest"]
        qdq, whole = (
            ptq.quantize(copy.deepcopy(reference), batches, protocol.as_written(recipe, *keys))
            for keys in (nearest, [*nearest, "quantize_head=true", f"embeddings={table}"])
        )
        models = {"qdq": qdq, "qop": ptq.set_mode(copy.deepcopy(qdq), "qop")}
        prompt = protocol.ratios(protocol.prompt_timer, reference, models, batches[0])
        writers = {"qop": models["qop"], "whole": ptq.set_mode(whole, "qop")}
        answer = protocol.ratios(answer_timer, reference, writers, batches[0]["input_ids"], 5)
        layers = quant_layers(qdq)
        before = sum(size_in_bytes(reference.get_submodule(name)) for name in layers)
        memory = sum(map(size_in_bytes, layers.values())) / before
        times = (f"{ratio:.2f}" for ratio in (*prompt.values(), *answer.values()))
        protocol.row(recipe, *times, f"{memory:.3f}")
    for setting in ("Quark fp8", "Quark int8") if arguments.quark else ():
        ratio = peers.run(arguments.quark, "speed", setting, arguments.data)
        protocol.row(setting, f"{ratio:.2f}", "", "", "", "")


if __name__ == "__main__":
    main()
