"""ptq replaces only what ptq wrote, and what it writes holds nothing private."""

import json
import random
import shutil
from pathlib import Path

import onnx
import pytest
import torch

import ptq
from ptq import outputs
from ptq.export.onnx import writing as onnx_writing
from tests import models, tiny_diffusers
from tests.commands.refusals import assert_refused

HOME = Path("home-of-ada")
MODEL, TABLE = HOME / "runs/final", HOME / "patients.jsonl"
DATA = ("--data", TABLE, "--samples", 4, "--seq-len", 16)
CALIBRATE = ("calibrate", "--model", MODEL, *DATA, "--recipe", "fp8-comfyui")
SAMPLE = "kab kad kaf kag"  # each row starts with it
PRIVATE = ("home-of-ada", "patients", "diagnosis_notes", "MARKED", SAMPLE)
COMMANDS = {
    "q2": CALIBRATE,
    "tuned": ("tune", "--model", MODEL, *DATA, "--max-kl", 1, "--held-out", 4),
    "trained": ("finetune", "q", *DATA, "--train-steps", 1),
    "imported": ("import", "source", "--model", MODEL, "--data", TABLE),
    "vllm": ("export", "v", "--format", "compressed-tensors"),
    "amd": ("export", "q", "--format", "quant-params"),
    "optimum": ("export", "q", "--format", "optimum"),
    "m.onnx": ("export", "q", *DATA, "--shape", "input_ids=1,8"),
    "m.safetensors": ("export", "q", "--format", "comfyui"),
    "page.html": ("report", "q", *DATA),
}
STRAYS = ["token.json", "tokens.json", "tokenized.json", "customers.model", "vocab_2024.json"]
STRAYS += [
    "vocab.txt",
    "LICENSE_KEY.txt",
    "chat_template_notes.txt",
    "data.spm",
    "preprocessing_.py",
]
USERS_FILES = [
    "README.md",
    "model-card.md",
    "model.safetensors.bak",
    "model-evals/a.json",
    ".git/HEAD",
]
USERS_FILES += [
    "config.json.orig",
    "ptq.json.old",
    "onnx/model.onnx",
    "notes/deep/er.txt",
    "LICENSE.md",
]


def contents(folder="."):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def leaks(place):
    files = [place] if place.is_file() else contents(place)
    marks = (*PRIVATE, str(Path.cwd()), str(Path(ptq.__file__).parent))
    return [(str(f), mark) for f in files for mark in marks if mark.encode() in f.read_bytes()]


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture(autouse=True)
def planted(tmp_path, monkeypatch):
    """A model in its owner's folder, among private files, with local paths in its configs."""
    monkeypatch.chdir(tmp_path)
    models.llama(num_hidden_layers=1).save_pretrained(MODEL)
    models.tokenizer().save_pretrained(MODEL)
    for name in STRAYS:
        (MODEL / name).write_text('{"secret": "MARKED"}')
    (MODEL / "LICENSE").write_text("free to use")
    edit(MODEL / "config.json", train_file=TABLE.name, trained_on=str(HOME.absolute()))
    edit(
        MODEL / "config.json",
        train_data=TABLE.name,
        output_dir=f"{HOME}/gone",
        mix={f"/mnt/{HOME}": 1},
    )
    edit(MODEL / "config.json", command=f"train.py --in /home/{HOME}/a", uri=f"file:///{HOME}")
    edit(MODEL / "tokenizer_config.json", name_or_path=str(MODEL), cache_dir="/gone/home-of-ada")
    rows = ({"text": f"{SAMPLE} {text}", "diagnosis_notes": text} for text in models.sentences(40))
    TABLE.write_text("\n".join(map(json.dumps, rows)))


@pytest.fixture
def checkpoints(cli):
    assert cli(*CALIBRATE, "--out", "q").code == 0


@pytest.mark.parametrize("name", COMMANDS)
def test_nothing_is_lost_and_nothing_leaks(cli, checkpoints, name):
    if name == "vllm":
        assert cli(*CALIBRATE, "--recipe", "fp8-vllm-dynamic", "--out", "v").code == 0
    if name == "imported":
        assert cli(*COMMANDS["amd"], "--out", "source").code == 0
    out, generator = Path("public", name), random.Random(name)
    command, is_file = (*COMMANDS[name], "--out", out), bool(out.suffix)

    theirs = out if is_file else out / "config.json"
    theirs.parent.mkdir(parents=True)
    theirs.write_text("another tool's")
    written = {"onnx/model.onnx"} if name == "optimum" else set()
    for each in set(generator.sample(USERS_FILES, 6)) - written:
        (theirs.parent / each).parent.mkdir(parents=True, exist_ok=True)
        (theirs.parent / each).write_bytes(generator.randbytes(20))
    (theirs.parent / "empty").mkdir()
    (theirs.parent / "link").symlink_to("nowhere")
    before = contents()
    refused = cli(*command)
    assert_refused(refused, "--overwrite")
    assert "Loading" not in refused.err and contents() == before

    del before[theirs]
    for flags in (["--overwrite"], []):
        result = cli(*command, *flags)
        assert result.code == 0, result.err
        assert before.items() <= contents().items()
        assert (theirs.parent / "empty").is_dir() and (theirs.parent / "link").is_symlink()
        assert leaks(out) == []
    if not is_file:
        assert (out / "LICENSE").read_text() == "free to use"

    with theirs.open("ab") as file:  # now it is no longer what ptq wrote
        file.write(b" ")
    assert_refused(cli(*command), "--overwrite")


