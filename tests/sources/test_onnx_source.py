"""A float ONNX file as the source. ONNX Runtime, on the untouched file, is the reference."""

import json
import os
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from PIL import Image

import ptq
from ptq.models.graphs.model import blocks_of
from ptq.models.loading import ModelOptions, load_float_model
from tests import models
from tests.sources import graphs

MLP = (
    "(float[n, 16] x) => (float[n, 8] y)",
    "h = MatMul(x, a) r = Relu(h) y = Gemm<transB=1>(r, b, c)",
)
MLP_WEIGHTS = {"a": (16, 96), "b": (8, 96), "c": (8,)}


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("data.npz", x=torch.randn(48, 16).numpy())


def loaded(source):
    return load_float_model(ModelOptions(str(source), device="cpu"))


def there_and_back(cli, source, data, *options):
    """Calibrate and export. Returns calibration's result."""
    made = cli("calibrate", "--model", source, "--data", data, "--out", "q", "--json", *options)
    assert made.code == 0, made.err
    written = cli("export", "q", "--out", "out.onnx")
    assert written.code == 0, written.err
    return made.json


def assert_close_to(source, most, **inputs):
    assert graphs.interface("out.onnx") == graphs.interface(source)
    for found, expected in zip(
        graphs.run("out.onnx", **inputs), graphs.run(source, **inputs), strict=True
    ):
        assert found.shape == expected.shape and 0 < models.distance(found, expected) < most


def text_folder(write):
    Path("model/onnx").mkdir(parents=True)
    models.tokenizer().save_pretrained("model")
    write("model/onnx/model.onnx", len(models.tokenizer()))
    Path("text.txt").write_text("\n".join(models.sentences(80)))


def test_every_command_takes_an_old_encoder_with_shared_weights(cli):
    text_folder(graphs.encoder)
    made = there_and_back(cli, "model", "text.txt", "--target", "onnxruntime")
    assert made["weights_share"] == 1 and made["layers_quantized"] == 5
    assert set(json.loads(Path("q/ptq.json").read_text())["layers"]) == set("qkvo")
    ids, mask = np.arange(14).reshape(2, 7), np.arange(7) < np.array([[7], [4]])
    for own in (mask, mask | True):  # attention has a kernel for each
        assert_close_to(
            "model/onnx/model.onnx", 0.03, input_ids=ids, attention_mask=own.astype("i8")
        )
    assert [node.op_type for node in onnx.load("out.onnx").graph.node].count("If") == 2
    data = "--data", "text.txt", "--samples", 8
    in_torch, in_onnx = (
        cli("eval", "q", *data, *more, "--json").json for more in ([], ["--onnx", "out.onnx"])
    )
    assert 0.999 < in_torch["cosine"] < 1 and abs(in_onnx["cosine"] - in_torch["cosine"]) < 1e-4
    for command in ("verify", "report"):
        assert cli(command, "q", *data, "--onnx", "out.onnx").code == 0
    assert cli("bench", "q", "--onnx", "out.onnx", "--batch-size", 1, "--json").json["onnx_bytes"]
    assert "ONNX" in cli("export", "q", "--target", "sharktank", "--out", "served").err
    assert os.getcwd() not in Path("q/ptq.json").read_text()


@pytest.mark.parametrize(("bits", "most"), [(8, 0.1), (4, 0.25)])
def test_a_decoder_keeps_its_past_and_its_tie(cli, bits, most):
    text_folder(graphs.decoder)
    options = "--target", "onnxruntime", "--bits", bits, "--seq-len", 16, "--samples", 16
    made = there_and_back(cli, "model/onnx/model.onnx", "text.txt", *options)
    assert made["distance"]["kl"] > 0 and len(blocks_of(model := loaded("model"))) > 2
    assert model.get_output_embeddings().weight is model.get_submodule("tokens").weight
    assert bits == 4 or made["folding"]["folded"] >= 8  # into the norms, but never into a cache
    past = {
        x: np.random.randn(1, 2, 3, 16).astype("f4") for x, *_ in graphs.interface("out.onnx")[3:7]
    }
    step = {"input_ids": [[5]], "attention_mask": [[1] * 4], "position_ids": [[3]]}
    assert_close_to("model/onnx/model.onnx", most, **step, **past)
    assert cli("eval", "q", "--data", "text.txt", "--seq-len", 16, "--onnx", "out.onnx").code == 0


