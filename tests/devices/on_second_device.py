"""Every command and exporter on a stand-in for a GPU. test_second_device.py runs this file."""

import copy
import json
import multiprocessing
import os
import socket
import sys
from functools import partial
from pathlib import Path

import accelerate
import numpy as np
import pytest
import soundfile
import torch
from PIL import Image
from torch import nn

import ptq
from ptq.calibrate import per_block
from ptq.calibrate.transform.folded import Folded
from ptq.calibrate.walk import journal
from ptq.commands import run
from ptq.execution import spool
from ptq.execution.batches import calls_watched
from ptq.export import verification
from ptq.layers import quant_layers
from ptq.models.loading import ModelOptions, load_float_model
from tests import models, tiny_diffusers
from tests.commands import test_pictures, test_speech
from tests.common import COMMAND
from tests.devices import second_device
from tests.experts.mixtures import mixture
from tests.export.gguf import families
from tests.quality.test_ceiling import MAKERS, cosines, twins

GPU = second_device.install()
DATA = ("--data", "text.txt", "--samples", 2, "--seq-len", 16)
QUICK = ("--set", "smoothing.alpha=0.5", "--set", "quality=none")
# With folds, GPTQ and sequential solving, but without the slow search for alpha.
FOLDED = {"extends": "fp8-vllm", "smoothing": {"alpha": 0.5}, "quality": "none"}
FOLDED["include"] = "*.mlp.*"


@pytest.fixture(autouse=True)
def _no_mixed_devices(tmp_path, monkeypatch):
    """ptq takes some failures of a model for an answer, so a mix-up may raise nothing."""
    monkeypatch.chdir(tmp_path)
    second_device.MIXED.clear()
    yield
    assert not second_device.MIXED


@pytest.fixture
def on_gpu(cli):
    def invoke(*args):
        result = cli(*args, "--device", GPU, "--json")
        assert result.code == 0, result.out + result.err
        return result.json

    return invoke


def saved(*parts):
    for part in parts:
        part.save_pretrained("model")
    Path("text.txt").write_text("\n".join(models.sentences(60)))


@pytest.fixture
def llama():
    saved(models.llama(num_hidden_layers=1).bfloat16(), models.tokenizer())


def as_rank(rank, port, args):
    os.environ.update(RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
    sys.exit(run(COMMAND, [str(arg) for arg in args]) or len(second_device.MIXED))


def test_two_ranks_stream_to_the_result_of_one(llama, on_gpu):
    """This comes first, since forking is safe only before any library has started threads."""
    args = ("calibrate", "--model", "model", *DATA, "--recipe", "int8-best", *QUICK)
    args += ("--set", "attention=true")
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = str(free.getsockname()[1])
    both = (*args, "--low-memory", "--device", GPU, "--out", "two")
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=as_rank, args=(r, port, both), daemon=True) for r in range(2)]
    for process in ranks:
        process.start()
    on_gpu(*args, "--out", "one")
    assert [process.join(300) or process.exitcode for process in ranks] == [0, 0]
    (batch,) = models.token_batches(1)
    one, two = (models.output(ptq.load(name), batch) for name in ("one", "two"))
    assert models.distance(two, one) < 0.02


def test_a_bfloat16_model_goes_to_optimum(llama, on_gpu):
    on_gpu("calibrate", "--model", "model", *DATA, *QUICK, "--recipe", "int8", "--out", "q")
    assert json.loads(Path("q/ptq.json").read_text())["provenance"]["dtype"] == "bfloat16"
    on_gpu("export", "q", "--format", "optimum", "--out", "folder")
    on_gpu("generate", "q", "--prompt", "kab lod", "--max-new-tokens", 2, "--exported", "folder")
    on_gpu("inspect", "q")
    on_gpu("export", "q", "--format", "quant-params", "--out", "amd")
    on_gpu("import", "amd", "--model", "model", "--out", "back")


def test_a_bfloat16_model_is_improved_and_goes_to_vllm(llama, on_gpu):
    plain = ("--model", "model", *DATA, "--recipe", "fp8-vllm-dynamic")
    plain += ("--set", "smoothing.alpha=none", "--set", "include=*.down_proj")
    tuned = on_gpu("tune", *plain, "--max-kl", 0.01, "--out", "q")
    on_gpu("finetune", "q", *DATA, "--train-steps", 1, "--out", "better")
    on_gpu("export", "better", "--format", "compressed-tensors", "--out", "served")
    served = on_gpu("eval", "better", *DATA, "--exported", "served")
    assert max(tuned["measured"], served["kl"]) < 0.01


def test_a_mix_goes_to_gguf():
    model = families.model(num_hidden_layers=1, tie_word_embeddings=True).to(GPU, torch.bfloat16)
    ptq.quantize(model, families.batches(1), {"extends": "gguf-iq4_nl", "quality": None})
    assert ptq.export_gguf(model, "m.gguf", processor=families.tokenizer("gpt-2")).ok


