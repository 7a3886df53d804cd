"""Run ptq's Optimum exports in Optimum's own loader, and compare with the quantized model.

Optimum needs transformers 4 and ptq needs 5, so this takes two environments:

    python benchmarks/optimum_consumer.py export WORK            # with ptq's python
    other/bin/python benchmarks/optimum_consumer.py check WORK   # with Optimum's

`export` quantizes tiny random models, or those named after WORK, exports them, and stores what they
give in PyTorch. The names t5-small, whisper-tiny, smollm2 and sst2 are real models, which are
downloaded; whisper-tiny needs espeak-ng. `check` repeats the calls through Optimum, and exits 1 if
the results differ by more than flipped roundings explain.
"""

import json
import subprocess
import sys
import tempfile
import wave
from pathlib import Path

import numpy as np
import torch
import transformers as hf

SENTENCES = [
    "The weather is nice today and we are going to the park.",
    "Please close the door when you leave the room.",
    "She bought three apples and a bottle of milk.",
    "The train arrives at the station in ten minutes.",
    "I would like to read a good book this evening.",
    "The children are playing football in the garden.",
]
QUESTIONS = ["What is the capital of France?", "Name three colours of the rainbow, in order."]
REAL = {
    "t5-small": ("AutoModelForSeq2SeqLM", "google-t5/t5-small"),
    "whisper-tiny": ("AutoModelForSpeechSeq2Seq", "openai/whisper-tiny"),
    "smollm2": ("AutoModelForCausalLM", "HuggingFaceTB/SmolLM2-135M-Instruct"),
    "sst2": (
        "AutoModelForSequenceClassification",
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    ),
}
SEARCHES = {"greedy": 1, "beams": 3}
NEW_TOKENS = 24


def spoken(sentence):
    """The sentence in espeak-ng's voice, at 16 kHz."""
    with tempfile.NamedTemporaryFile(suffix=".wav") as file:
        subprocess.run(["espeak-ng", "-s140", "-ven-us", "-w", file.name, sentence], check=True)
        with wave.open(file.name) as sound:
            rate, data = sound.getframerate(), sound.readframes(sound.getnframes())
    samples = np.frombuffer(data, np.int16) / 2**15
    return np.interp(np.arange(0, len(samples), rate / 16000), np.arange(len(samples)), samples)


def real_inputs(name, source, sentences):
    """A padded batch, and the tokenizer, from the files at `source`. Both environments run this."""
    if name == "whisper-tiny":
        processor = hf.AutoProcessor.from_pretrained(source)
        sounds = list(map(spoken, sentences))
        return dict(processor(sounds, sampling_rate=16000, return_tensors="pt")), processor
    tokenizer = hf.AutoTokenizer.from_pretrained(source)
    if name == "t5-small":
        sentences = [f"translate English to German: {sentence}" for sentence in sentences]
    elif name == "smollm2":
        tokenizer.padding_side = "left"
        chats = [[{"role": "user", "content": text}] for text in (*QUESTIONS, *sentences[2:])]
        sentences = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    batch = tokenizer(sentences, padding=True, return_token_type_ids=False, return_tensors="pt")
    return dict(batch), tokenizer


def generated(model, inputs, beams):
    options = {"max_new_tokens": NEW_TOKENS, "num_beams": beams, "do_sample": False}
    return model.generate(**inputs, **options, return_dict_in_generate=True)["sequences"]


def results(model, inputs, forced):
    """What a model gives, in PyTorch or in Optimum. `forced` are the inputs of one plain call."""
    with torch.no_grad():
        outputs = model(**forced)
        name = next(
            key for key in ("logits", "start_logits", "last_hidden_state") if key in outputs
        )
        scores, mask = outputs[name], forced.get("attention_mask")
        if mask is not None and "decoder_input_ids" not in forced and scores.dim() == 3:
            scores = scores[mask.bool()]
        searches = SEARCHES if model.can_generate() else {}
        return {"scores": scores} | {k: generated(model, inputs, n) for k, n in searches.items()}


