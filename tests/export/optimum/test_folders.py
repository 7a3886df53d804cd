"""Optimum folders. benchmarks/optimum_consumer.py runs them in Optimum itself."""

import json
import shutil

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import transformers as hf

import ptq
from ptq.errors import PtqWarning
from ptq.execution.batches import Batch
from ptq.export.generation import open_export
from ptq.export.onnx.interface import Interface
from ptq.export.optimum import checking
from ptq.export.optimum.checking import verify_folder
from ptq.export.optimum.reading import FolderRunner, is_export
from ptq.export.optimum.tasks import fed, task_of
from tests import models
from tests.export.optimum import zoo

GRAPHS = ["decoder_model.onnx", "decoder_with_past_model.onnx", "encoder_model.onnx"]


def quantized(name):
    torch.manual_seed(0)
    model, batch = (make() for make in zoo.ZOO[name])
    if model.config.is_encoder_decoder:
        batch["decoder_input_ids"] = torch.randint(4, 60, (3, 5))
    ptq.quantize(model, [batch], models.recipe("int8"))
    return model, batch


def session(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(path, options)


def assert_generates_as_the_model(model, folder):
    """Each step's scores, from the graphs' own past, against one call of the model."""
    prompt, written = torch.randint(4, 60, (2, 1, 6))
    next_scores = open_export(model, folder, prompt).next_scores
    found = torch.stack([next_scores(written[:, :count]) for count in range(1, 7)], dim=1)
    both = {"input_ids": prompt, "decoder_input_ids": written}
    inputs = both if model.config.is_encoder_decoder else {"input_ids": written}
    assert models.distance(found, models.output(model, inputs)) < 1e-2


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    (model, batch), folder = quantized("t5"), tmp_path_factory.mktemp("t5")
    verdict = ptq.export_optimum(model, batch, folder, processor=models.tokenizer())
    return model, batch, folder, verdict


def test_an_encoder_decoder_has_three_verified_graphs_with_optimums_names(t5):
    _, _, folder, verdict = t5
    assert is_export(folder)
    assert sorted(path.name for path in folder.glob("*.onnx")) == GRAPHS
    in_lockstep = {r.name.partition(":")[0] for r in verdict.layers if r.check == "lockstep"}
    assert verdict.ok and in_lockstep == set(GRAPHS)
    # Optimum passes the cache by position.
    cache = [f"0.{side}.{kind}" for side in ("decoder", "encoder") for kind in ("key", "value")]
    first, later = (session(folder / name) for name in GRAPHS[:2])
    assert [v.name for v in first.get_outputs()] == ["logits", *(f"present.{n}" for n in cache)]
    assert [v.name for v in later.get_inputs()][4:] == [f"past_key_values.{n}" for n in cache]
    assert [v.name for v in later.get_outputs()][1:] == [f"present.{n}" for n in cache[:2]]


def test_the_runner_stands_in_for_the_model(t5):
    model, _, folder, _ = t5
    batch = zoo.right_padded() | {"decoder_input_ids": torch.randint(4, 60, (3, 7))}
    evaluation = ptq.evaluate(FolderRunner(model, folder), model, [batch])
    assert evaluation.kl < 1e-4 and evaluation.top1_agreement == 1
    assert_generates_as_the_model(model, folder)


def test_a_fault_is_found_in_the_graph_that_has_it(t5, tmp_path):
    model, batch, folder, _ = t5
    copy = shutil.copytree(folder, tmp_path / "copy")
    graph = onnx.load(copy / GRAPHS[1])
    key, value = (f"past_key_values.0.encoder.{kind}" for kind in ("key", "value"))
    for node in graph.graph.node:
        node.input[:] = [{key: value, value: key}.get(name, name) for name in node.input]
    onnx.save(graph, copy / GRAPHS[1])
    failed = [record for record in verify_folder(model, [batch], copy).layers if not record.ok]
    assert failed and all(record.name.startswith(GRAPHS[1]) for record in failed)

    (copy / GRAPHS[1]).unlink()
    with pytest.raises(ptq.PtqError, match=f"lacks {GRAPHS[1]}"):
        FolderRunner(model, copy)


def test_a_decoder_takes_the_empty_past_that_optimum_guesses(cli, tmp_path):
    model, batch = quantized("qwen3")
    ptq.save(model, tmp_path / "q", processor=models.tokenizer())
    result = cli("export", tmp_path / "q", "--format", "optimum", "--out", tmp_path / "o")
    assert result.code == 0, result.err
    assert "ORTModelForCausalLM" in result.out and (tmp_path / "o" / "tokenizer.json").exists()
    assert "It loads in ONNX Runtime 1.18 and later." in result.out
    assert not is_export(tmp_path / "q")

    graph, ids = session(tmp_path / "o/onnx/model.onnx"), batch["input_ids"][:1]
    feed = {"input_ids": ids.numpy(), "position_ids": np.arange(9)[None]}
    feed["attention_mask"] = np.ones_like(feed["input_ids"])
    guess = np.zeros((1, 2, 0, 8), np.float32)  # the model has 1 head of 12
    names = [value.name for value in graph.get_inputs()][3:]
    logits, key, *_ = graph.run(None, feed | dict.fromkeys(names, guess))
    assert key.shape == (1, 1, 9, 12)
    expected = models.output(model, {"input_ids": ids})
    assert models.distance(torch.from_numpy(logits), expected) < 1e-2
    assert ptq.evaluate(FolderRunner(model, tmp_path / "o"), model, [{"input_ids": ids}]).kl < 1e-4
    assert_generates_as_the_model(model, tmp_path / "o")


def test_an_encoder_gets_the_inputs_that_its_example_left_out(tmp_path):
    model, batch = quantized("answers")
    with pytest.warns(PtqWarning, match="lacks a tokenizer"):
        assert ptq.export_optimum(model, batch["input_ids"], tmp_path / "o").ok
    found = FolderRunner(model, tmp_path / "o")(**batch)["start_logits"]
    real = batch["attention_mask"].bool()
    assert models.distance(found[real], model(**batch).start_logits[real]) < 1e-2
    config = json.loads((tmp_path / "o" / "config.json").read_text())
    assert config["architectures"] == ["BertForQuestionAnswering"]


@pytest.mark.parametrize(
    ("name", "loader"),
    [
        ("features", "FeatureExtraction"),
        ("tokens", "TokenClassification"),
        ("masked", "MaskedLM"),
        ("images", "ImageClassification"),
        ("ctc", "CTC"),
        ("bart", "Seq2SeqLM"),
        ("whisper", "SpeechSeq2Seq"),
        ("trocr", "Vision2Seq"),
    ],
)
def test_each_model_has_its_class(name, loader):
    assert task_of(zoo.ZOO[name][0]()).loader == f"ORTModelFor{loader}"


def test_a_cache_that_changes_the_result_stops_the_export(tmp_path):
    model, batch = quantized("llama")
    model.model.norm.register_forward_hook(lambda _, __, y: y - y.mean(dim=1, keepdim=True))
    with pytest.raises(ptq.VerificationError, match="two steps with a cache"):
        ptq.export_optimum(model, batch, tmp_path / "o")
    assert not list(tmp_path.iterdir())


def test_a_graph_that_refuses_a_single_token_cannot_generate():
    task, shapes = task_of(zoo.ZOO["llama"][0]()), {"input_ids": ("batch", "new")}
    shapes |= {"attention_mask": ("batch", "all"), "past_key_values.0.key": ("batch", 1, "past", 8)}
    interface = Interface(shapes, (), {"batch": 2, "new": 3, "past": 5, "all": 8})
    for refused, ok in (([], True), ([{"new": 1}], False), ([{"past": 0}], False)):
        empty, limited = checking.Verdict(()), interface.without(refused)
        assert checking.graph_verdict(task, "model.onnx", empty, limited).ok == ok


def test_what_optimum_cannot_run_is_refused_by_name(tmp_path):
    def refused(model, batch, message):
        ptq.quantize(model, [batch], models.recipe("int8"))
        with pytest.raises(ptq.PtqError, match=message):
            ptq.export_optimum(model, batch, tmp_path / "o")
        assert not list(tmp_path.iterdir())

    refused(models.mlp(), models.mlp_batches()[0], "only models from transformers.*Sequential")
    text = zoo.right_padded()
    positions = {"position_ids": torch.arange(9).repeat(3, 1)}
    refused(models.bert(), text | positions, "Classification cannot pass position_ids")
    renamed = models.llama()
    renamed.config.model_type = "newer"
    refused(renamed, text, "model type 'newer'")
    pretraining = hf.BertForNextSentencePrediction(models.bert().config).eval()
    refused(pretraining, text, "no class for a BertForNextSentencePrediction")
    config = hf.Lfm2Config(**zoo.DECODER, layer_types=["conv", "full_attention"])
    refused(hf.Lfm2ForCausalLM(config).eval(), text, "Lfm2ForCausalLM does not run that way")


def test_a_ctc_graph_finds_the_padding_that_optimum_passes_no_mask_for(tmp_path):
    model, batch = (make() for make in zoo.ZOO["ctc"])
    mask = (torch.arange(400) < torch.tensor([[400], [250], [130]])).long()
    padded = {"input_values": batch["input_values"] * mask, "attention_mask": mask}
    with pytest.raises(ptq.PtqError, match="cannot pass attention_mask"):
        fed(model, task_of(model), Batch((), padded))
    ptq.export_optimum(ptq.quantize(model, [padded], models.recipe("int8")), padded, tmp_path / "o")
    session = onnxruntime.InferenceSession(tmp_path / "o/onnx/model.onnx")
    found = torch.from_numpy(session.run(None, {"input_values": padded["input_values"].numpy()})[0])
    unmasked = models.output(model, {"input_values": padded["input_values"]})
    assert models.distance(found, models.output(model, padded)) < 0.1 * models.distance(
        found, unmasked
    )


def test_another_folder_is_not_replaced(tmp_path):
    model, batch = quantized("classes")
    for name in ("config.json", "model.onnx"):
        (tmp_path / name).write_text("{}")
    with pytest.raises(ptq.PtqError, match="will not replace"):
        ptq.export_optimum(model, batch, tmp_path)


def test_the_commands_take_the_folder(cli, folders, tmp_path):
    q, out, data = tmp_path / "q", tmp_path / "out", ("--data", folders.text, "--samples", 4)
    cli("calibrate", "--model", folders.bert, *data, "--recipe", "int8", "--out", q)
    assert cli("export", q, "--format", "optimum", "--out", out).code == 0
    assert f"and {out} agree" in cli("verify", q, "--exported", out).out
    own, shipped = (cli("eval", q, *data, "--json", *f).json for f in ((), ("--exported", out)))
    assert (shipped["exported"], shipped["kl"]) == (str(out), pytest.approx(own["kl"], abs=1e-7))
