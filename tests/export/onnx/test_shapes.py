"""A file is right on every input that it runs on, and runs wherever the tracer's guards allow."""

import itertools
import warnings

import onnx
import onnx_ir as ir
import onnxruntime
import pytest
import torch
import transformers as hf
from torch import nn

import ptq
from ptq.export.onnx.interface import Interface, as_text
from ptq.export.onnx.nodes.guards import enforce
from ptq.export.onnx.trace.axes import parse_shapes
from tests import models
from tests.commands.refusals import assert_refused
from tests.export.onnx.test_onnx import interface

onnxruntime.set_default_logger_severity(4)


class Between(nn.Module):
    """Two layers around a function of the inputs."""

    def __init__(self, function):
        super().__init__()
        self.a, self.b, self.function = nn.Linear(6, 6), nn.Linear(6, 3), function

    def forward(self, x, y=None):
        return self.b(self.function(self.a(x), *([] if y is None else [y])))


def exported(model, example, path, **options):
    ptq.export_onnx(ptq.quantize(model.eval(), [example], "int8"), example, path, **options)
    return onnxruntime.InferenceSession(path)


def runs(session, model, *inputs):
    """Whether the file takes the inputs. If it does, it has to be right."""
    feeds = {value.name: x.numpy() for value, x in zip(session.get_inputs(), inputs, strict=True)}
    try:
        found = torch.from_numpy(session.run(None, feeds)[0])
    except Exception:
        return False
    assert models.distance(found, model(*inputs)) < 0.02, [x.shape for x in inputs]
    return True


def shapes_of(path):
    return interface(onnx.load(path).graph.input)


@pytest.mark.parametrize(
    "takes_the_branch",
    [
        lambda b, n: n <= 20,
        lambda b, n: n > 1,
        lambda b, n: b != 1,
        lambda b, n: n % 4 == 0,
        lambda b, n: n != 7,
        lambda b, n: b * n < 40,
        lambda b, n: n > b,
        lambda b, n: n // 5 == 2,
        lambda b, n: n * n > 50,
        lambda b, n: b > 1 or n > 1,
    ],
)
def test_it_runs_exactly_where_the_model_takes_the_traced_branch(takes_the_branch, tmp_path):
    model = Between(lambda h: h if takes_the_branch(*h.shape[:2]) else -h)
    session = exported(model, torch.randn(2, 12, 6), tmp_path / "m.onnx")
    for b, n in itertools.product((1, 2, 3, 13), (1, 2, 4, 7, 12, 14, 20, 21, 64)):
        found = runs(session, model, torch.randn(b, n, 6))
        if b > 1 or found:  # `b > 1 or` stops at b, so a batch of 1 may be refused whole
            assert found == takes_the_branch(b, n), (b, n)


@pytest.mark.parametrize(
    "condition",
    [
        [">", ["/", "a", "b"], 1.5],
        ["==", ["//", ["+", "a", -7], "b"], -1],
        ["==", ["%", ["**", "a", 2], "b"], 1],
        ["==", ["int", ["**", "a", 0.5]], ["min", "b", 2]],
        ["!=", ["ceil", ["*", "a", 0.5]], ["floor", ["/", ["max", "b", 3], 2]]],
    ],
    ids=as_text,
)
def test_the_guard_computes_what_python_does(condition):
    x = ir.val("x", ir.DataType.FLOAT, ["a", "b"])
    node = ir.node("Neg", [x], outputs=[ir.val("y", ir.DataType.FLOAT, ["a", "b"])])
    graph = ir.Graph([x], node.outputs, nodes=[node], opset_imports={"": 19}, name="g")
    admitted = Interface({"x": ("a", "b")}, (condition,), {"a": 2, "b": 2})
    enforce(graph, admitted)
    proto = ir.to_proto(ir.Model(graph, ir_version=10))
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    sizes = list(itertools.product(range(1, 9), repeat=2))
    found = [runs(session, torch.neg, torch.ones(size)) for size in sizes]
    assert found == [admitted.admits({"a": a, "b": b}) for a, b in sizes]
    assert set(found) == {True, False}


