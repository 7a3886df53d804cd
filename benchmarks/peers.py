"""The peers' side of a benchmark. It runs in their own environment, and prints one JSON line."""

import copy
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import protocol
import torch


def run(python: Path, task: str, setting: str, data: Path) -> Any:
    command = [python, __file__, task, setting, data]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise SystemExit(f"{setting} failed in {python}:\n{done.stderr[-2000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def modelopt(format: str, alpha: str = "") -> Any:
    import modelopt.torch.quantization as mtq

    config = copy.deepcopy(mtq.FP8_DEFAULT_CFG if format == "fp8" else mtq.INT8_SMOOTHQUANT_CFG)
    for entry in config["quant_cfg"]:
        if entry["quantizer_name"] == "*weight_quantizer":
            entry["cfg"]["axis"] = 0
    if alpha:
        config["algorithm"] = {"method": "smoothquant", "alpha": float(alpha)}

    def quantize(model: Any, batches: list[protocol.Batch]) -> Any:
        return mtq.quantize(
            model, config, lambda m: [m(**b, use_cache=False).loss for b in batches]
        )

    return quantize


def quark(format: str) -> Any:
    import quark.torch.quantization as q
    from quark.torch import ModelQuantizer

    if format == "fp8":
        weight, inputs = q.FP8E4M3PerChannelSpec(ch_axis=0), q.FP8E4M3PerTensorSpec()
    else:
        weight, inputs = q.Int8PerChannelSpec(ch_axis=0, symmetric=True), q.Int8PerTensorSpec()
    layer = q.QLayerConfig(
        weight=weight.to_quantization_spec(), input_tensors=inputs.to_quantization_spec()
    )
    quantizer = ModelQuantizer(q.QConfig(global_quant_config=layer, exclude=["lm_head"]))

    def quantize(model: Any, batches: list[protocol.Batch]) -> Any:
        loader = torch.utils.data.DataLoader(batches, batch_size=None)
        # Frozen, its weights are rounded once and held in float32: its fastest forward.
        return quantizer.freeze(quantizer.quantize_model(model, loader))

    return quantize


def main(task: str, setting: str, data: str) -> Any:
    name, *options = setting.split()
    quantize = {"ModelOpt": modelopt, "Quark": quark}[name](*options)
    if task == "accuracy":
        return protocol.accuracy(quantize, Path(data))
    reference, batches = protocol.load_model(), protocol.windows(Path(data), "valid", 1)
    model = quantize(copy.deepcopy(reference), batches)
    return protocol.ratios(protocol.prompt_timer, reference, {"peer": model}, batches[0])["peer"]


if __name__ == "__main__":
    with torch.no_grad():
        print(json.dumps(main(*sys.argv[1:])))
