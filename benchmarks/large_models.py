"""Streaming, resuming and several ranks, each through the command line. Linux only.

python benchmarks/large_models.py DATA [--only memory|streaming|ranks|kills|commands]
    [--earlier CHECKOUT]
"""

import argparse
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import protocol
import torch
import transformers
from safetensors.torch import save_file

import ptq

ONE_THREAD = os.environ | {"OMP_NUM_THREADS": "1"}


class Run(NamedTuple):
    seconds: float
    megabytes: float
    result: dict[str, Any]


def command(data: Path, out: Path, model: Any, samples: int, length: int, *more: str) -> list[str]:
    options = {"model": model, "data": data / "wikitext-2" / "valid.txt", "out": out}
    options |= {"samples": samples, "seq-len": length}
    flags = (f"--{key}={value}" for key, value in options.items())
    return ["-m", "ptq", "calibrate", *flags, "--no-shuffle", "--set=quality=none", "--json", *more]


def run(arguments: list[str], checkout: Path | None = None) -> Run:
    """The peak is read from the process itself: a child's rusage starts at its parent's."""
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as log:
        start, peak = time.monotonic(), 0
        with subprocess.Popen(
            [sys.executable, *arguments], stdout=out, stderr=log, env=ONE_THREAD, cwd=checkout
        ) as child:
            while child.poll() is None:
                status = Path(f"/proc/{child.pid}/status").read_text().partition("VmHWM:")[2]
                peak = max(peak, int(status.split()[0]) if status else 0)
                time.sleep(0.05)
        out.seek(0), log.seek(0)
        if child.returncode:
            raise SystemExit(log.read().decode()[-2000:])
        return Run(time.monotonic() - start, peak * 1024 / 1e6, json.load(out))


def random_llama(folder: Path, depth: int, hidden: int) -> float:
    """Written a block at a time, in bfloat16. Returns its gigabytes."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(protocol.MODEL)
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=hidden,
        intermediate_size=hidden * 11 // 4,
        num_hidden_layers=depth,
        num_attention_heads=hidden // 128,
        architectures=["LlamaForCausalLM"],
        dtype="bfloat16",
    )
    config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    with torch.device("meta"):
        shapes = {k: t.shape for k, t in transformers.LlamaForCausalLM(config).state_dict().items()}
    files = {name: "-".join(name.split(".")[:3]) + ".safetensors" for name in shapes}
    torch.manual_seed(0)
    for file in dict.fromkeys(files.values()):
        own = {name: shape for name, shape in shapes.items() if files[name] == file}
        tensors = {n: torch.randn(s) / 50 if len(s) > 1 else torch.ones(s) for n, s in own.items()}
        save_file({name: tensor.bfloat16() for name, tensor in tensors.items()}, folder / file)
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return sum(shape.numel() for shape in shapes.values()) * 2 / 1e9


def memory(data: Path, folder: Path) -> None:
    protocol.row("Hidden size", "Blocks", "Weights", "Recipe", "Peak memory")
    for hidden, depth, recipe in (
        (2048, 56, "fp8-mi300"),
        (2048, 112, "fp8-mi300"),
        (2048, 2, "int8-best"),
        (4096, 2, "fp8-mi300"),
    ):
        size = random_llama(folder / "model", depth, hidden)
        flags = "--low-memory", f"--recipe={recipe}"
        found = run(command(data, folder / "out", folder / "model", 4, 128, *flags))
        protocol.row(hidden, depth, f"{size:.1f} GB", recipe, f"{found.megabytes:.0f} MB")
        for name in ("model", "out"):
            shutil.rmtree(folder / name)


def streaming(data: Path, folder: Path) -> None:
    protocol.row("Weights", "Windows", "Seconds", "Peak memory")
    for samples, flags in ((16, []), (16, ["--low-memory"]), (160, ["--low-memory"])):
        found = run(command(data, folder / "out", protocol.MODEL, samples, 256, *flags))
        where = "streamed" if flags else "in memory"
        protocol.row(where, samples, f"{found.seconds:.0f}", f"{found.megabytes:.0f} MB")


def ranks(data: Path, folder: Path) -> None:
    protocol.row("Ranks", "Seconds", "Test KL")
    arguments = command(data, folder / "out", protocol.MODEL, 16, 256, "--recipe=int8-best")
    torchrun = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", "--nproc-per-node=2"]
    reference, test = protocol.load_model(), protocol.windows(data, "test")
    for count, launcher in enumerate(([], torchrun), 1):
        seconds = run(launcher + arguments).seconds
        kl = ptq.evaluate(ptq.load(folder / "out"), reference, test).kl
        protocol.row(count, f"{seconds:.0f}", f"{kl:.4f}")


def commands(data: Path, folder: Path, earlier: Path | None) -> None:
    """`ptq calibrate` and `ptq export`, from the start of the process to the last file."""
    protocol.row("Code", "Calibrate, seconds", "Summary's KL", "Test KL", "Export, seconds")
    reference, test = protocol.load_model(), protocol.windows(data, "test")
    for checkout in [*filter(None, [earlier]), None]:
        out = folder / ("earlier" if checkout else "out")
        first = run(command(data.resolve(), out, protocol.MODEL, 16, 256), checkout)
        second = run(["-m", "ptq", "export", str(out), f"--out={out}.onnx", "--json"], checkout)
        kls = first.result["distance"]["kl"], ptq.evaluate(ptq.load(out), reference, test).kl
        cells = f"{first.seconds:.0f}", *(f"{kl:.4f}" for kl in kls), f"{second.seconds:.0f}"
        protocol.row(checkout or "this checkout", *cells)


def kills(data: Path, folder: Path) -> None:
    """Each kill comes at a random moment after the work has begun, with a checkpoint in place."""

    def checksums() -> Any:
        ptq.load(folder / "out")  # checks the files against them
        return json.loads((folder / "out" / "ptq.json").read_text())["tensor_files"]

    def started() -> "subprocess.Popen[bytes]":
        quiet: Any = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        child = subprocess.Popen([sys.executable, *arguments], env=ONE_THREAD, **quiet)
        while child.poll() is None and not (folder / ".out.ptq-work" / "run.json").exists():
            time.sleep(0.01)
        return child

    random_llama(folder / "model", 12, 128)
    arguments = command(data, folder / "out", folder / "model", 8, 64, "--low-memory")
    child, start = started(), time.monotonic()
    child.wait()
    span, expected, generator = time.monotonic() - start, checksums(), random.Random(0)
    counts = torch.zeros(3, dtype=torch.int64)
    for _ in range(20):
        child = started()
        time.sleep(generator.uniform(0, span))
        child.kill()
        child.wait()
        intact, resumed = checksums() == expected, run(arguments).result["resumed"]
        counts += torch.tensor([intact, resumed, checksums() == expected])
    protocol.row("Kills", "Checkpoint intact", "Work left to resume", "Same tensors in the end")
    protocol.row(20, *counts.tolist())


def main() -> None:
    parts: dict[str, Any] = {part.__name__: part for part in (memory, streaming, ranks, kills)}
    parts["commands"] = lambda data, folder: commands(data, folder, arguments.earlier)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--earlier", type=Path, help="a checkout to time the commands of too")
    arguments = parser.parse_args()
    print(protocol.machine())
    for name, part in parts.items():
        if arguments.only in (None, name):
            print()
            with tempfile.TemporaryDirectory() as folder:
                part(arguments.data, Path(folder))


if __name__ == "__main__":
    main()