def test_the_runtime_says_which_sizes_the_file_needs(tmp_path):
    model = Between(lambda h: h[:, -20:] if h.shape[1] > 20 else h)
    session = exported(model, torch.randn(2, 12, 6), tmp_path / "m.onnx")
    with pytest.raises(Exception, match=r"this file needs .*sequence <= 20"):
        session.run(None, {"x": torch.randn(2, 21, 6).numpy()})


def test_a_file_that_has_lost_its_guard_fails(tmp_path):
    model, x = Between(lambda h: h if h.shape[1] <= 300 else -h), torch.randn(2, 12, 6)
    exported(model, x, path := tmp_path / "m.onnx")
    proto = onnx.load(path)
    guard = next(node for node in proto.graph.node if node.name.startswith("this file needs"))
    guard.op_type, guard.input[:] = "Identity", guard.input[:1]
    onnx.save(proto, path)
    assert "sequence 301" in str(ptq.verify(model, [x], path))


def test_an_example_on_a_branch_for_size_one_still_runs(tmp_path):
    model, x = Between(lambda h: -h if len(h) == 1 else h), torch.randn(1, 5, 6)
    with pytest.warns(match="fixes the batch size"):
        session = exported(model, x, tmp_path / "m.onnx")
    assert runs(session, model, x) and runs(session, model, torch.randn(1, 9, 6))
    assert not runs(session, model, torch.randn(2, 5, 6))


@pytest.mark.parametrize(
    ("function", "y_shape", "takes_other_sizes"),
    [
        (lambda h, y: h + y.mean(1, keepdim=True), ["batch", "y_sequence", 6], True),
        (lambda h, y: h + y.mean((0, 1)), ["y_batch", "y_sequence", 6], True),
        (lambda h, y: h * y, ["batch", "sequence", 6], False),
    ],
)
def test_equal_axes_are_tied_only_if_the_model_ties_them(
    function, y_shape, takes_other_sizes, tmp_path
):
    model, example = Between(function), (torch.randn(6, 6, 6), torch.randn(6, 6, 6))
    session = exported(model, example, tmp_path / "m.onnx")
    assert shapes_of(tmp_path / "m.onnx") == {"x": ["batch", "sequence", 6], "y": y_shape}
    assert runs(session, model, *example)
    assert runs(session, model, torch.randn(2, 9, 6), torch.randn(2, 1, 6)) == takes_other_sizes


def test_an_encoders_and_a_decoders_lengths_stay_two(tmp_path):
    config = hf.T5Config(vocab_size=64, d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2)
    (batch,) = models.token_batches(1, 1, 12)
    batch |= {f"decoder_{name}": tensor.clone() for name, tensor in batch.items()}
    exported(hf.T5ForConditionalGeneration(config), batch, tmp_path / "m.onnx")
    lengths = [shape[1] for shape in shapes_of(tmp_path / "m.onnx").values()]
    assert lengths[0] == lengths[1] != lengths[2] == lengths[3]


@pytest.mark.parametrize("given_as", [list, lambda xs: lambda model: [model(x) for x in xs]])
def test_an_axis_that_varied_in_calibration_is_dynamic_after_a_reload(given_as, tmp_path):
    def build():
        return nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Conv2d(4, 2, 3, stride=2))

    batches = [torch.randn(2, 3, 12, width) for width in (12, 12, 20)]
    ptq.save(ptq.quantize(build(), given_as(batches), "int8"), tmp_path / "q")
    model = ptq.load(tmp_path / "q", build())
    ptq.export_onnx(model, batches[0], path := tmp_path / "m.onnx")
    assert shapes_of(path) == {"input": ["batch", 3, 12, "width"]}
    assert runs(onnxruntime.InferenceSession(path), model, torch.randn(1, 3, 12, 33))


