"""Load exports of tiny models with vLLM's and SGLang's own code, and print a table of the outcomes.

python benchmarks/servers/check.py VLLM SGLANG [--packages FOLDER] [--only PATTERN]

VLLM and SGLANG are the folders that hold the packages: a site-packages, or an unpacked wheel.
Unpacked ones need these, for which `pip install --target FOLDER` will do:
blake3 cachetools cbor2 cloudpickle einops fastapi msgspec openai prometheus_client py-cpuinfo
pybase64 pyzmq

Each server reads the config, builds its own model with its own schemes and kernels for a Blackwell
GPU, and runs its `load_weights`. comparing.py then checks the weights, scales and rotations. What
is stood in for is in stand_ins.py: the GPU, compiled kernels, process groups, and packages that are
not installed. No weight is repacked for a kernel, nothing is computed, and no socket is opened.

The last column is of the exports that ptq says can be split, loaded as the first of two GPUs.
It exits with 1 if a server loads an export wrongly, or vLLM refuses one.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import warnings
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
import transformers as hf
import zoo

import ptq
from ptq.calibrate.serving import gpu_counts
from ptq.layers import parts_of, quant_embeddings, quant_layers
from ptq.layers.embedding import table_of
from ptq.models.kv_cache import cache_scales
from ptq.recipe.reading import builtin_recipes
from ptq.recipe.settings import merge

_PER_TOKEN = {"granularity": "token", "scaling": "dynamic"}
RECIPES: dict[str, dict[str, Any]] = {
    **{n: {"extends": n} for n in builtin_recipes() if ptq.Recipe.load(n).server == "vllm"},
    "rotated": {"extends": "mxfp4", "inputs": {"rotation": 32}},
    "mixed": {
        "extends": "fp8-vllm",
        "overrides": [{"match": r"re:.*(att(n|ention)\..*)", "inputs": _PER_TOKEN}],
    },
    "excluded": {"extends": "fp8-vllm", "exclude": r"re:.*(o_proj|Wo|dense|fc1|gate_(up_)?proj)"},
    "zero points": {"extends": "int4", "weights": {"zero_point": True}},
    "head": {"extends": "int4", "quantize_head": True},
    "embeddings": {"extends": "int4", "quantize_head": True, "embeddings": "int8"},
    "cache": {"extends": "fp8-vllm-dynamic", "kv_cache": True},
    "cache alone": {"extends": "fp8-vllm-dynamic", "kv_cache": True, "exclude": "*"},
}
# These choose values, and change nothing of what a server has to find.
QUICKLY = {"weights": {"rounding": "nearest"}, "smoothing": {"alpha": "none"}}
QUICKLY |= {"block_tuning_steps": 0, "quality": None}


def meant_by(model: Any) -> dict[str, Any]:
    """What the checkpoint holds, taken from the model and not from the exporter."""
    layers = {}
    for name, layer in quant_layers(model).items():
        parts, spec = parts_of(layer), layer.record.inputs
        form, scale = parts.inputs.scheme.format, parts.inputs.scale or parts.inputs.global_scale
        strategy = "tensor_group" if parts.inputs.global_scale else spec.group_size and "group"
        kind = f"{'int' if form.is_integer else 'float'}{form.bits}"
        scheme = kind, strategy or spec.granularity, spec.group_size
        inputs = {"input scheme": scheme if parts.inputs.rounds else None}
        inputs |= {"rotation": spec.rotation, "input scale": scale and scale.item()}
        bias = None if parts.bias is None else parts.bias.detach().float()
        layers[name] = {"weight": parts.weight.dequantize(), "bias": bias, "inputs": inputs}
    for name, embedding in quant_embeddings(model).items():
        layers[name] = {"weight": table_of(embedding)[0].dequantize(), "bias": None, "inputs": {}}
    caches = [
        {key: scale.item() for key, scale in scales.tensors().items()}
        for scales in cache_scales(model).values()
    ]
    return {"layers": layers, "caches": caches, "gpus": gpu_counts(model)}


def export_all(name: str, root: Path, only: str) -> dict[str, str]:
    """Write the float model and its exports. Returns ptq's refusals, by folder."""
    torch.manual_seed(0)
    model, source, refusals = zoo.build(name).bfloat16(), root / name / "float", {}
    zoo.publish(model, source)
    torch.save({"layers": {}, "caches": []}, source.with_suffix(".pt"))
    for label, recipe in RECIPES.items():
        if re.search(only, str(out := root / name / label)):
            model = type(model).from_pretrained(source, dtype=torch.float32)
            try:
                ptq.quantize(model, [zoo.batch_for(model)], merge(recipe, QUICKLY))
                ptq.export_compressed_tensors(model, out, overwrite=True)
                torch.save(meant_by(model), out.with_suffix(".pt"))
            except ptq.PtqError as error:
                refusals[str(out)] = str(error)[:400]
    return refusals


