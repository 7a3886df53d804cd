import copy
import errno
import json
from pathlib import Path

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file
from torch import nn

import ptq
from ptq.checkpoint import shards
from ptq.checkpoint.manifest import FORMAT_VERSION
from ptq.execution.batches import map_leaves
from ptq.layers import quant_layers
from ptq.layers.records import record_of
from tests import models

FIXTURES = Path(__file__).parents[1] / "fixtures"
VARIED = {1: set(), 2: {("pixel_values", 3)}, 3: {("pixel_values", 3)}}


@pytest.fixture
def saved(tmp_path):
    ptq.save(ptq.quantize(models.mlp(), models.mlp_batches(), models.recipe()), tmp_path / "c")
    return tmp_path / "c"


def edit(folder, change):
    manifest = json.loads((folder / "ptq.json").read_text())
    change(manifest)
    (folder / "ptq.json").write_text(json.dumps(manifest))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", models.ZOO)
@pytest.mark.parametrize(
    ("recipe", "dtype"),
    [("fp8-mi300", torch.float32), ("int8", torch.float32), ("fp8-h100", torch.bfloat16)],
)
def test_a_reload_is_bit_identical(tmp_path, name, recipe, dtype):
    build, data = models.ZOO[name]
    batches = map_leaves(lambda t: t.to(dtype) if t.is_floating_point() else t, data())
    model = ptq.quantize(build().to(dtype), batches, recipe)
    ptq.save(model, tmp_path / "a")
    loaded = ptq.load(tmp_path / "a", build() if name in ("mlp", "cnn") else None)
    assert not loaded.training
    for mode in ("qdq", "qop"):
        expected = models.output(ptq.set_mode(model, mode), batches[0])
        assert torch.equal(models.output(ptq.set_mode(loaded, mode), batches[0]), expected)
    ptq.save(loaded, tmp_path / "b")
    for file in ("ptq.json", "ptq.safetensors"):
        assert (tmp_path / "a" / file).read_bytes() == (tmp_path / "b" / file).read_bytes()


def test_a_checkpoint_generates_without_the_original(tmp_path, folders):
    model = ptq.quantize(
        hf.AutoModelForCausalLM.from_pretrained(folders.llama), models.token_batches()
    )
    model.generation_config.max_new_tokens = 5
    ptq.save(model, tmp_path)
    prompt = hf.AutoTokenizer.from_pretrained(tmp_path)("kab lod mig", return_tensors="pt")
    loaded = ptq.load(tmp_path)
    assert loaded.generate(**prompt).shape == (1, 8)
    assert torch.equal(loaded.generate(**prompt), model.generate(**prompt))
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    assert "lm_head.weight" not in load_file(tmp_path / "ptq.safetensors")
    with pytest.raises(OSError):  # rather than random weights
        hf.AutoModelForCausalLM.from_pretrained(tmp_path)


def test_a_shared_layer_is_stored_once_and_stays_shared(tmp_path):
    def build():
        shared = nn.Linear(12, 12)
        return nn.Sequential(shared, nn.ReLU(), shared)

    ptq.save(ptq.quantize(build(), models.mlp_batches()), tmp_path)
    assert {key[0] for key in load_file(tmp_path / "ptq.safetensors")} == {"0"}
    loaded = ptq.load(tmp_path, build())
    assert loaded[0] is loaded[2]


def test_a_transformers_model_that_was_altered_is_not_rebuilt_as_the_stock_one(tmp_path):
    model = models.llama()
    model.model.layers[0].mlp.act_fn = nn.Tanh()
    ptq.save(ptq.quantize(model, models.token_batches()), tmp_path)
    with pytest.raises(ptq.PtqError, match="Pass the model"):
        ptq.load(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.__setitem__(2, nn.Linear(24, 21)), r"2 has shape \(21, 24\)"),
        (lambda m: m.__setitem__(2, nn.ReLU()), "is a ReLU"),
        (lambda m: m.append(nn.LayerNorm(5)), "the checkpoint has no 5.weight"),
        (lambda m: m.pop(4), "does not match"),
    ],
)
def test_the_wrong_model_is_refused_and_left_alone(saved, change, message):
    model = models.mlp()
    change(model)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ptq.PtqError, match=message):
        ptq.load(saved, model)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def rewrite(name, change):
    return lambda folder: (folder / name).write_bytes(change((folder / name).read_bytes()))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (rewrite("ptq.safetensors", lambda b: b[:-9]), "truncated"),
        (rewrite("ptq.safetensors", lambda b: b[:-1] + bytes([b[-1] ^ 1])), "checksum"),
        (rewrite("ptq.json", lambda b: b[:-9]), "damaged or truncated"),
        (lambda f: (f / "ptq.safetensors").unlink(), "missing"),
        (lambda f: (f / "ptq.json").unlink(), "not a ptq checkpoint"),
        (lambda f: edit(f, lambda m: m.update(format_version=99, new=1)), "newer ptq"),
        (lambda f: edit(f, lambda m: m.update(other_files=["../x"])), "not a file inside"),
        (lambda f: edit(f, lambda m: m["layers"].pop("2")), "does not match"),
        (
            lambda f: edit(f, lambda m: m["layers"]["2"]["weights"].update(format="e4m3fn")),
            "in 2, weight_codes",
        ),
    ],
)
def test_damage_is_named(saved, damage, message):
    damage(saved)
    with pytest.raises(ptq.PtqError, match=message):
        ptq.load(saved, models.mlp())


