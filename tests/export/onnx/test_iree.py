"""The target iree, judged by IREE's own compiler and CPU backend."""

from itertools import pairwise
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import ptq
from ptq.execution.batches import as_batch, named_inputs
from ptq.export.onnx.graph import Graph
from ptq.export.onnx.interface import Interface
from ptq.export.onnx.iree import checks as iree_checks
from ptq.export.onnx.iree import tools as iree_tools
from ptq.export.onnx.iree.work import work_of
from ptq.export.onnx.nodes.guards import enforce
from ptq.export.onnx.probes.calls import Probes
from ptq.outputs import VMFB, Output
from tests import models
from tests.commands.refusals import assert_refused
from tests.commands.test_model_kinds import sdxl

needs_iree = pytest.mark.skipif(not iree_tools.is_installed(), reason="needs the extra .[iree]")
PER_TOKEN = {"inputs": {"granularity": "token", "scaling": "dynamic"}}


@pytest.fixture(autouse=True)
def quicker_tools(monkeypatch):
    """The same kernels for less work: no threads, no symbols, and no check after each pass."""
    flags = ("--mlir-disable-threading", "--verify=false", "--iree-llvmcpu-debug-symbols=false")
    for name in ("FOR_CPU", "FOR_GPU"):
        monkeypatch.setattr(iree_tools, name, (*getattr(iree_tools, name), *flags))


@pytest.fixture
def importer_in_process(monkeypatch):
    from iree.compiler.tools.import_onnx.__main__ import main, parse_arguments

    def run(verb, command, folder=None, real=iree_tools._run):
        main(parse_arguments(command[3:])) if verb == "import" else real(verb, command, folder)

    monkeypatch.setattr(iree_tools, "_run", run)


def export_without_iree(model, batch, path):
    """For a test that then runs IREE itself."""
    absent = mock.patch.object(iree_tools, "is_installed", lambda: False)
    with absent, pytest.warns(match="IREE was not run"):
        export_fixed(model, batch, path)


class EveryKind(nn.Module):
    def __init__(self):
        super().__init__()
        self.padded = nn.Conv2d(32, 32, 3, padding=1)
        self.wrapped = nn.Conv2d(32, 32, 3, padding=(1, 2), padding_mode="circular")
        self.grouped = nn.Conv2d(32, 64, 3, padding=1, groups=2, padding_mode="reflect")
        self.strided = nn.Conv2d(64, 32, 1, stride=2, bias=False)
        self.depthwise = nn.Conv2d(32, 32, 3, padding=1, groups=32, padding_mode="replicate")
        self.line = nn.Conv1d(32, 32, 3, padding=2, dilation=2)
        self.linear, self.per_token = nn.Linear(32, 48), nn.Linear(48, 32)

    def forward(self, x):
        x = self.strided(self.grouped(self.wrapped(self.padded(x).relu())).relu())
        x = self.line(self.depthwise(x).flatten(2)).transpose(1, 2)
        return self.per_token(nn.functional.relu6(self.linear(x)))


class AttendsToTokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.layer = nn.Embedding(20, 32), nn.Linear(32, 32)

    def forward(self, input_ids):
        x = self.layer(self.table(input_ids))[:, None]
        return nn.functional.scaled_dot_product_attention(x, x, x)[:, 0]


def export_fixed(model, batch, path):
    """In float32, for the tightest checks, and at fixed shapes, which compile fastest."""
    shapes = {name: t.shape for name, t in named_inputs(model, as_batch(batch)).items()}
    return ptq.export_onnx(model, batch, path, "iree", shapes=shapes, half=False)


def types_of(inputs):
    return {name: tensor.dtype for name, tensor in inputs.items()}


def on_iree(path, folder, **inputs):
    session = iree_tools.cpu_session(iree_tools.imported(path, folder), types_of(inputs), ["y"])
    return session.run(inputs)["y"]


@needs_iree
@pytest.mark.parametrize("format", ["e4m3fnuz", "int8"])
def test_every_kind_of_layer_reaches_matrix_instructions(format, tmp_path, importer_in_process):
    overrides = [
        {"match": "per_token", **PER_TOKEN},
        {"match": "line", "quantize_conv_outputs": True},
    ]
    recipe = models.recipe(format, inputs={"shift": True}, overrides=overrides)
    x, path = torch.randn(1, 32, 16, 14), tmp_path / "m.onnx"
    model = ptq.quantize(EveryKind(), [x], recipe)
    verdict = export_fixed(model, x, path)
    assert {"lockstep", "iree", "iree-end-to-end"} <= {record.check for record in verdict.layers}
    assert verdict.iree.missed == {"depthwise": "a depthwise convolution is not a matrix product"}
    counts = verdict.iree.fp8_kernels, verdict.iree.int8_kernels
    used, unused = counts[::-1] if format == "int8" else counts
    assert 7 <= used < verdict.iree.kernels and not unused
    onnx.checker.check_model(path, full_check=True)
    (found,) = onnxruntime.InferenceSession(path).run(None, {"x": 50 * x.numpy()})
    assert models.distance(torch.from_numpy(found), model(50 * x)) < 0.01


