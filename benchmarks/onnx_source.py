"""A sentence encoder from its float ONNX file, beside ONNX Runtime's own quantizers.

python benchmarks/onnx_source.py DATA

Each file is run by ONNX Runtime alone, on one thread. The cosine is between mean-pooled embeddings
and float's, on the first 128 sentences of sst2/dev.tsv. The speed is for one text of 128 tokens.
"""

import argparse
import csv
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime
import protocol
from huggingface_hub import hf_hub_download
from onnxruntime.quantization import quantize_dynamic
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from transformers import AutoTokenizer

MODEL = "Xenova/all-MiniLM-L6-v2"
SENTENCES, TOKENS, ROUNDS = 128, 128, 200


def ours(data: Path, bits: int, file: Path) -> None:
    checkpoint, text = file.with_suffix(""), data / "sst2" / "calibration.tsv"
    options = f"--target onnxruntime --bits {bits} --model {MODEL}".split()
    for command in (
        ["calibrate", *options, "--data", text, "--out", checkpoint],
        ["export", checkpoint, "--out", file],
    ):
        subprocess.run([sys.executable, "-m", "ptq", *command], check=True, capture_output=True)


def in_four_bits(source: Path, file: Path) -> None:
    quantizer = MatMulNBitsQuantizer(str(source), block_size=64, is_symmetric=True)
    quantizer.process()
    quantizer.model.save_model_to_file(str(file))


def session_of(file: Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(file, options)


def embeddings(session: onnxruntime.InferenceSession, texts: list[dict]) -> np.ndarray:
    pooled = np.stack([session.run(None, text)[0][0].mean(axis=0) for text in texts])
    return pooled / np.linalg.norm(pooled, axis=1, keepdims=True)


def seconds(sessions: dict[str, onnxruntime.InferenceSession], text: dict) -> dict[str, float]:
    """The sessions take turns, so a change in load affects all alike."""
    times: dict[str, list[float]] = {name: [] for name in sessions}
    for _ in range(ROUNDS):
        for name, session in sessions.items():
            start = time.process_time()
            session.run(None, text)
            times[name].append(time.process_time() - start)
    return {name: statistics.median(each) for name, each in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument(
        "--keep", type=Path, metavar="FOLDER", help="keep the files, and reuse them"
    )
    arguments = parser.parse_args()
    source = Path(hf_hub_download(MODEL, "onnx/model.onnx"))
    makers = {
        "ptq": lambda file: ours(arguments.data, 8, file),
        "quantize_dynamic": lambda f: quantize_dynamic(
            source, f, per_channel=True, reduce_range=True
        ),
        "ptq --bits 4": lambda file: ours(arguments.data, 4, file),
        "MatMulNBitsQuantizer": lambda file: in_four_bits(source, file),
    }
    with (arguments.data / "sst2" / "dev.tsv").open(encoding="utf-8") as table:
        sentences = [row["sentence"] for row in csv.DictReader(table, delimiter="\t")][:SENTENCES]
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    texts = [dict(tokenizer(sentence, return_tensors="np")) for sentence in sentences]
    long = dict(
        tokenizer(" ".join(sentences), max_length=TOKENS, truncation=True, return_tensors="np")
    )
    with tempfile.TemporaryDirectory() as scratch:
        files = {"float": source}
        for number, (name, make) in enumerate(makers.items()):
            files[name] = (arguments.keep or Path(scratch)) / f"{number}.onnx"
            if not files[name].exists():
                make(files[name])
        sessions = {name: session_of(file) for name, file in files.items()}
        expected, times = embeddings(sessions["float"], texts), seconds(sessions, long)
        print(protocol.machine(), end="\n\n")
        protocol.row("By", "Cosine", "MB", "Speed over float")
        for name in makers:
            cosine = (embeddings(sessions[name], texts) * expected).sum(axis=1).mean()
            size, speed = files[name].stat().st_size / 1e6, times["float"] / times[name]
            protocol.row(name, f"{cosine:.4f}", f"{size:.1f}", f"{speed:.2f}")


if __name__ == "__main__":
    main()