CONVOLUTIONS = """
    a = Conv<strides=[2, 2], auto_pad="SAME_UPPER">(picture, w1)
    n = BatchNormalization(a, gain, shift, shift, variance)
    r = Relu(n)
    squares = ReduceL2<axes=[1, 2, 3]>(direction)
    w2 = Div(direction, squares)
    b = Conv<pads=[1, 0, 2, 1], group=2>(r, w2, shift)
    c = ConvTranspose<strides=[2, 2], pads=[0, 1, 1, 1], output_padding=[1, 0]>(b, w3)
    p = MaxPool<kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1]>(c)
    g = GlobalAveragePool(p)
    f = Flatten(g)
    scores = Gemm<alpha=0.5, beta=2.0>(f, w4, last)
"""


@pytest.mark.parametrize("target", ["onnxruntime", "iree", "migraphx", "tensorrt"])
def test_convolutions_take_pictures_for_every_target(cli, target):
    size = models.image_processor()(Image.new("RGB", (40, 40)))["pixel_values"][0].shape[-1]
    weights = {
        "w1": (16, 3, 3, 3),
        "direction": (16, 8, 3, 3),
        "w3": (16, 12, 3, 3),
        "w4": (12, 20),
    }
    weights |= {"gain": (16,), "shift": (16,), "variance": np.full(16, 0.1, "f4"), "last": (1, 20)}
    signature = f"(float[1, 3, {size}, {size}] picture) => (float[1, 20] scores)"
    graphs.written("net.onnx", signature, CONVOLUTIONS, 11, **weights)
    models.image_processor().save_pretrained(".")
    Path("pictures").mkdir()
    for i in range(12):
        Image.fromarray(np.random.default_rng(i).integers(256, size=(40, 40, 3), dtype="u1")).save(
            f"pictures/{i}.png"
        )
    made = there_and_back(cli, "net.onnx", "pictures", "--target", target)
    assert (made["layers_quantized"], made["weights_share"]) == (4, 1)
    assert {p.key: p.value for p in onnx.load("out.onnx").metadata_props}["author"] == "someone"
    if target == "onnxruntime":
        assert_close_to(
            "net.onnx", 0.05, picture=np.random.uniform(-1, 1, (1, 3, size, size)).astype("f4")
        )


def test_subgraphs_and_the_runtimes_own_operators_are_kept_and_listed(cli):
    body = """
        h = MatMul(x, a)
        g = com.microsoft.FastGelu(h)
        n = SimplifiedLayerNormalization(g, gain)
        total = ReduceSum<keepdims=0>(x)
        positive = Greater(total, zero)
        y = If(positive) <
            then_branch = yes () => (float[] one) { one = MatMul(n, b) },
            else_branch = no () => (float[] other) {
                other = com.microsoft.FusedMatMul<alpha=2.0>(n, b)
            }
        >
    """
    weights = {"a": (16, 32), "b": (32, 8), "gain": (32,), "zero": np.float32(0)}
    graphs.written("m.onnx", MLP[0], body, 14, ', "com.microsoft": 1', **weights)
    made = there_and_back(cli, "m.onnx", "data.npz", "--recipe", "int8")
    assert made["skipped"] == [
        {"name": "b", "reason": "it is read in a subgraph of If", "weights": 256}
    ]
    for sign in (1, -1):
        assert_close_to("m.onnx", 0.05, x=sign * np.random.rand(3, 16).astype("f4"))
    assert (
        "not a standard operator"
        in cli("export", "q", "--target", "tensorrt", "--out", "t.onnx").err
    )


def test_a_fold_leaves_alone_what_a_branch_not_taken_reads(cli):
    body = """
        n = LayerNormalization(x, gain) h = MatMul(n, a) usual = Gemm<transB=1>(h, b, c)
        y = If(flag) <
            then_branch = yes () => (float[] one) { one = MatMul(n, other) },
            else_branch = no () => (float[] two) { two = Identity(usual) }
        >
    """
    signature, gain = (
        "(float[n, 16] x, bool flag) => (float[n, 8] y)",
        np.geomspace(0.1, 9, 16, dtype="f4"),
    )
    graphs.written("m.onnx", signature, body, 17, gain=gain, other=(16, 8), **MLP_WEIGHTS)
    np.savez("data.npz", x=np.random.randn(48, 16), flag=False)
    there_and_back(cli, "m.onnx", "data.npz", "--target", "onnxruntime")
    inputs = {"x": np.random.randn(3, 16).astype("f4"), "flag": True}
    torch.testing.assert_close(graphs.run("out.onnx", **inputs), graphs.run("m.onnx", **inputs))


