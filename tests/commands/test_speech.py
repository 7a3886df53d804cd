"""Speech models, on speech from espeak-ng."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
import soundfile
import soxr
import torch
import transformers as hf

import ptq
from ptq.data import speech
from ptq.data.samples import read_samples
from ptq.data.sampling import DataOptions
from tests import models
from tests.test_architectures import ARCHITECTURES, build

pytestmark = [
    pytest.mark.usefixtures("here"),
    pytest.mark.skipif(not shutil.which("espeak-ng"), reason="needs espeak-ng"),
]

SAID = ["kab lod", "mig nut pel", "ros kad", "mif nur", "lob pet kas", "rot mil"]
RATE = 4000


@pytest.fixture
def clips():
    Path("clips").mkdir()
    for index, words in enumerate(SAID):
        subprocess.run(["espeak-ng", "-w", f"clips/{index}.wav", words], check=True)
    rows = "".join(f"{index}.wav,{words}\n" for index, words in enumerate(SAID))
    Path("clips/metadata.csv").write_text("file_name,transcription\n" + rows)


def whisper():
    config = ARCHITECTURES["WhisperForConditionalGeneration"] | {"max_source_positions": 25}
    config |= {"max_target_positions": 16, "begin_suppress_tokens": None}
    model = hf.WhisperForConditionalGeneration(hf.WhisperConfig(**config)).eval()
    extractor = hf.WhisperFeatureExtractor(8, RATE, hop_length=160, chunk_length=2, n_fft=200)
    return model, hf.WhisperProcessor(extractor, models.tokenizer())


def wav2vec2():
    letters = ["<pad>", "<unk>", "<s>", "</s>", "|", *"abcdefghijklmnopqrstuvwxyz"]
    Path("letters.json").write_text(json.dumps({letter: i for i, letter in enumerate(letters)}))
    config = build("Wav2Vec2ForCTC").config
    config.vocab_size = len(letters)
    parts = hf.Wav2Vec2FeatureExtractor(sampling_rate=RATE), hf.Wav2Vec2CTCTokenizer("letters.json")
    return hf.Wav2Vec2ForCTC(config).eval(), hf.Wav2Vec2Processor(*parts)


def samples_of(model, processor):
    return read_samples(model, lambda: processor, DataOptions("clips", shuffle=False), 9)


def features(processor, path):
    wave, rate = soundfile.read(path, dtype="float32")
    return processor(audio=soxr.resample(wave, rate, RATE), sampling_rate=RATE, return_tensors="pt")


@pytest.mark.parametrize("where", ["metadata", "beside"])
def test_the_decoder_reads_the_datas_transcript(clips, where):
    if where == "beside":
        Path("clips/metadata.csv").unlink()
        for index, words in enumerate(SAID):
            Path(f"clips/{index}.txt").write_text(words + "\n")
    model, processor = whisper()
    found = [item["decoder_input_ids"].tolist() for item in samples_of(model, processor).items]
    start = model.config.decoder_start_token_id
    assert found == [[start, *processor.tokenizer.encode(words)] for words in SAID]


def test_without_transcripts_the_decoder_reads_its_own(clips):
    Path("clips/metadata.csv").unlink()
    model, processor = whisper()
    written = model.generate(**features(processor, "clips/0.wav"), max_new_tokens=11)[0].tolist()
    found = samples_of(model, processor).items[0]["decoder_input_ids"].tolist()
    assert len(found) > 2
    assert found[1:] == written[: len(found) - 1]


def test_the_word_error_rate_ignores_case_and_punctuation(clips, monkeypatch):
    heard = iter(["Kab, lod.", "mig pel", "ros kad kad", "mif nus", *SAID[4:]])
    monkeypatch.setattr(speech, "transcript", lambda *_: next(heard))
    model, processor = wav2vec2()
    assert speech.word_error_rate(model, samples_of(model, processor)) == pytest.approx(3 / 14)


@pytest.mark.parametrize("make", [whisper, wav2vec2])
def test_the_checkpoint_transcribes_alone(clips, cli, make):
    for part in make():
        part.save_pretrained("model")
    result = cli("calibrate", "--model", "model", "--data", "clips", "--out", "q", "--json")
    assert result.json["fed"]["columns"] == ["file_name", "transcription"], result.err
    found = cli("eval", "q", "--data", "clips", "--samples", 2, "--json").json
    assert min(found["word_error_rate"], found["float_word_error_rate"]) > 0.5  # random weights
    assert "Word error rate" in cli("eval", "q", "--data", "clips", "--samples", 1).out

    shutil.rmtree("model")
    model, processor = ptq.load("q"), hf.AutoProcessor.from_pretrained("q")
    with torch.no_grad():
        inputs = features(processor, "clips/0.wav")
        ids = model.generate(**inputs) if make is whisper else model(**inputs).logits.argmax(-1)
    assert processor.batch_decode(ids)[0]