def test_a_float_graph_is_not_lost_to_an_optimum_folder(cli, checkpoints):
    (theirs := Path("public/onnx/model.onnx")).parent.mkdir(parents=True)
    theirs.write_text("another tool's")
    assert_refused(cli(*COMMANDS["optimum"], "--out", "public"), "--overwrite")
    assert theirs.read_text() == "another tool's"


def test_the_functions_keep_the_same_rule(checkpoints):
    model = ptq.load("q")
    for path, write in (
        (Path("a/config.json"), lambda **k: ptq.save(model, "a", **k)),
        (Path("b/config.json"), lambda **k: ptq.export_quant_params(model, "b", **k)),
        (Path("c/m.safetensors"), lambda **k: ptq.export_comfyui(model, "c/m.safetensors", **k)),
        (Path("d/r.html"), lambda **k: ptq.write_report(model, "d/r.html", **k)),
    ):
        path.parent.mkdir()
        path.write_text("mine")
        with pytest.raises(ptq.PtqError, match="overwrite=True"):
            write()
        assert path.read_text() == "mine"
        write(overwrite=True)
        write()
        assert path.read_bytes() != b"mine" and leaks(path.parent) == []


def test_an_input_is_not_replaced_even_on_request(cli, checkpoints):
    Path("q/mend.yaml").write_text("extends: recipe.yaml\n")
    before = contents()
    for command in (
        (*CALIBRATE, "--out", MODEL),
        (*CALIBRATE, "--recipe", "q/mend.yaml", "--out", "q"),
        (*COMMANDS["amd"], "--out", "q"),
        (*COMMANDS["amd"], "--out", MODEL),
        (*COMMANDS["m.safetensors"], "--out", MODEL / "model.safetensors"),
    ):
        assert_refused(cli(*command, "--overwrite"), "one of the inputs")
    assert contents() == before


def test_nor_is_the_checkpoint_that_a_custom_model_was_loaded_from():
    ptq.save(ptq.quantize(models.mlp(), models.mlp_batches(1)), "q")
    with pytest.raises(ptq.PtqError, match="one of the inputs"):
        ptq.export_quant_params(ptq.load("q", models.mlp()), "q", overwrite=True)


def test_a_models_own_graph_is_not_ptqs(cli, checkpoints):
    (MODEL / "onnx").mkdir()
    (MODEL / "onnx/model.onnx").write_text("published")
    assert_refused(cli("export", "q", "--out", MODEL / "onnx/model.onnx"), "--overwrite")


def test_overwriting_leaves_no_weights_or_tokenizer_of_the_other_model(cli):
    models.llama().save_pretrained("out", max_shard_size="20kB")
    Path("out/special_tokens_map.json").write_text("{}")
    Path("out/README.md").write_text("mine")
    model = ptq.quantize(models.llama(), models.token_batches(1), "fp8-vllm-dynamic")
    ptq.export_compressed_tensors(model, "out", overwrite=True)
    names = {path.name for path in contents("out")} - {"config.json", "generation_config.json"}
    assert names == {"model.safetensors", "README.md", outputs.RECORD}


def test_a_graphs_second_file_belongs_to_it(monkeypatch):
    model = ptq.quantize(torch.nn.Sequential(torch.nn.Linear(64, 64)), [x := torch.randn(4, 64)])
    with monkeypatch.context() as patch:
        patch.setattr(onnx_writing, "_MOST_BYTES", 0)
        ptq.export_onnx(model, x, "m.onnx")
    assert outputs.sealed_files(Path("m.onnx")) == {Path("m.onnx"), Path("m.onnx.data")}
    ptq.export_onnx(model, x, "m.onnx")
    assert not Path("m.onnx.data").exists()
    graph = onnx.load("m.onnx")
    graph.graph.name = "optimized by another tool"
    onnx.save(graph, "m.onnx")
    with pytest.raises(ptq.PtqError, match="--overwrite"):
        ptq.export_onnx(model, x, "m.onnx")


def test_a_record_deletes_nothing_outside_its_folder(checkpoints):
    model = ptq.load("q")
    ptq.export_quant_params(model, "amd")
    edit(Path("amd", outputs.RECORD), files={f"../{TABLE}": None})
    ptq.export_quant_params(model, "amd", overwrite=True)
    assert TABLE.exists()


@pytest.mark.parametrize(
    ("format", "name"),
    [
        ("onnx", "m.gguf"),
        ("onnx", "m.SafeTensors"),
        ("onnx", "m.vmfb"),
        ("comfyui", "m.llamafile"),
        ("comfyui", "m.onnx"),
        ("optimum", "m.onnx"),
        ("compressed-tensors", "m.gguf"),
    ],
)
def test_a_suffix_never_lies(cli, format, name):
    shutil.copytree(Path(__file__).parent / "fixtures/format-2", "q")
    assert_refused(cli("export", "q", "--format", format, "--out", name), "would not be a")


