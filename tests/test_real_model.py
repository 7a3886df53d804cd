"""The README's commands, on a pretrained model."""

from pathlib import Path

import pytest
import transformers

import ptq

TEXT = Path(__file__).parents[1] / "examples" / "sample.txt"


@pytest.mark.download
def test_distilgpt2_from_end_to_end(cli, tmp_path):
    out, onnx = tmp_path / "gpt", tmp_path / "gpt.onnx"
    data = ("--data", TEXT, "--samples", 12, "--seq-len", 48)
    summary = cli("calibrate", "--model", "distilbert/distilgpt2", *data, "--out", out, "--json")
    assert summary.code == 0, summary.err
    assert summary.json["layers_quantized"] == 24
    assert summary.json["distance"]["kl"] < 0.05
    assert cli("export", out, "--out", onnx).code == 0
    verdict = cli(
        "verify", out, "--onnx", onnx, "--data", TEXT, "--samples", 1, "--seq-len", 64, "--json"
    ).json
    assert verdict["ok"]
    assert max(r["error"] for r in verdict["layers"] if r["check"] == "lockstep") < 1e-4

    tokenizer, model = (
        transformers.AutoTokenizer.from_pretrained(out),
        ptq.set_mode(ptq.load(out), "qop"),
    )
    tokens = model.generate(
        **tokenizer("The President of the United", return_tensors="pt"), max_new_tokens=1
    )
    assert tokenizer.decode(tokens[0]).endswith("United States")