def forced_inputs(model, inputs):
    if not model.can_generate():
        return inputs
    if model.config.is_encoder_decoder:
        return inputs | {"decoder_input_ids": generated(model, inputs, 1)}
    return inputs | {"position_ids": (inputs["attention_mask"].cumsum(1) - 1).clamp(min=0)}


def export(work, names):
    sys.path.insert(0, str(Path(__file__).parents[1]))
    import ptq
    from ptq.export.optimum.tasks import task_of
    from tests.export.optimum.zoo import ZOO

    for name in names or ZOO:
        torch.manual_seed(0)
        if name in REAL:
            auto, source = REAL[name]
            model = getattr(hf, auto).from_pretrained(source, dtype=torch.float32)
            data, inputs = (real_inputs(name, source, s)[0] for s in (SENTENCES, SENTENCES[:2]))
        else:
            model, data, inputs = ZOO[name][0](), ZOO[name][1](), ZOO[name][1]()
        forced = forced_inputs(model, inputs)
        before = results(model, inputs, forced)["scores"]
        recipe = {"extends": "fp8-h100" if name in REAL else "int8", "quality": None}
        ptq.quantize(model, [forced_inputs(model, data)], recipe)
        example = {key: t for key, t in forced.items() if key != "position_ids"}
        print(f"{name}: {ptq.export_optimum(model, example, work / name)}", flush=True)
        stored = {"loader": task_of(model).loader, "inputs": inputs, "forced": forced}
        stored |= {"float": before, "results": results(model, inputs, forced)}
        torch.save(stored, work / f"{name}.pt")


def check_one(folder, stored):
    """Print how Optimum's results compare with PyTorch's, and return whether they are right."""
    import optimum.onnxruntime

    model = getattr(optimum.onnxruntime, stored["loader"]).from_pretrained(folder)
    name, inputs, expected, tokenizer = folder.name, stored["inputs"], stored["results"], None
    report = {"model": name, "loader": stored["loader"]}
    if name in REAL:
        inputs, tokenizer = real_inputs(name, folder, SENTENCES[:2])
        same = (torch.allclose(inputs[k], t, atol=1e-4) for k, t in stored["inputs"].items())
        report["same_inputs"] = all(same)
    found = results(model, inputs, stored["forced"])
    # One flipped rounding grows, but seldom to the size of quantization's own error.
    size = expected["scores"].norm()
    report["distance"] = float((found["scores"] - expected["scores"]).norm() / size)
    report["float_distance"] = float((stored["float"] - expected["scores"]).norm() / size)
    for search in SEARCHES.keys() & found.keys():
        report[f"same_{search}"] = torch.equal(found[search], expected[search])
        if tokenizer:
            start = 0 if model.config.is_encoder_decoder else inputs["input_ids"].shape[1]
            for key, ids in ((search, found[search]), (f"{search}_in_ptq", expected[search])):
                report[key] = tokenizer.batch_decode(ids[:, start:], skip_special_tokens=True)
    print(json.dumps(report, ensure_ascii=False), flush=True)
    # Without a flipped rounding the tokens must be the same. After one, they may part at a tie.
    flipped = report["distance"] > 1e-4
    tokens = all(report.get(f"same_{search}", True) for search in SEARCHES)
    close = report["distance"] <= report["float_distance"]
    return close and report.get("same_inputs", True) and (tokens or flipped)


def check(work, names):
    names = names or sorted(path.stem for path in work.glob("*.pt"))
    wrong = [name for name in names if not check_one(work / name, torch.load(work / f"{name}.pt"))]
    if wrong or not names:
        sys.exit(f"These differ: {', '.join(wrong)}" if wrong else f"{work} holds no export")


if __name__ == "__main__":
    if len(sys.argv) < 3 or sys.argv[1] not in ("export", "check"):
        sys.exit(__doc__)
    hf.logging.set_verbosity_error()
    {"export": export, "check": check}[sys.argv[1]](Path(sys.argv[2]), sys.argv[3:])
