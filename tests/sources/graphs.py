"""Small float ONNX files, written as other exporters write them."""

import warnings

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import numpy_helper, parser
from torch import nn


def written(path, signature, body, opset=13, domains="", **weights):
    """A graph in ONNX's text form. Each weight is an array, or the shape of a random one."""
    model = parser.parse_model(
        f'<ir_version: 8, opset_import: ["": {opset}{domains}]> g {signature} {{{body}}}'
    )
    generator = np.random.default_rng(0)
    for name, weight in weights.items():
        if isinstance(weight, tuple):
            weight = (generator.normal(size=weight) / np.sqrt(max(weight))).astype(np.float32)
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(weight), name))
    onnx.helper.set_model_props(model, {"author": "someone"})
    onnx.save(model, path)
    return model


def run(path, **inputs):
    outputs = onnxruntime.InferenceSession(path).run(
        None, {k: np.asarray(x) for k, x in inputs.items()}
    )
    return [torch.from_numpy(output) for output in outputs]


def interface(path):
    session = onnxruntime.InferenceSession(path)
    return [(x.name, x.type, len(x.shape)) for x in (*session.get_inputs(), *session.get_outputs())]


def exported(model, inputs, path, axes, opset, outputs):
    """By PyTorch's older exporter, which made most of the files that people have."""
    with warnings.catch_warnings(action="ignore"):
        options = {"input_names": [*inputs], "output_names": outputs, "dynamic_axes": axes}
        torch.onnx.export(
            model.eval(), (*inputs.values(),), path, opset_version=opset, dynamo=False, **options
        )


class Decoder(nn.Module):
    """Two blocks with norms before their layers, a past, and a head that is tied to its table."""

    def __init__(self, vocabulary, width=32):
        super().__init__()
        self.tokens, self.places = nn.Embedding(vocabulary, width), nn.Embedding(64, width)
        self.norm = nn.LayerNorm(width)
        self.h = nn.ModuleList(
            nn.ModuleDict(
                {f"norm_{i}": nn.LayerNorm(width) for i in (1, 2)}
                | {name: nn.Linear(width, width) for name in ("q", "k", "v", "o", "up", "down")}
            )
            for _ in range(2)
        )
        self.tokens.weight.data /= 8
        for norm in (m for m in self.modules() if isinstance(m, nn.LayerNorm)):
            norm.weight.data, norm.bias.data = torch.randn(width).exp(), torch.randn(width) / 8

    def forward(self, input_ids, attention_mask, position_ids, *past):
        x, presents = self.tokens(input_ids) + self.places(position_ids), []
        hidden = position_ids[:, None, :, None] < torch.arange(attention_mask.shape[1])
        mask = -1e4 * (hidden | (attention_mask[:, None, None] == 0)).float()
        for block, keys, values in zip(self.h, past[::2], past[1::2], strict=True):
            y = block.norm_1(x)
            q, k, v = (block[n](y).view(*y.shape[:2], 2, 16).transpose(1, 2) for n in "qkv")
            presents += [k := torch.cat([keys, k], dim=2), v := torch.cat([values, v], dim=2)]
            x = x + block.o(
                ((q @ k.transpose(2, 3) / 4 + mask).softmax(-1) @ v).transpose(1, 2).flatten(2)
            )
            x = x + block.down(block.up(block.norm_2(x)).relu())
        return self.norm(x) @ self.tokens.weight.T / 4, *presents


def decoder(path, vocabulary):
    ids, names = (
        torch.randint(vocabulary, (2, 5)),
        [f"{i}.{k}" for i in (0, 1) for k in ("key", "value")],
    )
    inputs = {
        "input_ids": ids,
        "attention_mask": torch.ones(2, 8).long(),
        "position_ids": ids * 0 + 3,
    }
    inputs |= {f"past_key_values.{name}": torch.randn(2, 2, 3, 16) for name in names}
    axes = {name: {0: "batch", 2 if "past" in name else 1: f"{name[:4]}_length"} for name in inputs}
    exported(
        Decoder(vocabulary), inputs, path, axes, 14, ["logits", *(f"present.{n}" for n in names)]
    )


class Encoder(nn.Module):
    """One block, used twice, with its norm spelled out at an old opset."""

    def __init__(self, vocabulary, width=32):
        super().__init__()
        self.tokens, self.norm = nn.Embedding(vocabulary, width), nn.LayerNorm(width)
        self.q, self.k, self.v, self.o = (nn.Linear(width, width) for _ in range(4))

    def forward(self, input_ids, attention_mask):
        x, mask = self.tokens(input_ids), -1e4 * (1 - attention_mask[:, None, None].float())
        for _ in range(2):
            q, k, v = (layer(x).view(*x.shape[:2], 2, 16) for layer in (self.q, self.k, self.v))
            weights = (q.transpose(1, 2) @ k.permute(0, 2, 3, 1) / 4 + mask).softmax(-1)
            x = self.norm(x + self.o((weights @ v.transpose(1, 2)).transpose(1, 2).flatten(2)))
        return x


def encoder(path, vocabulary):
    inputs = {"input_ids": torch.ones(2, 5).long(), "attention_mask": torch.ones(2, 5).long()}
    axes = {name: {0: "batch", 1: "tokens"} for name in [*inputs, "last_hidden_state"]}
    exported(Encoder(vocabulary), inputs, path, axes, 11, ["last_hidden_state"])