def test_words_make_an_images_sides_dynamic_and_the_same_word_ties_them(tmp_path):
    model, path = ptq.quantize(models.resnet(), models.image_batches()), tmp_path / "m.onnx"
    for shape, takes_oblong in (
        ((1, 3, "height", "width"), True),
        (("n", 3, "side", "side"), False),
    ):
        ptq.export_onnx(model, models.image_batches()[0], path, shapes={"pixel_values": shape})
        assert shapes_of(path) == {"pixel_values": list(shape)}
        session, logits = onnxruntime.InferenceSession(path), lambda x: model(x).logits
        assert runs(session, logits, torch.randn(1, 3, 50, 50))
        assert runs(session, logits, torch.randn(1, 3, 40, 75)) == takes_oblong


@pytest.mark.parametrize("target", ["onnxruntime", "migraphx", "tensorrt"])
def test_a_mask_and_token_types_follow_the_ids(target, tmp_path):
    model, (batch,) = models.bert(), models.token_batches(1)
    batch["token_type_ids"] = torch.zeros_like(batch["input_ids"])
    ptq.quantize(model, [batch], "fp8-h100")
    with warnings.catch_warnings(action="error", category=ptq.errors.PtqWarning):
        ptq.export_onnx(model, batch, tmp_path / "m.onnx", target, shapes={"input_ids": (3, 40)})
    assert shapes_of(tmp_path / "m.onnx") == {name: [3, 40] for name in batch}


def test_a_recurrent_layers_length_stays_dynamic(tmp_path):
    model = Between(lambda h: model.lstm(h)[0])
    model.lstm = nn.LSTM(6, 6, batch_first=True)
    session = exported(model, torch.randn(2, 7, 6), tmp_path / "m.onnx")
    assert runs(session, model, torch.randn(1, 30, 6))


def test_a_past_of_fixed_length(tmp_path):
    model = ptq.quantize(models.llama(num_hidden_layers=1), batches := models.token_batches())
    shapes = {"input_ids": (1, 1), "attention_mask": (1, 33)}
    ptq.export_onnx(model, batches[0], tmp_path / "m.onnx", with_past=True, shapes=shapes)
    assert shapes_of(tmp_path / "m.onnx")["past_key_values.0.value"] == [1, 2, 32, 8]


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"inputs": (1, 12)}, "the model's inputs are input"),
        ({"input": (12,)}, "has 1 axes, and the input has 2"),
        ({"input": (0, 12)}, "has 0. An axis is a positive number"),
        ({"input": (None, 12)}, "has None"),
        ({"input": "1,12"}, "has to be a tuple"),
        ({"input": (1, 13)}, "do not suit the model: the layer takes 12"),
        ({"input": ("batch", "width")}, "fixes the axis 'width' of input at 12"),
        ([(1, 12)], "maps each input's name"),
    ],
)
def test_wrong_shapes_are_refused(shapes, message, tmp_path):
    model = ptq.quantize(models.mlp(), models.mlp_batches())
    with pytest.raises(ptq.PtqError, match=message):
        ptq.export_onnx(model, torch.randn(4, 12), tmp_path / "m.onnx", shapes=shapes)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("typed", ["x=batch,3", " x = batch, 3 ", "x=(batch, 3)", "x=[batch,3,]"])
def test_a_shape_as_people_type_it(typed):
    assert parse_shapes([typed]) == {"x": ("batch", 3)}