def test_tensorflows_forms_are_read_as_onnx_runtime_reads_them():
    body = """
        a = ConvTranspose<strides=[2, 2], output_shape=[10, 12]>(x, w)
        b = ConvTranspose<strides=[2, 1], auto_pad="SAME_LOWER">(a, v)
        y = Resize<coordinate_transformation_mode="tf_half_pixel_for_nn", nearest_mode="floor">(
            b, none, scales
        )
    """
    weights = {
        "w": (4, 4, 3, 3),
        "v": (4, 4, 3, 2),
        "none": np.zeros(0, "f4"),
        "scales": np.float32([1, 1, 2, 0.5]),
    }
    graphs.written("m.onnx", "(float[1, 4, 5, 6] x) => (float[1, 4, h, w] y)", body, 11, **weights)
    model, x = loaded("m.onnx"), torch.randn(1, 4, 5, 6)
    assert sum(isinstance(m, torch.nn.ConvTranspose2d) for m in model.modules()) == 2
    torch.testing.assert_close(model(x)["y"], graphs.run("m.onnx", x=x)[0])


def test_float16_keeps_its_inputs_its_outputs_and_its_size(cli):
    weights = {k: (np.random.randn(*shape) / 8).astype("f2") for k, shape in MLP_WEIGHTS.items()}
    graphs.written("m.onnx", MLP[0].replace("float", "float16"), MLP[1], **weights)
    there_and_back(cli, "m.onnx", "data.npz", "--recipe", "int8", "--set", "exclude=[b]")
    assert_close_to("m.onnx", 0.03, x=np.random.randn(3, 16).astype("f2"))
    stored = {tuple(t.dims): t.data_type for t in onnx.load("out.onnx").graph.initializer}
    assert stored[8, 96] == onnx.TensorProto.FLOAT16


def test_random_nodes_stay_random_and_an_input_may_lack_a_batch_axis(cli):
    body = """
        h = MatMul(x, a) noise = RandomNormalLike(h) loud = Mul(noise, level) r = Add(h, loud)
        y = Gemm<transB=1>(r, b, c)
    """
    graphs.written(
        "m.onnx", "(float[n, 16] x, float[96] level) => (float[n, 8] y)", body, **MLP_WEIGHTS
    )
    np.savez("data.npz", x=np.random.randn(48, 16), level=np.full(96, 0.3))
    there_and_back(cli, "m.onnx", "data.npz", "--recipe", "int8")
    assert "RandomNormalLike" in {node.op_type for node in onnx.load("out.onnx").graph.node}
    assert (
        cli("eval", "q", "--data", "data.npz", "--onnx", "out.onnx", "--json").json["cosine"]
        > 0.999
    )
    assert_close_to("m.onnx", 0.05, x=np.random.randn(3, 16).astype("f4"), level=np.zeros(96, "f4"))


def test_a_length_that_depends_on_values_needs_quality_none(cli):
    body = """
        h = MatMul(x, a) size = ReduceL1<keepdims=0>(h) end = Mul(size, many)
        y = Range(zero, end, one)
    """
    numbers = {"many": np.float32(100), "zero": np.float32(0), "one": np.float32(1)}
    graphs.written("m.onnx", "(float[1, 16] x) => (float[n] y)", body, a=(16, 96), **numbers)
    refused = cli("calibrate", "--model", "m.onnx", "--data", "data.npz", "--out", "q")
    assert refused.code == 2 and "depends on its values" in refused.err
    assert there_and_back(cli, "m.onnx", "data.npz", "--set", "quality=none")["distance"] is None


def test_the_ceiling_finds_the_layer_that_the_graph_magnifies(cli):
    body = """
        h = MatMul(x, a) w = Mul(h, far) s = Sin(w)
        k = MatMul(x, d) r = Add(s, k) y = Gemm<transB=1>(r, b, c)
    """
    graphs.written("m.onnx", MLP[0], body, d=(16, 96), far=np.float32(300), **MLP_WEIGHTS)
    made = there_and_back(cli, "m.onnx", "data.npz", "--recipe", "int8")
    assert [each["name"] for each in made["skipped"]] == ["a"] and made["repairs"]
    assert_close_to("m.onnx", 0.05, x=np.random.randn(3, 16).astype("f4"))


def with_external_data(folder):
    Path(folder).mkdir()
    model = graphs.written(f"{folder}/m.onnx", *MLP, **MLP_WEIGHTS)
    onnx.save(
        model, f"{folder}/m.onnx", save_as_external_data=True, location="w.bin", size_threshold=0
    )
    return onnx.load(f"{folder}/m.onnx", load_external_data=False)


