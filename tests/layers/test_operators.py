"""Transposed and three-dimensional convolutions, and the modules that are rebuilt from layers."""

import copy
import itertools
import warnings

import onnxruntime
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import ptq
from ptq.layers.geometry import float_weight, geometry_of
from ptq.layers.multihead import SplitAttention
from ptq.layers.records import record_of
from ptq.layers.rewrites import rewrite_for

CONVOLUTIONS = {
    "upsampling": (lambda: nn.ConvTranspose2d(6, 4, 4, 2, 1), (2, 6, 5, 6)),
    "uneven": (
        lambda: nn.ConvTranspose2d(6, 4, (3, 2), (3, 2), (0, 1), (2, 1), 2, dilation=(1, 2)),
        (2, 6, 5, 6),
    ),
    "cropped past the kernel": (lambda: nn.ConvTranspose1d(6, 4, 2, 3, 3, bias=False), (2, 6, 9)),
    "one tap": (lambda: nn.ConvTranspose1d(6, 6, 1, 2, groups=6), (2, 6, 9)),
    "transposed volume": (lambda: nn.ConvTranspose3d(4, 3, 2, 2), (2, 4, 3, 4, 2)),
    "volume": (lambda: nn.Conv3d(4, 6, (1, 3, 2), (2, 1, 2), 1, groups=2), (2, 4, 4, 5, 6)),
}


def error(found, expected):
    return ((found - expected).norm() / expected.norm()).item()


def in_onnxruntime(path, *inputs):
    session = onnxruntime.InferenceSession(path)
    feeds = {each.name: x.numpy() for each, x in zip(session.get_inputs(), inputs, strict=True)}
    return torch.from_numpy(session.run(None, feeds)[0])


class Many(nn.ModuleList):
    """Several layers, each with an input of its own, so that one export covers them all."""

    def forward(self, *inputs):
        return torch.cat([layer(x).flatten(1) for layer, x in zip(self, inputs, strict=True)], 1)


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_patches_times_the_weight_are_torchs_own_output(name):
    build, shape = CONVOLUTIONS[name]
    layer, x = build().double(), torch.randn(shape).double()
    geometry = geometry_of(layer)
    layer.bias, weight = None, geometry.stock_layout(layer.weight.detach())
    patches = (
        geometry.patches(x).flatten(-1 - geometry.spatial).unflatten(-1, (geometry.groups, -1))
    )
    rows = weight.flatten(1).unflatten(0, (geometry.groups, -1))
    found = torch.einsum("...gi,goi->...go", patches, rows).flatten(-2).movedim(-1, 1)
    torch.testing.assert_close(found, layer(x))
    assert list(found.shape[2:]) == geometry.output_sizes(shape[2:])
    assert float_weight(layer, geometry).shape == geometry.shape


@pytest.mark.parametrize(
    ("recipe", "target", "most"),
    [
        ("fp8-mi300", "iree", 0.06),
        ("fp8-h100", "tensorrt", 0.06),
        ("int8-onnxruntime-fast", "onnxruntime", 0.02),
        (
            {"weights": {"format": "int4", "group_size": 16}, "inputs": {"format": "none"}},
            "onnxruntime",
            0.1,
        ),
    ],
)
def test_convolutions_are_quantized_saved_and_proven(recipe, target, most, tmp_path):
    model = Many(build() for build, _ in CONVOLUTIONS.values()).eval()
    batches = [
        tuple(torch.randn(shape) + 1 for _, shape in CONVOLUTIONS.values()) for _ in range(9)
    ]
    empty, x = copy.deepcopy(model), batches.pop()
    ptq.quantize(model, batches, recipe)
    assert not record_of(model).skipped
    for own, original, each in zip(model, empty, x, strict=True):
        assert error(own(each), original(each)) < most
        torch.testing.assert_close(own(each, qop=True), own(each), atol=1e-4, rtol=1e-4)
        assert own.weight.shape == original.weight.shape
    ptq.save(model, tmp_path / "q")
    assert torch.equal(ptq.load(tmp_path / "q", empty)(*x), model(*x))
    assert ptq.export_onnx(model, x, tmp_path / "m.onnx", target, half=False)


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.up = nn.Conv2d(4, 8, 3, 2, 1), nn.ConvTranspose2d(8, 4, 3, 2, 1)

    def forward(self, x):
        return self.up(self.down(x).relu(), output_size=x.size())


