"""Our GGUF recipes beside llama-quantize with an importance matrix, from the same windows.

python benchmarks/llama_cpp.py DATA --mix q4_k_m --converter llama.cpp/convert_hf_to_gguf.py

llama.cpp's programs have to be on the PATH. Each file is decoded by the `gguf` package, in
transformers' loader, and scored with none of ptq's code.
"""

import argparse
import gc
import subprocess
import sys
import tempfile
import time
from functools import cache
from pathlib import Path
from typing import Any

import consumer
import protocol
import torch
import transformers

import ptq
from ptq.targets.choosing import bits_of

WINDOWS = 32


def ours(arguments: Any, mix: str, file: Path) -> float:
    """Returns the CPU seconds of calibration. The model adds its own samples, as in the command."""
    model, recipe = protocol.load_model(arguments.model), protocol.as_written(f"gguf-{mix}")
    batches = protocol.windows(arguments.data, "valid", arguments.windows, arguments.model)
    start = time.process_time()
    ptq.quantize(model, batches, recipe, own_samples=len(batches) * (bits_of(recipe) < 8))
    seconds = time.process_time() - start
    ptq.export_gguf(model, file)
    return seconds


def run(*command: Any) -> None:
    subprocess.run([*map(str, command)], check=True, capture_output=True)


@cache
def prepared(
    converter: Path, name: str, text: Path, windows: int, folder: Path
) -> tuple[Path, Path]:
    """The float model as a GGUF file, and its importance matrix."""
    source = folder / "float-model"  # saved again, as the converter refuses GPT-2's stored masks
    protocol.load_model(name).save_pretrained(source)
    transformers.AutoTokenizer.from_pretrained(name).save_pretrained(source)
    floats, matrix = folder / "f16.gguf", folder / "imatrix.gguf"
    run(sys.executable, converter, source, "--outtype", "f16", "--outfile", floats)
    sizes = "-c", protocol.LENGTH, "-b", protocol.LENGTH, "--chunks", windows
    run("llama-imatrix", "-m", floats, "-f", text, *sizes, "-t", 1, "--no-ppl", "-o", matrix)
    return floats, matrix


def theirs(arguments: Any, mix: str, file: Path) -> None:
    text = arguments.data / "wikitext-2" / "valid.txt"
    source = arguments.converter, arguments.model, text, arguments.windows
    floats, matrix = prepared(*source, file.parent)
    run("llama-quantize", "--imatrix", matrix, floats, file, mix, 1)


def scores(arguments: Any, file: Path, float_cache: Path) -> list[float]:
    texts = protocol.test_texts(arguments.data, arguments.test_windows, arguments.model)
    paths = consumer.float_outputs(arguments.model, [b for t in texts for b in t], float_cache)
    gc.collect()
    options = {"gguf_file": file.name, "dtype": torch.float32}
    model = transformers.AutoModelForCausalLM.from_pretrained(file.parent, **options).eval()
    return protocol.scores(model, texts, map(torch.load, paths))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("data", type=Path)
    add("--model", default=protocol.MODEL, metavar="ID")
    add("--mix", nargs="+", default=["q4_0", "iq4_nl", "q4_k_m"], metavar="NAME")
    add("--converter", type=Path, help="convert_hf_to_gguf.py. Without it, only ours are made")
    add("--only", choices=["ptq", "llama.cpp"])
    add("--windows", type=int, default=WINDOWS)
    add("--test-windows", type=int, default=protocol.WINDOWS)
    add("--keep", type=Path, metavar="FOLDER", help="leave the files here")
    add("--cache", type=Path, metavar="FOLDER", help="keep float's outputs here for later runs")
    arguments = parser.parse_args()
    makers = {"ptq": ours} | ({"llama.cpp": theirs} if arguments.converter else {})
    print(protocol.machine(), end="\n\n")
    protocol.row("Model", "Mix", "By", "Bytes", *protocol.SCORES, "CPU seconds")
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        folder = arguments.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        for mix in arguments.mix:
            for maker in (name for name in makers if arguments.only in (None, name)):
                seconds = makers[maker](arguments, mix, file := folder / f"{mix}-{maker}.gguf")
                found = scores(arguments, file, arguments.cache or Path(scratch, "float"))
                figures = map(format, found, protocol.SCORES.values())
                cells = Path(arguments.model).name, mix, maker, f"{file.stat().st_size:,}"
                protocol.row(*cells, *figures, "" if seconds is None else f"{seconds:.0f}")


if __name__ == "__main__":
    main()