def test_the_commands_print_the_shapes_and_fit_data_to_them(cli, folders, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = ("--data", folders.text, "--samples", 7)
    assert cli("calibrate", "--model", folders.bert, *data, "--out", "q").code == 0
    dynamic = cli("export", "q", "--out", "m.onnx", "--target", "migraphx")
    assert "attention_mask [batch, sequence]" in dynamic.out and "sequence <= 64" in dynamic.out
    assert "migraphx needs static shapes" in dynamic.err and "--shape input_ids=" in dynamic.err

    fixed = cli("export", "q", "--out", "m.onnx", "--shape", "input_ids=3,20", "--json")
    assert fixed.json["shapes"]["attention_mask"] == [3, 20]
    assert cli("verify", "q", "--onnx", "m.onnx", *data).code == 0
    kl = [
        cli("eval", "q", *data, *onnx, "--json").json["kl"] for onnx in ((), ("--onnx", "m.onnx"))
    ]
    assert kl[1] == pytest.approx(kl[0], rel=0.05)

    for flags, message in (
        (("--shape", "1,128"), "NAME=SIZES"),
        (("--shape", "input_ids=1x128"), "commas stand between"),
        (("--shape", "input_ids=1,8", "--shape", "input_ids=1,9"), "twice"),
        (("--shape", "input_ids=1,8", "--format", "comfyui"), "go with --format onnx"),
        (("--last-token",), "goes with --with-past"),
        (("--shape", "input_ids=1,8", "--with-past", "--last-token"), "may be padding"),
    ):
        assert_refused(cli("export", "q", "--out", "other.onnx", *flags), message)
    assert_refused(
        cli("export", "q", "--out", "other.onnx", "--shape", "input_ids=1,65"), "limit of 64"
    )
    assert_refused(cli("bench", "q", "--seq-len", 10**6), "limit of 64")
    assert_refused(cli("bench", "q", "--batch-size", 10**12), "Choose a smaller size")


@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("mlp", {"input": (10**13, 12)}),
        ("resnet", {"pixel_values": (1, 3, 10**7, 10**7)}),
        ("llama", {"input_ids": (10**12, 8)}),
    ],
)
def test_a_size_that_no_machine_holds_is_refused_before_it_is_made(tmp_path, name, shapes):
    make, batches = models.ZOO[name]
    model = ptq.quantize(make(), batches(1), models.recipe("int8"))
    with pytest.raises(ptq.PtqError, match="Choose a smaller size"):
        ptq.export_onnx(model, batches(1)[0], tmp_path / "m.onnx", shapes=shapes)


@pytest.mark.parametrize("recipe", ["int8", "fp8-mi300", models.recipe("int8", "none")], ids=str)
def test_a_layer_applied_to_a_parameter(recipe, tmp_path):
    class Queries(nn.Module):
        def __init__(self):
            super().__init__()
            self.queries, self.a = nn.Parameter(torch.randn(4, 6)), nn.Linear(6, 6)

        def forward(self, x):
            return self.a(x) @ (self.a(self.queries) + self.a(2 * self.queries)).T

    model, x = Queries(), torch.randn(3, 5, 6)
    ptq.export_onnx(ptq.quantize(model, [x], recipe), x, tmp_path / "m.onnx")
    assert runs(onnxruntime.InferenceSession(tmp_path / "m.onnx"), model, torch.randn(1, 9, 6))


def test_probes_leave_no_trace_in_the_model(tmp_path):
    class Forgetful(nn.Sequential):
        gain = 1.0

        def forward(self, x):
            if x.shape[1] < 4:  # for good, as BigBird changes its attention
                self.gain = 2.0
            return self[0](x) * self.gain

    model = Forgetful(nn.Linear(6, 3))
    assert runs(exported(model, x := torch.randn(2, 8, 6), tmp_path / "m.onnx"), model, x)
    assert model.gain == 1.0


def test_reading_a_files_shapes_logs_nothing(tmp_path, caplog):
    exported(Between(torch.relu), torch.randn(4, 6), tmp_path / "m.onnx")
    with caplog.at_level("WARNING"):
        assert Interface.of_file(tmp_path / "m.onnx").free_axes
    assert not [record for record in caplog.records if record.name.startswith("onnx_ir")]
