"""The peers' side of a benchmark. It runs in their own environment, and prints one JSON line."""

import copy
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import protocol
import torch
import transformers

# The settings that write a compressed-tensors folder, for exports.py.
EXPORTING = [
    *(f"llm-compressor {f}" for f in ("int4", "nvfp4", "mxfp4", "fp8", "fp8-dynamic", "int8")),
    "AutoRound int4",
]
GROUP = 64  # the int4 weights that share a scale

# Quantizes a model on some batches, and returns the function that exports it to a folder.
Quantize = Callable[[Any, list[protocol.Batch]], Callable[[str], Any]]


def run(python: Path, task: str, setting: str, data: Path) -> Any:
    return protocol.run_script(python, __file__, task, setting, data)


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


def llm_compressor(format: str) -> Quantize:
    """GPTQ with its defaults, except fp8-dynamic, for which the makers advise plain rounding."""
    from compressed_tensors.quantization import preset_name_to_scheme
    from llmcompressor import oneshot
    from llmcompressor.modifiers.gptq import GPTQModifier
    from llmcompressor.modifiers.quantization import QuantizationModifier
    from llmcompressor.modifiers.transform.smoothquant import SmoothQuantModifier
    from llmcompressor.modifiers.transform.smoothquant.utils import DEFAULT_SMOOTHQUANT_MAPPINGS

    preset = {"int4": "W4A16", "int8": "W8A8"}.get(format, format.upper().replace("-", "_"))
    scheme = preset_name_to_scheme(preset, ["Linear"]).model_dump()
    if format == "int4":
        scheme["weights"]["group_size"] = GROUP
    if format in ("fp8", "int8"):  # the protocol's: per-channel weights, static per-tensor inputs
        scheme["weights"]["strategy"] = "channel"
        scheme["input_activations"].update(
            strategy="tensor", dynamic=False, observer="static_minmax"
        )
    needs_data = format != "fp8-dynamic"
    modifier = GPTQModifier if needs_data else QuantizationModifier
    recipe = [modifier(config_groups={"group_0": scheme}, ignore=["lm_head"])]
    if format == "int8":
        # The default mappings skip down_proj, whose outliers a static scale suffers from most.
        mappings = [*DEFAULT_SMOOTHQUANT_MAPPINGS, (["re:.*down_proj"], "re:.*up_proj")]
        recipe.insert(0, SmoothQuantModifier(smoothing_strength=0.8, mappings=mappings))

    def quantize(model: Any, batches: list[protocol.Batch]) -> Any:
        loader = torch.utils.data.DataLoader(batches, batch_size=None)
        oneshot(model=model, recipe=recipe, dataset=loader if needs_data else None)
        return lambda folder: model.save_pretrained(folder, save_compressed=True)

    return quantize


def auto_round(format: str) -> Quantize:
    """Its default 200 steps for each block, of 4 windows each."""
    from auto_round import AutoRound

    def quantize(model: Any, batches: list[protocol.Batch]) -> Any:
        tuner = AutoRound(
            model,
            transformers.AutoTokenizer.from_pretrained(model.name_or_path),
            scheme={"int4": "W4A16"}[format],
            group_size=GROUP,
            sym=True,
            dataset=[batch["input_ids"] for batch in batches],
            nsamples=len(batches),
            seqlen=protocol.LENGTH,
            iters=200,
            batch_size=4,
            device_map="cpu",
            amp=False,  # float32, like every other setting
            low_cpu_mem_usage=False,  # or it moves blocks to disk and back while it is timed
        )
        tuner.quantize()
        return lambda folder: tuner.save_quantized(folder, format="llm_compressor")

    return quantize


def exporting(setting: str) -> Quantize:
    name, format = setting.split()
    return {"llm-compressor": llm_compressor, "AutoRound": auto_round}[name](format)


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