def test_a_transposed_convolution_takes_the_size_of_its_output(tmp_path):
    model = Decoder().eval()
    original, batches = copy.deepcopy(model), [torch.randn(2, 4, n, n + 1) for n in (7, 8) * 5]
    ptq.quantize(model, batches, "int8-best")
    assert not record_of(model).skipped
    ptq.export_onnx(model, batches[0], tmp_path / "m.onnx")
    for x in batches[:2]:
        assert error(model(x), original(x)) < 0.03
        assert error(in_onnxruntime(tmp_path / "m.onnx", x), original(x)) < 0.03
    with pytest.raises(ptq.PtqError, match="cannot give an output of size"):
        model.up(torch.randn(1, 8, 4, 4), [9, 9])


def test_a_target_without_them_leaves_them_in_float_or_says_how(tmp_path):
    batches = [torch.randn(2, 4, 7, 7) for _ in range(9)]
    with pytest.warns(UserWarning, match="50% of the weights stay in float: up"):
        ptq.quantize(Decoder().eval(), batches, target="sharktank")
    with pytest.raises(ptq.PtqError, match="Calibrate with --target sharktank"):
        ptq.export_quant_params(ptq.quantize(Decoder().eval(), batches), tmp_path / "out")


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"batch_first": True, "bias": False},
        {"kdim": 6, "vdim": 10, "add_bias_kv": True, "add_zero_attn": True},
    ],
)
def test_split_attention_is_torchs_own(settings):
    fused = nn.MultiheadAttention(8, 2, **settings).double().eval()
    for parameter in fused.parameters():
        nn.init.normal_(parameter)
    split = SplitAttention(fused).eval()
    for batch, pairs, keys, weights in itertools.product([3, None], range(3), range(2), range(3)):

        def tokens(length, width):
            shape = (batch, length) if fused.batch_first else (length, batch)  # noqa: B023
            return torch.randn(*filter(None, shape), width).double()

        inputs = tokens(4, 8), tokens(5, fused.kdim), tokens(5, fused.vdim)
        later, added = torch.ones(4, 5).triu(1).bool(), torch.randn(2 * (batch or 1), 4, 5).double()
        padding = torch.arange(5) > torch.randint(5, (batch, 1) if batch else (1,))
        options = {"need_weights": bool(weights), "average_attn_weights": weights == 1}
        options |= {
            "attn_mask": (None, later, added)[pairs],
            "key_padding_mask": (None, padding)[keys],
        }
        with warnings.catch_warnings(action="ignore"):  # of masks of two types
            torch.testing.assert_close(split(*inputs, **options), fused(*inputs, **options))


def test_a_whole_transformer_is_quantized_on_its_fast_path_too(tmp_path):
    model = nn.Transformer(32, 2, 1, 1, 32, batch_first=True).eval()
    padding = torch.arange(6) >= torch.tensor([[6], [4], [5]])
    masks = {"src_key_padding_mask": padding, "memory_key_padding_mask": padding}
    batches = [
        {"src": torch.randn(3, 6, 32), "tgt": torch.randn(3, 5, 32), **masks} for _ in range(9)
    ]
    empty, batch = copy.deepcopy(model), batches.pop()
    expected = model(**batch)
    ptq.quantize(model, batches, "int8")
    assert not record_of(model).skipped
    with torch.no_grad():  # where torch would take its fused path
        fast = model(**batch)
    assert torch.equal(fast, model(**batch)) and 1e-4 < error(fast, expected) < 0.03
    ptq.save(model, tmp_path / "q")
    assert torch.equal(ptq.load(tmp_path / "q", empty)(**batch), fast)
    assert ptq.export_onnx(model, batch, tmp_path / "m.onnx")