@needs_iree
@pytest.mark.parametrize("format", ["e4m3fnuz", "e4m3fn", "int8"])
def test_iree_rounds_and_saturates_every_value_as_ptq_does(format, tmp_path, importer_in_process):
    model = nn.Sequential(nn.Linear(1, 1, bias=False))
    recipe = models.recipe(format, "none", inputs={"power_of_two": True})
    ptq.quantize(model, [torch.ones(1, 1)], recipe)
    codes = np.arange(1, 33) / 32 * 2.0 ** np.arange(-11, 13)[:, None]  # ties, and past the range
    x = torch.tensor(np.stack([codes, -codes])).float().reshape(-1, 1) * model[0].input_scale
    export_without_iree(model, x, tmp_path / "m.onnx")
    found = on_iree(tmp_path / "m.onnx", tmp_path, input=x)
    torch.testing.assert_close(found, model(x), rtol=1e-6, atol=0)


@needs_iree
def test_from_a_checkpoint_to_a_binary_that_generates(cli, folders, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (source := models.llama(num_hidden_layers=1)).save_pretrained("llama")
    models.tokenizer().save_pretrained("llama")
    data = ("--data", folders.text, "--samples", 4, "--seq-len", 16)
    recipe = ("--target", "iree", "--set", "kv_cache=e4m3fnuz")
    assert cli("calibrate", "--model", "llama", *data, *recipe, "--out", "q").code == 0
    sessions, compile_for_cpu = [], iree_tools.cpu_session

    def kept(*arguments):
        sessions.append(compile_for_cpu(*arguments))
        return sessions[-1]

    monkeypatch.setattr(iree_tools, "cpu_session", kept)
    result = cli("export", "q", "--out", "m.vmfb", "--with-past", "--last-token")
    assert result.code == 0, result.err
    assert b"gfx942" in Path("m.vmfb").read_bytes()
    assert "input_ids [batch, sequence]" in result.out and "7 of 7 quantized" in result.out
    assert "float16 around the layers, and float8_e4m3fnuz for the past" in result.out

    model = ptq.load("q")
    config = model.config
    width, head = config.hidden_size, config.hidden_size * config.vocab_size
    layers = width * (3 * config.intermediate_size + 2 * width + 2 * 2 * config.head_dim)
    for kind, new, seen in (("prompt", 128, 128), ("step", 1, 129)):
        parts = {"on FP8 instructions": new * layers, "in float16 layers": head}
        parts["in float16 products of activations"] = 2 * new * seen * width
        (row,) = (line for line in result.out.splitlines() if f"Multiply-adds of a {kind}" in line)
        assert all(f"{n / sum(parts.values()):.1%} {part}" in row for part, n in parts.items()), row

    ids = torch.randint(5, config.vocab_size, (2, 51))
    mask = (torch.arange(51) >= torch.tensor([[0], [14]])).long()  # prompts of 19 and 5 tokens
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    expected, in_float = (
        each(ids, attention_mask=mask, position_ids=positions).logits[:, 18:]
        for each in (model, source)
    )
    past = [torch.zeros(2, 2, 0, config.head_dim)] * 2
    session, found = sessions[0], []
    for start, stop in pairwise([0, *range(19, 52)]):
        step = [ids[:, start:stop], mask[:, :stop], positions[:, start:stop], *past]
        logits, *past = session.run(dict(zip(session.inputs, step, strict=True))).values()
        found.append(logits)
    assert (logits.dtype, past[0].dtype) == (torch.float32, torch.float8_e4m3fnuz)
    # float16 flips some roundings, which moves the scores by less than rounding itself does.
    assert models.distance(torch.cat(found, 1), expected) < models.distance(expected, in_float)
    with pytest.raises(ptq.PtqError, match="this file needs"):  # a mask shorter than the past
        session.run(dict(zip(session.inputs, [*step[:3], *past], strict=True)))

    opened = []  # compiling is slow, so the session at hand stands in for both backends
    monkeypatch.setattr(iree_tools, "cpu_session", lambda *_: opened.append("cpu") or session)
    monkeypatch.setattr(iree_tools, "Session", lambda *a: opened.append(a[:2]) or session)
    generate = ("generate", "q", "--prompt", models.sentences(1)[0], "--max-new-tokens", 3)
    for has_gpu in (False, True):
        monkeypatch.setattr(iree_tools, "has_amd_gpu", lambda has_gpu=has_gpu: has_gpu)
        assert "Exported, m.vmfb (3 tokens" in cli(*generate, "--exported", "m.vmfb").out
    assert opened == ["cpu", (Path("m.vmfb"), "hip")]

    Output(Path("m.vmfb"), VMFB).checked()  # ptq's own, until it changes
    Path("m.vmfb").write_bytes(b"another binary")
    assert_refused(cli(*generate, "--exported", "m.vmfb"), "was not compiled from it")
    assert_refused(cli("export", "q", "--out", "m.vmfb"), "will not replace")
    monkeypatch.setattr(iree_tools, "is_installed", lambda: False)
    assert_refused(cli("export", "q", "--out", "new.vmfb"), "needs IREE's compiler")
    assert "not run" in cli("verify", "q", "--onnx", "m.vmfb.onnx").out


@needs_iree
def test_convolutions_of_a_dynamic_batch_reach_matrix_instructions(tmp_path, importer_in_process):
    model = nn.Sequential(
        nn.Conv2d(6, 10, (3, 2), stride=(2, 1), padding=1, groups=2),
        nn.Flatten(2),
        nn.Conv1d(10, 7, 1, stride=2),
    )
    x = torch.randn(2, 6, 7, 5)
    model = ptq.quantize(model, [x], models.recipe("e4m3fn"))
    compiled = ptq.export_onnx(model, x, tmp_path / "m.onnx", "iree", half=False).iree
    assert not compiled.missed and compiled.work["call"].sizes == {"batch": 2}
    assert compiled.work["call"].multiply_adds == {"fp8": 2 * (24 * 10 * 18 + 12 * 7 * 10)}


@needs_iree
def test_attention_of_any_length_in_bfloat16(tmp_path, importer_in_process):
    x = {"input_ids": torch.randint(20, (2, 12))}
    model = ptq.quantize(AttendsToTokens(), [x], models.recipe(attention={"centre": False}))
    shapes = {"input_ids": (1, "length")}
    verdict = ptq.export_onnx(
        model, x, tmp_path / "m.onnx", "iree", shapes=shapes, half=torch.bfloat16
    )
    assert (verdict.iree.attention, verdict.iree.dtype) == (("qk", "pv"), "bfloat16")
    assert not verdict.iree.missed
    assert {"qk", "pv"} <= {record.name for record in verdict.layers if record.check == "iree"}


@needs_iree
def test_an_sdxl_unet(tmp_path, monkeypatch, importer_in_process):
    """End to end. The tests above have each kind of layer, and attention, in IREE's lockstep."""
    monkeypatch.setattr(iree_checks, "_check_in_lockstep", lambda *_: None)
    extra = {"text_embeds": torch.randn(2, 16), "time_ids": torch.rand(2, 6) * 64}
    batch = {
        "sample": torch.randn(2, 4, 8, 8),
        "timestep": torch.tensor(500.0),
        "encoder_hidden_states": torch.randn(2, 12, 64),
        "added_cond_kwargs": extra,
    }
    one_level = {"down_block_types": ("CrossAttnDownBlock2D",), "block_out_channels": (16,)}
    one_level["mid_block_type"] = None  # it repeats the down block's layers, at the same shapes
    whole = sdxl().unet
    unet = type(whole).from_config(whole.config, up_block_types=("UpBlock2D",), **one_level)
    model = ptq.quantize(unet, [batch], {"extends": "fp8-mi300", "attention": "e4m3fnuz"})
    compiled = export_fixed(model, batch, tmp_path / "m.onnx").iree
    assert len(compiled.missed) < compiled.layers / 2 and all(compiled.missed.values())
    assert len(compiled.attention) == 4 and not compiled.missed.keys() & compiled.attention


@needs_iree
def test_a_layer_that_misses_the_instructions_is_found_in_the_assembly(
    tmp_path, monkeypatch, importer_in_process
):
    """A Relu on codes that are never negative keeps the Cast apart."""
    monkeypatch.setattr(iree_checks, "_check_in_lockstep", lambda *_: None)
    model = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 32))
    x, path = torch.randn(32, 32), tmp_path / "m.onnx"
    export_without_iree(ptq.quantize(model, [x]), x, path)
    proto = onnx.load(path)
    index, product = [(i, n) for i, n in enumerate(proto.graph.node) if n.op_type == "MatMul"][1]
    relu = onnx.helper.make_node("Relu", [product.input[0]], ["apart"])
    product.input[0] = "apart"
    proto.graph.node.insert(index, relu)
    onnx.save(proto, path)
    verdict = ptq.verify(model, [x], path)
    assert verdict.ok and list(verdict.iree.missed) == ["2"]
    assert verdict.iree.work["call"].multiply_adds == {
        "fp8": 32**3,
        "other quantized layers": 32**3,
    }