def loaded_by(server: str, gpus: int, folders: list[str], options: Any) -> dict[str, Any]:
    root, report = options.keep, options.keep / f"{server}-{gpus}.json"
    paths = filter(None, [getattr(options, server), options.packages])
    settings = {"PYTHONPATH": os.pathsep.join(map(str, paths)), "HF_HUB_OFFLINE": "1"}
    settings |= dict.fromkeys(("VLLM_NO_USAGE_STATS", "DO_NOT_TRACK"), "1")
    settings |= dict.fromkeys(("VLLM_HOST_IP", "SGLANG_HOST_IP"), "127.0.0.1")
    settings |= dict.fromkeys(("XDG_CACHE_HOME", "SGLANG_CACHE_DIR"), str(root / "cache"))
    command = [sys.executable, Path(__file__).with_name("loading.py"), server, str(gpus), report]
    with report.with_suffix(".log").open("w") as log:
        streams = {"stdout": log, "stderr": log}
        subprocess.run([*command, *folders], env=os.environ | settings, check=True, **streams)
    outcomes, missing = json.loads(report.read_text())
    print(f"Stood in for, in {server}: {' '.join(missing)}", file=sys.stderr)
    return outcomes


def main(options: Any) -> bool:
    root, refusals = options.keep, {}
    names = [
        name
        for name in zoo.ARCHITECTURES
        if any(re.search(options.only, str(root / name / label)) for label in RECIPES)
    ]
    for name in names:
        refusals |= export_all(name, root, options.only)
    cells = [(n, label, str(root / n / label)) for n in names for label in ("float", *RECIPES)]
    cells = [cell for cell in cells if cell[1] == "float" or re.search(options.only, cell[2])]
    folders = [folder for *_, folder in cells if folder not in refusals]
    found = {server: loaded_by(server, 1, folders, options) for server in ("vllm", "sglang")}
    claimed = [f for f in folders if 2 in torch.load(f"{f}.pt").get("gpus", [2])]
    found["vllm on 2"] = loaded_by("vllm", 2, claimed, options)

    print(f"Recipes: {', '.join(RECIPES)}.\n")
    print("| Architecture | Exports | vLLM | SGLang | vLLM on 2 GPUs |\n|---|---|---|---|---|")
    reasons, passed = defaultdict(list), True
    for name in names:
        own = {label: f for n, label, f in cells if n == name and label != "float" and f in folders}
        row = [
            re.sub("ForCausalLM|Model$", "", name).replace("ForConditionalGeneration", "*"),
            str(len(own)),
        ]
        for server, outcomes in found.items():
            if (source := outcomes[str(root / name / "float")])[0] != "ok":
                row.append("does not load the float model")
                reasons[server, source[1]].append(f"{name}/float")
                continue
            by_outcome = defaultdict(list)
            for label, folder in (pair for pair in own.items() if pair[1] in outcomes):
                outcome, reason = outcomes[folder]
                by_outcome[outcome].append(label)
                reasons[server, reason].append(f"{name}/{label}")
                passed &= outcome != "wrong" and (outcome != "refused" or server == "sglang")
            words = [f"{len(by_outcome.pop('ok', []))} ok"]
            words += [f"{outcome}: {', '.join(labels)}" for outcome, labels in by_outcome.items()]
            row.append("; ".join(words))
        print(f"| {' | '.join(row)} |")
    for folder, reason in refusals.items():
        reasons["ptq", reason].append(str(Path(folder).relative_to(root)))
    print()
    for (who, reason), places in reasons.items():
        if reason:
            print(f"- {who}, {places[0]} and {len(places) - 1} more: {reason}")
    return passed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("vllm", type=Path)
    parser.add_argument("sglang", type=Path)
    parser.add_argument("--packages", type=Path, help="A folder with packages that they import")
    parser.add_argument("--only", default="", help="A regular expression for ARCHITECTURE/RECIPE")
    parser.add_argument("--keep", type=Path, help="A folder to keep the exports and the logs in")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch:
        arguments.keep = arguments.keep or Path(scratch)
        sys.exit(not main(arguments))