def test_attention_that_stays_in_float_is_put_back():
    model = nn.Sequential(nn.TransformerEncoderLayer(16, 2, 16)).eval()
    ptq.quantize(model, [torch.randn(5, 3, 16)] * 4, {"exclude": "0.self_attn.*", "quality": None})
    assert type(model[0].self_attn) is nn.MultiheadAttention and not record_of(model).rewritten


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.LSTM(6, 8, 2, bidirectional=True, proj_size=4),
        lambda: nn.GRU(6, 8, bias=False),
        lambda: nn.RNN(6, 8, nonlinearity="relu"),
    ],
)
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_a_rebuilt_recurrent_layer_is_torchs_own(build):
    rnn, x = build(), torch.randn(5, 3, 6)
    rebuilt, packed = copy.deepcopy(rewrite_for(rnn)(rnn)), pack_padded_sequence(x, [5, 3, 2])
    rebuilt.flatten_parameters()
    assert rebuilt.hidden_size == 8 and isinstance(rebuilt, type(rnn))
    torch.testing.assert_close(rebuilt(x, hx=rnn(x)[1]), rnn(x, rnn(x)[1]), atol=0, rtol=0)
    torch.testing.assert_close(rebuilt(packed)[0].data, rnn(packed)[0].data, atol=0, rtol=0)


class Recurrences(nn.Module):
    """It has no other layer."""

    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(6, 64, batch_first=True, bidirectional=True)
        self.gru = nn.GRU(128, 64, batch_first=True)

    def forward(self, x):
        return self.gru(self.lstm(x)[0])[0]


def test_recurrent_layers_are_stored_in_eight_bits_at_any_length(tmp_path):
    model, batches = Recurrences().eval(), [torch.randn(2, n, 6) for n in range(3, 12)]
    original, empty = copy.deepcopy(model), Recurrences()
    ptq.save(ptq.quantize(model, batches), tmp_path / "q")
    loaded, x = ptq.load(tmp_path / "q", empty), torch.randn(3, 20, 6)
    assert torch.equal(ptq.set_mode(loaded, "qop")(x), model(x))
    assert ptq.export_onnx(loaded, batches[2], tmp_path / "m.onnx")
    assert 1e-4 < error(in_onnxruntime(tmp_path / "m.onnx", x), original(x)) < 0.02
    float_bytes = sum(p.nbytes for p in original.parameters())
    for file in ("q/ptq.safetensors", "m.onnx"):
        assert (tmp_path / file).stat().st_size < 0.4 * float_bytes
    with pytest.raises(ptq.PtqError, match="already quantized"):
        ptq.quantize(model, batches)


def test_a_model_that_notices_a_stand_in_is_refused_until_that_is_excluded():
    class Noticing(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn, self.out = nn.GRU(8, 8), nn.Linear(8, 8)

        def forward(self, x):
            return self.out(self.rnn(x)[0]) * len([*self.rnn.children(), None])

    model, batches = Noticing(), [torch.randn(5, 4, 8) for _ in range(9)]
    with pytest.raises(ptq.PtqError, match="does not give the same once rnn"):
        ptq.quantize(model, batches, "int8")
    assert type(ptq.quantize(model, batches, {"extends": "int8", "exclude": "rnn"}).rnn) is nn.GRU


def test_python_says_when_much_stays_in_float():
    class Scorer(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.pair = nn.Linear(8, 8), nn.Bilinear(8, 8, 3)

        def forward(self, x):
            return self.pair(self.first(x), x)

    batches = [torch.randn(8, 8) for _ in range(9)]
    with pytest.warns(UserWarning, match=r"75% of the weights stay in float: pair \(Bilinear"):
        ptq.quantize(Scorer(), batches, "int8")
    with warnings.catch_warnings(action="error"):
        ptq.quantize(Scorer(), batches, {"extends": "int8", "exclude": "pair"})