def test_external_data_is_read_and_never_overwritten(cli):
    with_external_data("model")
    Path("model/config.json").write_text('{"password": "of another program"}')
    there_and_back(cli, "model", "data.npz", "--recipe", "int8")
    assert_close_to("model/m.onnx", 0.05, x=np.random.randn(3, 16).astype("f4"))
    assert not Path("q/config.json").exists()
    before = Path("model/m.onnx").read_bytes()
    assert cli("export", "q", "--out", "model/m.onnx", "--overwrite").code == 2
    assert Path("model/m.onnx").read_bytes() == before


def test_external_data_may_lie_in_the_hubs_cache(cli):
    with_external_data("blobs")
    (snapshot := Path("models--a--b/snapshots/main")).mkdir(parents=True)
    Path("blobs").rename("models--a--b/blobs")
    for number, name in enumerate(("m.onnx", "w.bin")):
        Path("models--a--b/blobs", name).rename(f"models--a--b/blobs/{number}")
        (snapshot / name).symlink_to(f"../../blobs/{number}")
    there_and_back(cli, snapshot, "data.npz", "--recipe", "int8")
    assert_close_to(snapshot / "m.onnx", 0.05, x=np.random.randn(3, 16).astype("f4"))


@pytest.mark.parametrize("location", ["../private.bin", "{cwd}/private.bin", "link.bin"])
def test_external_data_never_leads_out_of_the_folder(location):
    model = with_external_data("model")
    Path("model/w.bin").rename("private.bin")
    Path("model/link.bin").symlink_to(Path("private.bin").absolute())
    for tensor in model.graph.initializer:
        tensor.external_data[0].value = location.format(cwd=os.getcwd())
    Path("model/m.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(ptq.PtqError, match="outside its own folder"):
        loaded("model/m.onnx")


def test_bad_input_is_refused_by_name(cli):
    def refusal(model, data="data.npz", *more):
        result = cli("calibrate", "--model", model, "--data", data, "--out", "q", *more)
        assert result.code == 2 and not Path("q").exists()
        return result.err

    graphs.written("m.onnx", *MLP, **MLP_WEIGHTS)
    Path("cut.onnx").write_bytes(Path("m.onnx").read_bytes()[:300])
    body = "codes, step, zero = DynamicQuantizeLinear(x) y = DequantizeLinear(codes, step, zero)"
    graphs.written("int8.onnx", MLP[0], body)
    np.savez("wide.npz", x=np.zeros((9, 17)))
    np.savez("two.npz", x=np.zeros((9, 16)), z=np.zeros(9))
    Path("text.txt").write_text("Some text.")
    assert "already quantized: it has a DynamicQuantizeLinear" in refusal("int8.onnx")
    assert "truncated" in refusal("cut.onnx") and "does not exist" in refusal("none.onnx")
    assert "several ONNX files: cut.onnx, int8.onnx, m.onnx" in refusal(".")
    assert "takes x as [any, 16], and got [1, 17]" in refusal("m.onnx", "wide.npz")
    assert "holds z, but the graph takes x" in refusal("m.onnx", "two.npz")
    assert "has to be a file of tensors" in refusal("m.onnx", "text.txt")
    assert "comes back as ONNX" in refusal("m.onnx", "data.npz", "--target", "sharktank")


def test_a_wrong_reading_of_the_file_is_caught(cli, monkeypatch):
    from ptq.execution.onnx_operators import OPERATORS

    graphs.written("m.onnx", *MLP, **MLP_WEIGHTS)
    monkeypatch.setitem(OPERATORS, "Relu", lambda x: x.abs())
    result = cli("calibrate", "--model", "m.onnx", "--data", "data.npz", "--out", "q")
    assert result.code == 2 and "differs from ONNX Runtime's" in result.err


def test_a_graph_that_magnifies_rounding_is_read_node_by_node(cli, monkeypatch):
    from ptq.execution.onnx_operators import OPERATORS

    body = "h = MatMul(x, a) r = Relu(h) w = Mul(r, far) s = Sin(w) y = Gemm<transB=1>(s, b, c)"
    graphs.written("m.onnx", MLP[0], body, far=np.float32(1e6), **MLP_WEIGHTS)
    command = "calibrate", "--model=m.onnx", "--data=data.npz", "--set=quality=none", "--out=q"
    monkeypatch.setitem(OPERATORS, "Relu", lambda x: x.relu() * 1.1)
    assert "by 0.1 of the value 'r'" in cli(*command).err
    monkeypatch.setitem(OPERATORS, "Relu", lambda x: x.relu() * 1.00001)
    assert (made := cli(*command)).code == 0 and "magnifies rounding" in made.err