def test_a_denoiser_goes_to_comfyui():
    model = tiny_diffusers.flux2().to(GPU, torch.bfloat16)
    batch = {name: tensor.bfloat16() for name, tensor in tiny_diffusers.flux2_batch().items()}
    ptq.quantize(model, [batch], {"extends": "fp8-comfyui", "include": "proj_out"})
    assert ptq.export_comfyui(model, "m.safetensors").ok


@pytest.mark.parametrize("make", [test_pictures.llava, test_speech.whisper])
def test_pictures_and_speech(on_gpu, make, monkeypatch):
    monkeypatch.setattr("ptq.models.decoding._ANSWER_TOKENS", 2)
    model, processor = make()
    saved(model.bfloat16(), processor)
    rows, noise = [], np.random.default_rng(0)
    for index, text in enumerate(models.sentences(4)):
        Image.fromarray(noise.integers(0, 255, (16, 16, 3), np.uint8)).save(f"{index}.png")
        soundfile.write(f"{index}.wav", noise.normal(0, 0.1, 4000), 4000)
        kind, suffix = ("image", "png") if make is test_pictures.llava else ("audio", "wav")
        rows.append(json.dumps({kind: f"{index}.{suffix}", "text": text}))
    Path("rows.jsonl").write_text("\n".join(rows))
    data = ("--data", "rows.jsonl", "--samples", 2, "--batch-size", 2)
    some = ("--set", "exclude=*attn.*_proj")
    on_gpu("calibrate", "--model", "model", *data, *QUICK, *some, "--out", "q")
    assert on_gpu("eval", "q", *data)["kl"] < 0.01


def spread(model, main="cpu"):
    """The second block and the norm on the GPU. With a GPU as `main`, the rest is offloaded."""
    places = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.layers.0"], "cpu")
    places |= {"model.layers.1": str(GPU), "model.norm": str(GPU), "lm_head": "cpu"}
    return accelerate.dispatch_model(model, places, main_device=main)


def devices_of(model):
    return [layer.weight_codes.device.type for layer in quant_layers(model).values()]


@pytest.mark.filterwarnings("ignore:device_map offloaded")
def test_a_model_is_quantized_where_device_map_put_it():
    reference, batches = models.llama(), models.token_batches(2)
    batches[0]["attention_mask"][0, 9:] = 0
    whole = ptq.quantize(copy.deepcopy(reference), batches, FOLDED)
    expected = models.output(whole, batches[1])
    for main in (str(GPU), "cpu"):
        model = spread(copy.deepcopy(reference), main)
        with pytest.raises(ptq.PtqError, match="no calibration data"):
            ptq.quantize(model, [], FOLDED)
        assert model.lm_head.weight.is_meta == (main != "cpu") and hasattr(model, "_hf_hook")
        ptq.quantize(model, batches, FOLDED)
        assert devices_of(model) == ["cpu"] * 3 + [GPU.type] * 3
        assert model.lm_head.weight is model.model.embed_tokens.weight
        assert models.distance(models.output(model, batches[1]), expected) < 0.02
    found = models.output(model, batches[1])
    ptq.save(model, "q")
    loaded = ptq.load("q", spread(reference))
    assert devices_of(loaded) == devices_of(model)
    assert torch.equal(models.output(loaded, batches[1]), found)
    assert models.distance(models.output(model.cpu(), batches[1]), expected) < 0.02


def test_a_distance_is_the_same_on_either_device():
    reference, batches = models.llama(num_hidden_layers=1), models.token_batches(1)
    batches[0]["attention_mask"][0, 9:] = 0
    ruled_out = partial(nn.functional.pad, pad=(0, 1), value=-torch.inf)
    reference.lm_head.register_forward_hook(lambda _, args, scores: ruled_out(scores))
    model = ptq.quantize(copy.deepcopy(reference), batches, models.recipe())
    expected = ptq.evaluate(model, reference, batches).kl
    assert ptq.evaluate(model.to(GPU), reference.to(GPU), batches).kl == pytest.approx(
        expected, 1e-3
    )


@pytest.mark.parametrize("places", [("gpu:0", "cpu"), ("cpu", "gpu:0")])
def test_a_spread_model_is_repaired_and_tuned_as_on_one_device(places):
    def fragile():
        parts = {"0": places[0], "1": places[1], "2": places[1], "3": places[0]}
        return accelerate.dispatch_model(MAKERS["make"](32), parts, "cpu")

    reference, batches, x = MAKERS["make"](32), twins(128).split(32), twins()
    recipe = {"extends": "fp8-mi300", "smoothing": {"alpha": 0.5}}
    with pytest.warns(UserWarning, match="repaired.*went to float: 0") as said:
        model = ptq.quantize(fragile(), batches, recipe)
    assert not any("no gradient" in str(each.message) for each in said)
    tuned = ptq.tune(other := fragile(), batches, recipe, min_cosine=0.99)
    assert tuned.ok and tuned.float_layers == ("0",)
    for each in (model, other):
        assert devices_of(each) == [torch.device(place).type for place in places[::-1]]
        assert cosines(each, reference, x).mean() > 0.99