def test_a_folder_that_is_not_a_checkpoint_is_never_replaced(saved, tmp_path):
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes" / "thesis.txt").write_text("mine")
    before = contents(tmp_path)
    for target in ("notes", "notes/thesis.txt"):
        with pytest.raises(ptq.PtqError, match="will not replace"):
            ptq.save(ptq.load(saved, models.mlp()), tmp_path / target)
    assert contents(tmp_path) == before


def test_replacing_a_checkpoint_keeps_the_users_files(saved):
    (saved / "logs").mkdir()
    (saved / "logs" / "run.txt").write_text("mine")
    ptq.save(ptq.quantize(models.mlp(), models.mlp_batches(), "int8"), saved)
    assert (saved / "logs" / "run.txt").read_text() == "mine"
    assert ptq.load(saved, models.mlp())[0].weight_codes.dtype == torch.int8


def test_a_full_disk_leaves_the_old_checkpoint(saved, tmp_path, monkeypatch):
    def fill(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    before = contents(tmp_path)
    monkeypatch.setattr(shards, "save_file", fill)
    with pytest.raises(ptq.PtqError, match="No space left"):
        ptq.save(ptq.load(saved, models.mlp()), saved)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_every_format_version_opens_whole(version):
    folder = FIXTURES / f"format-{version}"
    model, expected = ptq.load(folder), load_file(FIXTURES / f"format-{version}.safetensors")
    manifest = json.loads((folder / "ptq.json").read_text())
    assert list(quant_layers(model)) == list(manifest["layers"])
    assert ptq.Recipe.load(manifest["recipe"]).overrides
    found = models.output(model, {"pixel_values": expected["pixel_values"]})
    torch.testing.assert_close(found, expected["logits"], rtol=1e-4, atol=1e-5)
    assert record_of(model).signature.varied_axes() == VARIED[version]


def test_stored_block_formats_and_cache_scales_keep_their_meaning():
    model = ptq.load(FIXTURES / "format-2-blocks")
    expected = load_file(FIXTURES / "format-2-blocks.safetensors")
    found = model(expected["input_ids"], use_cache=True).logits
    torch.testing.assert_close(found, expected["logits"], rtol=1e-4, atol=1e-5)
    scale_formats = {layer.record.weights.scale_format for layer in quant_layers(model).values()}
    assert scale_formats == {"bfloat16", "e4m3fn", "e8m0", "float32"} and record_of(model).kv_cache


def test_stored_types_of_ggml_keep_their_meaning():
    expected = load_file(FIXTURES / "format-3-ggml.safetensors")
    layers = torch.nn.ModuleDict({name: torch.nn.Linear(256, 2, bias=False) for name in expected})
    model = ptq.load(FIXTURES / "format-3-ggml", layers)
    assert len(expected) == 11
    assert all(torch.equal(model[name].weight, weight) for name, weight in expected.items())


def test_a_stored_onnx_source_gives_the_same_outputs():
    expected = load_file(FIXTURES / "format-3-graph.safetensors")
    found = ptq.load(FIXTURES / "format-3-graph")(ids=expected["ids"])["y"]
    torch.testing.assert_close(found, expected["y"], rtol=1e-4, atol=1e-5)


class Rewritten(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.up = torch.nn.ConvTranspose1d(4, 4, 3, 2, 1, 1, groups=2)
        self.rnn, self.attention = torch.nn.GRU(4, 4), torch.nn.MultiheadAttention(4, 2)

    def forward(self, x):
        y = self.rnn(self.up(x).permute(2, 0, 1))[0]
        return self.attention(y, y, y)[0]


def test_stored_rewrites_give_the_same_outputs():
    expected = load_file(FIXTURES / "format-3-rewrites.safetensors")
    found = ptq.load(FIXTURES / "format-3-rewrites", Rewritten())(expected["x"])
    torch.testing.assert_close(found, expected["y"], rtol=1e-4, atol=1e-5)


def test_stored_embeddings_give_the_same_outputs():
    model = ptq.load(FIXTURES / "format-2-embeddings")
    expected = load_file(FIXTURES / "format-2-embeddings.safetensors")
    torch.testing.assert_close(
        model(expected["input_ids"]).logits, expected["logits"], rtol=1e-4, atol=1e-5
    )
    assert model.transformer.wte.holder is model.lm_head
    assert model.transformer.wpe.weight_codes.shape == (8, 16)
