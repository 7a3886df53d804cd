"""What makes tracing quicker must not change the graph."""

from pkgutil import resolve_name

import torch
from torch import nn

import ptq
from ptq.export.onnx.trace import shortcuts


class Promoting(nn.Module):
    """It mixes dtypes, sizes and Python's numbers, for which ONNX needs casts."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 8)

    def forward(self, x):
        steps = torch.arange(x.shape[1])[:, None]
        return self.layer(x * steps + (x > 0) * 2) / x.shape[1] + (x.double() * x).float()


def test_the_shortcuts_fit_this_torch_and_are_undone():
    def current():
        return [resolve_name(path.replace(":", ".")) for path in shortcuts._SHORTCUTS]

    before = current()
    with shortcuts.shortcuts():
        assert all(new != old for new, old in zip(current(), before, strict=True))
    assert current() == before


def test_the_file_is_the_same_without_them(tmp_path, monkeypatch):
    x = torch.randn(2, 5, 8)
    model = ptq.quantize(Promoting(), [x], {"extends": "int8", "quality": None})
    ptq.export_onnx(model, x, tmp_path / "quick.onnx")
    monkeypatch.setattr(shortcuts, "_SHORTCUTS", {})
    ptq.export_onnx(model, x, tmp_path / "plain.onnx")
    assert (tmp_path / "quick.onnx").read_bytes() == (tmp_path / "plain.onnx").read_bytes()