def test_without_the_extra_it_says_that_iree_was_not_run(tmp_path, monkeypatch):
    monkeypatch.setattr(iree_tools, "is_installed", lambda: False)
    model, path = ptq.quantize(models.mlp(), models.mlp_batches()), tmp_path / "m.onnx"
    with pytest.warns(match="IREE was not run"):
        verdict = ptq.export_onnx(model, x := torch.randn(5, 12), path, "iree")
    assert verdict.iree is None and not [r for r in verdict.layers if "iree" in r.check]
    assert onnxruntime.InferenceSession(path).get_inputs()[0].shape == ["batch", 12]

    proto = onnx.load(path)  # ONNX Runtime saturates by itself, so only the rule can see this
    clip = next(node for node in proto.graph.node if node.op_type == "Clip")
    clip.op_type, clip.input[:] = "Identity", clip.input[:1]
    onnx.save(proto, path)
    assert "needs a Clip" in str(ptq.verify(model, [x], path))


def test_other_formats_are_refused_by_name(tmp_path):
    model = ptq.quantize(models.mlp(), models.mlp_batches(), models.recipe("e5m2"))
    with pytest.raises(ptq.PtqError, match="IREE cannot represent the format e5m2"):
        ptq.export_onnx(model, torch.randn(5, 12), tmp_path / "m.onnx", "iree")


