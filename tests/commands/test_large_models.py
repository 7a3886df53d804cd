"""Streaming, resuming and several ranks, all against one process with the model in memory."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file

from ptq import PtqError, Recipe
from ptq.calibrate import per_block
from ptq.calibrate.walk import journal
from ptq.calibrate.walk.journal import Journal, journal_for
from ptq.checkpoint import writing
from ptq.execution import paging
from ptq.execution.patching import inference
from ptq.models import streaming as shards
from ptq.models.loading import ModelOptions, load_float_model
from ptq.recipe import builtin_descriptions
from tests import models
from tests.commands.refusals import assert_refused
from tests.test_architectures import HEADS, LM, build

pytestmark = pytest.mark.usefixtures("here")
# These differ from another recipe only in a format.
ALIKE = ("fp8-h100", "fp8-mi300-best", "fp8-vllm-dynamic", "int8-vllm", "int4", "mxfp8", "nvfp4")
ALIKE += tuple(n for n in builtin_descriptions() if n.startswith("gguf") and n != "gguf-q4_0")
INFERENCE = [n for n in builtin_descriptions() if not n.startswith("train") and n not in ALIKE]
TUNED = ("--recipe", "nvfp4", "--set", "block_tuning_steps=3")
TUNED += ("--set", "smoothing.fold_rotation=true")


def saved(model):
    model.save_pretrained("model", max_shard_size="20KB")
    models.tokenizer().save_pretrained("model")


@pytest.fixture
def command(folders):
    saved(models.llama(num_hidden_layers=4).bfloat16())
    return (
        "calibrate",
        "--model",
        "model",
        "--data",
        folders.text,
        "--samples",
        6,
        "--seq-len",
        24,
    )


def tensors(folder):
    files = Path(folder).glob("*.safetensors")
    return {
        k: t.flatten().view(torch.uint8).tolist() for f in files for k, t in load_file(f).items()
    }


def layers(folder):
    return json.loads(Path(folder, "ptq.json").read_text())["layers"]


@pytest.mark.parametrize("recipe", INFERENCE)
def test_streaming_gives_the_same_tensors(cli, command, recipe):
    saved(models.llama().bfloat16())
    command += ("--own-samples", 0)  # by default, only the whole model would write some
    if (keys := Recipe.load(recipe)).weights.group_size:  # a server's groups do not fit this model
        command += ("--set", "server=none")
    if keys.block_tuning_steps:
        command += ("--set", "block_tuning_steps=3")
    whole = cli(*command, "--recipe", recipe, "--out", "whole", "--json").json
    streamed = cli(*command, "--recipe", recipe, "--out", "streamed", "--low-memory", "--json").json
    assert (whole["streamed"], streamed["streamed"]) == (False, True)
    assert tensors("streamed") == tensors("whole")
    assert streamed["distance"]["kl"] == pytest.approx(whole["distance"]["kl"], rel=1e-3)
    assert not list(Path().glob(".*"))


@pytest.mark.parametrize(
    "name",
    ["MixtralForCausalLM", "T5ForConditionalGeneration", "BertForMaskedLM", "Gemma2ForCausalLM"],
)
def test_other_architectures_stream(cli, command, name, short_answers):
    saved(build(name))
    for out, options in (("whole", ()), ("streamed", ("--low-memory",))):
        result = cli(*command, "--recipe", "int8-onnxruntime", "--out", out, *options)
        assert result.code == 0, result.err
    assert tensors("streamed") == tensors("whole")
    assert cli("eval", "streamed", "--data", command[4], "--samples", 2).code == 0


HYBRIDS = {
    "Qwen3_5ForCausalLM": HEADS
    | {"layer_types": ["linear_attention", "full_attention"]}
    | {f"linear_{side}_head_dim": 8 for side in ("key", "value")}
    | {f"linear_num_{side}_heads": 2 for side in ("key", "value")},
    "MambaForCausalLM": LM | {"state_size": 4},
    "JambaForCausalLM": LM | {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1},
}


@pytest.mark.parametrize(
    ("name", "dtype"), list(zip(HYBRIDS, ("bfloat16", "float16", "float32"), strict=True))
)
def test_hybrid_and_state_space_models_stream_block_by_block(cli, command, name, dtype):
    cls = getattr(hf, name)
    saved(cls(cls.config_class(**HYBRIDS[name])))
    for out, options in (("whole", ()), ("streamed", ("--low-memory",))):
        result = cli(*command, "--recipe", "int8", "--dtype", dtype, "--out", out, *options)
        assert (result.code, "do not chain" in result.err) == (0, False), result.err
    assert tensors("streamed") == tensors("whole")


def both_ways(dtype):
    return [load_float_model(ModelOptions("model", "cpu", dtype, low_memory=s)) for s in (0, 1)]


@pytest.mark.parametrize("name", ["T5ForConditionalGeneration", "GptOssForCausalLM"])
def test_streaming_keeps_in_float32_what_transformers_does(name):
    saved(build(name))
    whole, streamed = (model.state_dict(keep_vars=True) for model in both_ways("float16"))
    assert {tensor.dtype for tensor in whole.values()} == {torch.float16, torch.float32}
    found = {key: paging.paged_in(tensor) for key, tensor in streamed.items()}
    torch.testing.assert_close(found, dict(whole), rtol=0, atol=0)


def test_weights_that_only_the_config_ties_stream_apart():
    model = models.llama(tie_word_embeddings=False)
    model.config.tie_word_embeddings = True
    saved(model)
    (batch,), (whole, streamed) = models.token_batches(1), both_ways("float32")
    with inference(streamed):
        assert torch.equal(models.output(streamed, batch), models.output(whole, batch))


def test_a_streamed_weight_can_be_read_in_any_way_but_not_changed():
    saved(models.llama())
    whole, streamed = both_ways("float32")
    values, weight = (model.model.layers[0].mlp.up_proj.weight for model in (whole, streamed))
    with inference(streamed):
        for read in (lambda w: w.T, lambda w: w.data[3], lambda w: torch.cat([w.float(), w])):
            assert torch.equal(read(weight), read(values))
        with pytest.raises(PtqError, match="changes its own weights"):
            weight.div_(2)
    assert weight.isnan().all()


def test_it_streams_by_itself_and_never_holds_more_than_a_block(cli, command, monkeypatch):
    most = []

    class Watched(set):
        def add(self, item):
            super().add(item)
            most.append(len(self))

    monkeypatch.setattr(paging, "_PRESENT", Watched())
    monkeypatch.setattr(paging, "_CHUNK_BYTES", 1000)
    monkeypatch.setattr(writing, "_SHARD_BYTES", 8 * 5000)
    monkeypatch.setattr(shards, "_ROOM", float("inf"))
    assert cli(*command, "--recipe", "fp8-vllm", "--out", "q", "--json").json["streamed"]
    assert len(list(Path("q").glob("*.safetensors"))) > 4
    assert cli("verify", "q").code == 0
    assert cli("export", "q", "--format", "compressed-tensors", "--out", "streamed").code == 0
    assert max(most) == 7
    monkeypatch.setattr(shards, "_ROOM", 1)
    assert cli("export", "q", "--format", "compressed-tensors", "--out", "whole").code == 0
    assert tensors("streamed") == tensors("whole")


def interrupted(cli, monkeypatch, command, method, at):
    real, calls = getattr(Journal, method), []

    def failing(*args):
        calls.append(None)
        if len(calls) == at:
            raise KeyboardInterrupt
        return real(*args)

    with monkeypatch.context() as patch:
        patch.setattr(Journal, method, failing)
        assert cli(*command).code == 130


@pytest.mark.parametrize(("at", "left"), [(2, 3), (4, 1)])
def test_a_run_goes_on_from_its_last_block(cli, command, monkeypatch, at, left):
    command = (*command, "--recipe", "int8-vllm", "--low-memory", "--json", "--out")
    cli(*command, "whole")
    interrupted(cli, monkeypatch, (*command, "q"), "write_result", at)
    assert not Path("q").exists()
    real, calls = per_block.calibrate_block, []
    monkeypatch.setattr(
        per_block, "calibrate_block", lambda *args: calls.append(None) or real(*args)
    )
    assert cli(*command, "q").json["resumed"]
    assert (len(calls), tensors("q"), layers("q")) == (left, tensors("whole"), layers("whole"))


def test_it_does_not_resume_another_run_or_join_a_running_one(cli, command, monkeypatch):
    command = (*command, "--low-memory", "--out", "q")
    interrupted(cli, monkeypatch, command, "write_result", 2)
    assert_refused(cli(*command, "--seed", 1), "its data changed")
    assert_refused(cli(*command, "--set", "smoothing.alpha=0.3"), "its recipe changed")
    with journal_for(Path("q")):
        assert_refused(cli(*command), "another run is writing")
    saved(models.llama(num_hidden_layers=4))
    assert_refused(cli(*command), "its model changed")


def test_a_run_that_was_killed_before_its_first_block_binds_no_later_one(tmp_path):
    journal.Journal(tmp_path).begin({"data": 1})
    later = journal.Journal(tmp_path)
    later.begin({"data": 2})
    assert not later.resumed


ROUTED = """
import os, torch
class Routed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.usual, self.rare = torch.nn.Linear(6, 4), torch.nn.Linear(6, 4)
    def forward(self, x):
        if x.max() > 50 and os.environ.get("DIE"):
            os._exit(9)
        return self.rare(x) if x.max() > 50 else self.usual(x)
