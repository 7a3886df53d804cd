"""What FP8 attention adds to fp8-mi300's KL, at the protocol's 256 tokens and at 2,048.

python benchmarks/attention.py DATA
"""

import sys
from pathlib import Path

import protocol
import torch

import ptq
from ptq.execution.patching import twin_of
from ptq.layers.attention import quant_attentions, remove_attention

LONG, LONG_WINDOWS = 2048, 4


def main(data: Path) -> None:
    reference = protocol.load_model()
    recipe = protocol.as_written("fp8-mi300", "attention=e4m3fnuz")
    centred = ptq.quantize(protocol.load_model(), protocol.windows(data, "valid"), recipe)
    # The layers are calibrated on the float model, so they are the same without attention.
    models = {"float": twin_of(centred), "centred": centred, "not centred": twin_of(centred)}
    remove_attention(models["float"])
    for attention in quant_attentions(models["not centred"]).values():
        attention.q_mean = attention.k_mean = None

    windows = protocol.windows(data, "test", LONG_WINDOWS * LONG // protocol.LENGTH)
    ids = torch.cat([window["input_ids"] for window in windows], dim=1)
    long = [{"input_ids": each} for each in ids.split(LONG, dim=1)]
    protocol.row("Tokens", "Windows", *(f"KL, attention {name}" for name in models))
    for tests in (windows[: protocol.WINDOWS], long):
        totals = dict.fromkeys(models, 0.0)
        for batch in tests:
            expected = protocol.log_probabilities(reference, batch)
            for name, model in models.items():
                found = protocol.log_probabilities(model, batch)
                totals[name] += protocol.compare(expected, found, batch)[0].item()
        figures = (f"{total / len(tests):.4f}" for total in totals.values())
        protocol.row(tests[0]["input_ids"].shape[1], len(tests), *figures)


if __name__ == "__main__":
    with torch.no_grad():
        main(Path(sys.argv[1]))