def test_a_default_place_takes_the_same_model_only(cli):
    for dtype in ("float32", "float32", "bfloat16"):
        assert cli(*CALIBRATE, "--dtype", dtype).code == 0
    before = contents("out")
    models.llama().save_pretrained(MODEL)
    assert_refused(cli(*CALIBRATE), "a model with other weights")
    assert contents("out") == before


def test_an_output_inside_the_models_or_the_datas_folder_is_no_input(cli):
    Path("texts").mkdir()
    shutil.copy(TABLE, "texts")
    for out in (MODEL / "q", MODEL / "q", "texts/q", "texts/q"):
        result = cli(*CALIBRATE, "--data", "texts", "--out", out)
        assert result.code == 0 and "skipped" not in result.err, result.err


def test_the_float_model_is_found_here_and_nowhere_else(cli, checkpoints, monkeypatch):
    shutil.move("q", "moved")
    assert cli("eval", "moved", *DATA).code == 0
    monkeypatch.setenv("XDG_CACHE_HOME", "elsewhere")
    assert_refused(cli("eval", "moved", *DATA), "--model")
    assert cli("eval", "moved", *DATA, "--model", MODEL).code == 0


def test_what_an_earlier_format_stored_is_not_passed_on(checkpoints):
    manifest = json.loads(Path("q/ptq.json").read_text())
    del manifest["written"], manifest["buffer_state"], manifest["provenance"]["on_the_hub"]
    manifest["provenance"]["source"] = str(MODEL.absolute())
    manifest["warnings"] = ["patients.jsonl has 3 samples, and --samples is 4", "a layer is odd"]
    manifest["signature"]["items"]["1"]["items"]["text"] = {"kind": "constant", "value": SAMPLE}
    Path("q/ptq.json").write_text(json.dumps(manifest | {"format_version": 2}))
    shutil.copy(MODEL / "token.json", "q")
    ptq.save(model := ptq.load("q"), "again")
    ptq.write_report(model, "again/page.html")
    assert leaks(Path("again")) == [] and "a layer is odd" in Path("again/page.html").read_text()


class Moded(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 4)

    def forward(self, x, mode, note=None, **rest):
        return self.layer(x) * (2 if mode == "double" else 1)


@pytest.mark.parametrize(
    ("extra", "can_be_made_up"),
    [
        ({"temperature": 0.125}, True),
        ({"text": ["MARKED"], "ids": [424242] * 3}, False),
        ({"note": {"/home/MARKED/a.png": torch.ones(1)}}, False),
        ({"note": "MARKED"}, False),
        ({"note": {"MARKED": 1}}, False),
        ({"note": [424242] * 20}, False),
    ],
)
def test_a_batchs_settings_are_saved_and_its_samples_are_not(extra, can_be_made_up):
    model = ptq.quantize(Moded(), [{"x": torch.randn(8, 4), "mode": "double"} | extra])
    ptq.save(model, "q")
    stored = Path("q/ptq.json").read_text()
    assert ("0.125" in stored) == can_be_made_up
    assert '"double"' in stored and "MARKED" not in stored and "424242" not in stored
    assert (ptq.write_report(ptq.load("q", Moded()), "r.html") is not None) == can_be_made_up


def test_a_denoisers_config_names_no_folder():
    tiny_diffusers.flux().save_pretrained(HOME / "flux")
    model = type(tiny_diffusers.flux()).from_pretrained(HOME / "flux")
    ptq.quantize(model, [tiny_diffusers.flux_batch()], models.recipe("int8"))
    ptq.save(model, "public/q")
    ptq.export_quant_params(model, "public/amd")
    assert leaks(Path("public")) == []


def test_tokens_and_classes_that_look_like_paths_stay(cli):
    edit(MODEL / "config.json", id2label={"0": "/m/09x0r", "1": "/home/feed"})
    edit(MODEL / "tokenizer_config.json", additional_special_tokens=["/think"])
    assert cli(*CALIBRATE, "--out", "q").code == 0
    assert ptq.load("q").config.id2label == {0: "/m/09x0r", 1: "/home/feed"}
    assert "/think" in Path("q/tokenizer_config.json").read_text()


def test_a_tokenizers_own_code_and_vocabulary_are_copied_by_name():
    (MODEL / "tok.py").write_text("from .base import B\nVOCAB_FILES_NAMES = {'a': 'own.tiktoken'}")
    (MODEL / "base.py").write_text("B = 'token.json'")
    (MODEL / "own.tiktoken").write_text("words")
    edit(MODEL / "tokenizer_config.json", auto_map={"AutoTokenizer": ["tok.Tok", None]})
    model = type(models.llama()).from_pretrained(MODEL)
    ptq.save(ptq.quantize(model, models.token_batches(1)), "q")
    assert {"tok.py", "base.py", "own.tiktoken"} <= {path.name for path in contents("q")}
    assert leaks(Path("q")) == []