"""


def ranks(count, *arguments, **env):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = str(free.getsockname()[1])
    env = (
        os.environ
        | env
        | {"WORLD_SIZE": str(count), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    )
    env |= {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(Path(__file__).parents[2])}
    command = [sys.executable, "-m", "ptq", *map(str, arguments)]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    started = [
        subprocess.Popen(command, env=env | {"RANK": str(r)}, **options) for r in range(count)
    ]
    return [(*process.communicate(timeout=300), process.returncode) for process in started]


def test_two_ranks_with_uneven_shares_match_one(cli, command):
    command += ("--samples", 41, "--recipe", "int8-best", "--set", "smoothing.fold=true", "--json")
    one = cli(*command, "--out", "one").json
    first, second = ranks(2, *command, "--low-memory", "--out", "two")
    assert (first[2], second) == (0, ("", "", 0)), first[1]
    assert json.loads(first[0])["distance"]["kl"] == pytest.approx(one["distance"]["kl"], rel=0.05)
    for alone, together in zip(layers("one").values(), layers("two").values(), strict=True):
        for key in (
            "rows",
            "input_max",
            "ranges_before",
            "alpha",
            "cap",
            "headroom",
            "ranges_after",
        ):
            assert alone["statistics"][key] == together["statistics"][key]


def test_sequential_solving_and_tuning_resume_and_run_on_two_ranks(cli, command, monkeypatch):
    saved(models.llama().bfloat16())
    command = (*command, "--samples", 5, *TUNED, "--json", "--out")
    one = cli(*command, "one").json
    monkeypatch.setattr(journal, "_WORTH_RESUMING", 0)
    interrupted(cli, monkeypatch, (*command, "q"), "write_result", 2)
    assert cli(*command, "q").json["resumed"]
    assert (tensors("q"), layers("q")) == (tensors("one"), layers("one"))
    first, second = ranks(2, *command, "two")
    assert (first[2], second) == (0, ("", "", 0)), first[1]
    assert json.loads(first[0])["distance"]["kl"] == pytest.approx(one["distance"]["kl"], rel=0.3)
    assert json.loads(first[0])["distance"]["samples"] == one["distance"]["samples"]


def test_a_mix_resumes_after_its_draft(cli, command, monkeypatch):
    saved(models.llama(intermediate_size=64).bfloat16())
    command = (*command, "--recipe", "gguf-q4_k_m", "--own-samples", 0, "--json", "--out")
    cli(*command, "one")
    monkeypatch.setattr(journal, "_WORTH_RESUMING", 0)
    interrupted(cli, monkeypatch, (*command, "q"), "write_result", 5)
    assert cli(*command, "q").json["resumed"]
    assert (tensors("q"), layers("q")) == (tensors("one"), layers("one"))


def test_an_idle_rank_a_layer_that_one_rank_reaches_and_a_rank_that_dies():
    Path("routed.py").write_text(ROUTED)
    torch.save(torch.randn(3, 6) + torch.tensor([[0], [99], [0]]), "x.pt")
    command = ("calibrate", "--model", "routed.py:Routed", "--data", "x.pt", "--samples", 2)
    command += ("--batch-size", 1, "--no-shuffle", "--recipe", "int8-best")
    results = ranks(3, *command, "--out", "q")
    assert [code for *_, code in results] == [0, 0, 0], results
    assert list(layers("q")) == ["usual", "rare"]
    (_, error, code), (*_, died) = ranks(2, *command, "--out", "lost", DIE="1")
    assert (code, died, "another rank has stopped" in error) == (2, 9, True)
    assert not Path("lost").exists()
