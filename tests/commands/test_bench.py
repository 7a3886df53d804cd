from tests.commands.refusals import assert_refused


def test_a_language_model_has_prompt_and_generation_apart(cli, folders, here):
    cli("calibrate", "--model", folders.llama, "--data", folders.text, "--samples", 4, "--out", "q")
    found = cli("bench", "q", "--no-compile", "--seq-len", 20, "--json").json
    assert [(row["work"], row["batch_size"]) for row in found["timings"]] == [
        (work, size) for size in (1, 8) for work in ("prompt", "generation")
    ]
    assert all(row["speedup"] > 0 for row in found["timings"])
    assert found["kernels"] == cli("inspect", "q", "--json").json["kernels"]
    assert "QOp kernel" in cli("verify", "q").out


def test_a_failed_compilation_is_reported_beside_the_eager_times(cli, here, monkeypatch):
    cli("calibrate", "--model", "net.py:build", "--data", "x.safetensors", "--out", "q")
    monkeypatch.setattr("torch.compile", lambda *args, **kwargs: 1 / 0)
    result = cli("bench", "q", "--model", "net.py:build", "--batch-size", 3)
    assert (result.code, result.out.count("failed")) == (0, 3)
    assert "torch.compile failed" in result.err
    assert_refused(cli("bench", "q", "--model", "net.py:build", "--seq-len", 4), "input_ids")


def test_an_export_is_timed_against_the_float_export(cli, folders, here):
    data = ("--data", folders.text, "--samples", 4, "--recipe", "int8-onnxruntime-fast")
    assert (
        "100.0% of the weights"
        in cli("calibrate", "--model", folders.llama, *data, "--out", "q").out
    )
    assert "tied to lm_head" in cli("inspect", "q").out
    assert cli("export", "q", "--with-past", "--out", "m.onnx").code == 0
    found = cli("bench", "q", "--onnx", "m.onnx", "--seq-len", 20, "--json").json
    assert [(row["work"], row["batch_size"]) for row in found["timings"]] == [
        (work, size) for size in (1, 8) for work in ("prompt", "generation")
    ]
    assert found["onnx_bytes"] == (here / "m.onnx").stat().st_size
    assert all(row["speedup"] > 0 for row in found["timings"])
    assert_refused(cli("bench", "q", "--onnx", "lost.onnx"), "does not exist")
    assert "rows" in {record["check"] for record in cli("verify", "q", "--json").json["layers"]}
    cli("calibrate", "--model", folders.llama, *data, "--set", "weights.margin=1", "--out", "other")
    assert_refused(cli("bench", "other", "--onnx", "m.onnx"), "not an export of this checkpoint")