class FloatProducts(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.up = nn.Linear(6, 10), nn.ConvTranspose1d(5, 4, 3, stride=2)
        self.matrix = nn.Parameter(torch.randn(21, 7))

    def forward(self, x):
        x = self.up(self.layer(x))
        return torch.einsum("...id,...jd->...ij", x, x), x @ self.matrix


def test_multiply_adds_are_those_that_pytorch_counts(tmp_path, monkeypatch):
    monkeypatch.setattr(iree_tools, "is_installed", lambda: False)
    model, x, path = FloatProducts(), torch.randn(3, 5, 6), tmp_path / "m.onnx"
    with FlopCounterMode(display=False) as counter:
        model(x)
    ptq.quantize(model, [x], models.recipe(include=["layer"]))
    with pytest.warns(match="IREE was not run"):
        ptq.export_onnx(model, x, path, "iree", half=False)
    graph = Graph(path)
    with torch.no_grad():
        work = work_of({"layer": model.layer}, graph, Probes(model, graph, [as_batch(x)]), {})
    counts = work["call"].multiply_adds
    assert 2 * sum(counts.values()) == counter.get_total_flops()
    assert counts["float32 products of activations"] == 3 * 4 * 4 * 21


@needs_iree
def test_the_guard_of_a_deep_decoders_many_inputs_loads_and_refuses(tmp_path, importer_in_process):
    """IREE passes each flag of a condition to a kernel, and a kernel takes at most 64."""
    xs = [ir.val(f"x{i}", ir.DataType.FLOAT, ir.Shape(["batch", "past"])) for i in range(70)]
    node = ir.node("Neg", xs[:1], outputs=[ir.val("y", ir.DataType.FLOAT, xs[0].shape)])
    graph = ir.Graph(xs, node.outputs, nodes=[node], opset_imports={"": 19}, name="main")
    model = ir.Model(graph, ir_version=10)
    enforce(graph, Interface.of(model))
    ir.save(model, tmp_path / "m.onnx")
    inputs = {x.name: torch.ones(2, 3) for x in xs}
    session = iree_tools.cpu_session(
        iree_tools.imported(tmp_path / "m.onnx", tmp_path), types_of(inputs), "y"
    )
    assert torch.equal(session.run(inputs)["y"], -inputs["x0"])
    for shape in ((2, 4), (3, 2)):
        with pytest.raises(ptq.PtqError, match="this file needs"):
            session.run(inputs | {"x69": torch.ones(shape)})
