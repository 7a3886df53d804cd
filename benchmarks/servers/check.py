"""Load exports of tiny models with vLLM's and SGLang's own code, and print a table of the outcomes.

python benchmarks/servers/check.py VLLM SGLANG [--packages FOLDER] [--only PATTERN]

VLLM and SGLANG are the folders that hold the packages: a site-packages, or an unpacked wheel.
Unpacked ones need these, for which `pip install --target FOLDER` will do:
blake3 cachetools cbor2 cloudpickle einops fastapi msgspec openai prometheus_client py-cpuinfo
pybase64 pyzmq

Each server reads the config, builds its own model with its own schemes and kernels for a Blackwell
GPU (for W4A8, a Hopper), and runs its `load_weights`. comparing.py then checks the weights, scales
and rotations. What is stood in for is in stand_ins.py: the GPU, compiled kernels, process groups,
and packages that are not installed. No weight is repacked for a kernel, nothing is computed, and no
socket is opened.

Exports that ptq says can be split also have to load in vLLM as the first of two GPUs. transformers
loads each export too, and runs it.

It exits with 1 if a loader gets an export wrong, if ptq or vLLM refuses one, if transformers
refuses one unannounced, or if one of the faults in planted.py is not found.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import warnings
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import planted
import torch
import transformers as hf
import zoo
from exporting import RECIPES, export_all, in_transformers

Outcomes = dict[Path, tuple[str, str]]
"""For each folder: ok, refused, wrong or unscaled cache, and why."""

_MAY_REFUSE = ("SGLang", "transformers")


def loaded_by(server: str, gpus: int, folders: list[Path], options: Any) -> Outcomes:
    """Each kind of GPU takes a process, which needs the float models too."""
    floats, outcomes = [folder for folder in folders if folder.name == "float"], Outcomes()
    for gpu, is_w4a8 in ("H100", True), ("B200", False):
        own = [f for f in folders if f not in floats and f.name.startswith("w4a8") == is_w4a8]
        if own or not (is_w4a8 or outcomes):
            outcomes |= loaded_on(gpu, server, gpus, floats + own, options)
    return outcomes


def loaded_on(gpu: str, server: str, gpus: int, folders: list[Path], options: Any) -> Outcomes:
    root, report = options.keep, options.keep / f"{server}-{gpus}-{gpu}.json"
    paths = filter(None, [getattr(options, server), options.packages])
    settings = {"PYTHONPATH": os.pathsep.join(map(str, paths)), "HF_HUB_OFFLINE": "1"}
    settings |= dict.fromkeys(("VLLM_NO_USAGE_STATS", "DO_NOT_TRACK"), "1")
    settings |= dict.fromkeys(("VLLM_HOST_IP", "SGLANG_HOST_IP"), "127.0.0.1")
    settings |= dict.fromkeys(("XDG_CACHE_HOME", "SGLANG_CACHE_DIR"), str(root / "cache"))
    script = Path(__file__).with_name("loading.py")
    command = [sys.executable, script, server, gpu, str(gpus), report]
    with report.with_suffix(".log").open("w") as log:
        streams = {"stdout": log, "stderr": log}
        subprocess.run([*command, *folders], env=os.environ | settings, check=True, **streams)
    outcomes, missing = json.loads(report.read_text())
    print(f"Stood in for, in {server}: {' '.join(missing)}", file=sys.stderr)
    return {Path(folder): tuple(outcome) for folder, outcome in outcomes.items()}


def main(options: Any) -> bool:
    root, refusals, folders = options.keep, dict[Path, str](), list[Path]()
    for name in zoo.ARCHITECTURES:
        labels = [label for label in RECIPES if re.search(options.only, f"{name}/{label}")]
        if name in zoo.NO_CACHE_SCALES:
            labels = [label for label in labels if "kv_cache" not in RECIPES[label]]
        if labels:
            refusals |= export_all(root / name / "float", labels)
            folders += [root / name / label for label in ("float", *labels)]
    if not folders:
        raise SystemExit(f"no ARCHITECTURE/RECIPE matches {options.only}")
    folders = [folder for folder in folders if folder not in refusals]
    faults = {planted.plant(f, root): f for f in planted.FAULTS if root / f.export in folders}

    def tried_in(loader: str) -> list[Path]:
        return folders + [folder for folder, fault in faults.items() if fault.loader == loader]

    split = [f for f in folders if 2 in torch.load(f.with_suffix(".pt")).get("gpus", [2])]
    found = {
        "vLLM": loaded_by("vllm", 1, tried_in("vLLM"), options),
        "vLLM on 2 GPUs": loaded_by("vllm", 2, split, options),
        "SGLang": loaded_by("sglang", 1, tried_in("SGLang"), options),
        "transformers": {
            f: in_transformers(f) for f in tried_in("transformers") if f.name != "float"
        },
    }
    caught = {fault: found[fault.loader].pop(folder) for folder, fault in faults.items()}
    print_table(found)
    print_reasons(found | {"ptq": {folder: ("refused", why) for folder, why in refusals.items()}})
    print("\nPlanted faults:\n")
    for fault, (outcome, reason) in caught.items():
        print(f"- {fault.name}: {'found' if outcome == 'wrong' else 'MISSED'} ({reason})")
    failed = any(
        outcome == "wrong" or (outcome == "refused" and loader not in _MAY_REFUSE)
        for loader, outcomes in found.items()
        for outcome, _ in outcomes.values()
    )
    return not (failed or refusals) and all(outcome == "wrong" for outcome, _ in caught.values())


def print_table(found: dict[str, Outcomes]) -> None:
    print(f"Recipes: {', '.join(RECIPES)}.\n")
    print(f"| Architecture | {' | '.join(found)} |\n|{'---|' * (len(found) + 1)}")
    for source in (folder for folder in found["vLLM"] if folder.name == "float"):
        name = re.sub("ForCausalLM|Model$", "", source.parent.name)
        row = [name.replace("ForConditionalGeneration", "*")]
        for outcomes in found.values():
            own = [f for f in outcomes if f.parent == source.parent and f != source]
            counts = Counter(outcomes[folder][0] for folder in own)
            words = ", ".join(f"{counts[outcome]} {outcome}" for outcome in sorted(counts))
            has_float = outcomes.get(source, ["ok"])[0] == "ok"
            row.append(words if has_float else "does not load the float model")
        print(f"| {' | '.join(row)} |")


def print_reasons(found: dict[str, Outcomes]) -> None:
    print("\nAll but those that are ok:\n")
    for loader, outcomes in found.items():
        places = defaultdict(list)
        for folder, outcome in outcomes.items():
            has_float = outcomes.get(folder.with_name("float"), ["ok"])[0] == "ok"
            if outcome[0] != "ok" and (has_float or folder.name == "float"):
                places[outcome].append(f"{folder.parent.name}/{folder.name}")
        for (outcome, reason), (first, *more) in places.items():
            print(
                f"- {loader}, {outcome}: {first}{f' and {len(more)} more' * bool(more)}. {reason}"
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("vllm", type=Path)
    parser.add_argument("sglang", type=Path)
    parser.add_argument("--packages", type=Path, help="A folder with packages that they import")
    parser.add_argument("--only", default="", help="A regular expression for ARCHITECTURE/RECIPE")
    parser.add_argument("--keep", type=Path, help="A folder to keep the exports and the logs in")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    os.environ["TQDM_DISABLE"] = "1"
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch:
        arguments.keep = arguments.keep or Path(scratch)
        sys.exit(not main(arguments))