MODEL_FILE = """
import accelerate, torch
from torch import nn

def build():
    torch.manual_seed(0)
    model = nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 16), nn.Linear(16, 4)).bfloat16()
    return accelerate.dispatch_model(model, {"0": "cpu", "1": "gpu:0", "2": "cpu"}, "cpu")
"""


def test_commands_leave_a_functions_model_spread_and_resume_it(cli, monkeypatch):
    def succeeded(*args):
        result = cli(*args, "--model", "net.py:build", "--json")
        assert result.code == 0, result.out + result.err
        return result.json

    def interrupt(*args, **kwargs):
        raise KeyboardInterrupt

    def noted(model, *args, **kwargs):
        places.append(devices_of(model))
        return real(model, *args, **kwargs)

    Path("net.py").write_text(MODEL_FILE)
    np.save("x.npy", np.random.default_rng(0).normal(size=(64, 16)).astype(np.float32))
    data, places = ("--data", "x.npy", "--samples", 8), []
    command = ("calibrate", *data, *QUICK, "--set", "smoothing.fold=true", "--out", "q")
    with monkeypatch.context() as patch:
        patch.setattr(journal, "_WORTH_RESUMING", 0)
        patch.setattr(Folded, "check", interrupt)
        assert cli(*command, "--model", "net.py:build").code == 130
    monkeypatch.setattr(per_block, "calibrate_block", None)  # the journal has it all
    succeeded(*command)
    layers = json.loads(Path("q/ptq.json").read_text())["layers"].values()
    assert [layer["statistics"]["folded_into"] for layer in layers] == ["0", "1"]

    real = verification.verify
    monkeypatch.setattr(verification, "verify", noted)
    succeeded("export", "q", "--out", "m.onnx")
    succeeded("verify", "q", "--onnx", "m.onnx")
    assert places == [[GPU.type, "cpu"]]
    assert succeeded("eval", "q", *data, "--onnx", "m.onnx")["cosine"] > 0.99
    succeeded("report", "q", *data, "--onnx", "m.onnx")
    succeeded("bench", "q", "--no-compile", "--batch-size", 1, "--device", GPU)
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ptq.PtqError, match="device_map in one process"):
        load_float_model(ModelOptions("net.py:build"))


def test_a_model_on_disk_is_sent_to_streaming():
    model = accelerate.dispatch_model(
        nn.Sequential(nn.Linear(4, 4)), {"0": "disk"}, offload_dir="."
    )
    with pytest.raises(ptq.PtqError, match=r"on disk.*--low-memory"):
        ptq.quantize(model, [torch.randn(2, 4)])


def waits(work):
    second_device.SYNCS.clear()
    work()
    return second_device.SYNCS.total()


@pytest.mark.parametrize("recipe", ["int8-best", "mxfp4"])
def test_more_data_makes_the_host_wait_no_more_and_a_forward_never(recipe, monkeypatch):
    class Residual(nn.Sequential):
        def forward(self, x):
            return x + super().forward(x)

    def calibrated(count):
        model = copy.deepcopy(reference).to(GPU)
        keys = {"extends": recipe, "smoothing": unfolded, "quality": "none"}
        return model, waits(lambda: ptq.quantize(model, batches[:count], keys))

    # With no folds, as a proof has a verdict on each batch.
    unfolded = {"alpha": 0.5, "fold": False, "fold_rotation": False}
    monkeypatch.setattr(spool, "BUDGET", 0)  # as if the activations were large
    reference = nn.Sequential(*(Residual(nn.Linear(32, 32)) for _ in range(2)))
    batches = [torch.randn(16, 32).to(GPU) for _ in range(6)]
    _, (_, few), (model, many) = map(calibrated, (1, 2, 6))  # the first fills ptq's tables
    assert many - few < 6 - 2  # a few depend on the values, but none comes with each batch
    for mode in ("qdq", "qop"):
        assert waits(lambda: ptq.set_mode(model, mode)(batches[0])) == 0  # noqa: B023


def test_padding_and_experts_make_the_host_wait_for_each_call_and_not_each_layer():
    def waits_in_a_call(experts):
        model = mixture("Mixtral", num_local_experts=experts).to(GPU)
        (batch,), counts = models.token_batches(1, 8), []
        batch["attention_mask"][0, 9:] = 0
        with calls_watched(model, lambda _: counts.append(second_device.SYNCS.total())):
            ptq.quantize(model, [batch] * 3, models.recipe(quality="none"))
        return min(np.diff(counts))

    assert waits_in_a_call(6) == waits_in_a_call(3)
