"""A Piper voice in float and quantized: its size, and how well Whisper understands its speech.

python benchmarks/voice.py DATA

It needs `piper-tts`, to turn text into phonemes. The voice is calibrated with its usual noise, and
speaks other sentences without any, so that both files give the same speech in every run.
"""

import argparse
import csv
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jiwer
import numpy as np
import onnxruntime
import protocol
import soxr
import torch
import transformers
from huggingface_hub import hf_hub_download
from piper import PiperVoice

VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
LISTENER = "openai/whisper-base"
USUAL, QUIET = [0.667, 1, 0.8], [0, 1, 0]  # the noise, the length, and the durations' noise
TO_CALIBRATE, TO_SPEAK = 16, 40


def sentences(table: Path, count: int) -> list[str]:
    with table.open(encoding="utf-8") as file:
        texts = (row["sentence"] for row in csv.DictReader(file, delimiter="\t"))
        return [text for text in texts if 6 <= len(text.split()) <= 12][:count]


def inputs(voice: PiperVoice, text: str, scales: list[float]) -> dict[str, np.ndarray]:
    ids = voice.phonemes_to_ids([sound for part in voice.phonemize(text) for sound in part])
    arrays = {"input": np.array([ids]), "input_lengths": np.array([len(ids)])}
    return arrays | {"scales": np.array(scales, np.float32)}


def quantized(voice: PiperVoice, source: Path, texts: list[str], folder: Path) -> Path:
    (data := folder / "data").mkdir()
    for number, text in enumerate(texts):
        np.savez(data / f"{number}.npz", **inputs(voice, text, USUAL))
    options = "--target", "onnxruntime", "--set", "quality=none", "--out", folder / "q"
    for command in (
        ("calibrate", "--model", source, "--data", data, *options),
        ("export", folder / "q", "--out", folder / "q.onnx"),
    ):
        subprocess.run([sys.executable, "-m", "ptq", *command], check=True, capture_output=True)
    return folder / "q.onnx"


def spoken(voice: PiperVoice, file: Path, texts: list[str]) -> tuple[list[np.ndarray], float]:
    """Each text at 16 kHz, and the CPU seconds that all took."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session, start = onnxruntime.InferenceSession(file, options), time.process_time()
    sounds = [session.run(None, inputs(voice, text, QUIET))[0].flatten() for text in texts]
    seconds = time.process_time() - start
    return [soxr.resample(sound, voice.config.sample_rate, 16000) for sound in sounds], seconds


def word_error_rate(sounds: list[np.ndarray], texts: list[str]) -> float:
    processor = transformers.AutoProcessor.from_pretrained(LISTENER)
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(LISTENER, dtype=torch.float32)
    features = processor(sounds, sampling_rate=16000, return_tensors="pt").input_features
    ids = [row for some in features.split(8) for row in model.generate(some, language="en")]
    heard = processor.batch_decode(ids, skip_special_tokens=True)
    plain = processor.tokenizer.normalize
    return jiwer.wer([*map(plain, texts)], [*map(plain, heard)])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    tables = parser.parse_args().data / "sst2"
    source, config = (Path(hf_hub_download(VOICE[0], VOICE[1] + end)) for end in ("", ".json"))
    voice, texts = PiperVoice.load(source, config), sentences(tables / "dev.tsv", TO_SPEAK)
    print(protocol.machine(), end="\n\n")
    protocol.row("Voice", "MB", "Word error rate", "CPU seconds")
    with tempfile.TemporaryDirectory() as scratch:
        calibration = sentences(tables / "calibration.tsv", TO_CALIBRATE)
        files = {"float": source, "ptq": quantized(voice, source, calibration, Path(scratch))}
        for name, file in files.items():
            (sounds, seconds), size = spoken(voice, file, texts), file.stat().st_size / 1e6
            protocol.row(
                name, f"{size:.1f}", f"{word_error_rate(sounds, texts):.1%}", f"{seconds:.1f}"
            )


if __name__ == "__main__":
    main()
