import sys

import pytest
import torch
from safetensors.torch import save_file

CUSTOM = """
import torch
def build():
    print("a model may print")
    return torch.nn.Sequential(torch.nn.Linear(6, 16), torch.nn.ReLU(), torch.nn.Linear(16, 3))
def nothing():
    return None
"""


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "net.py").write_text(CUSTOM)
    save_file({"x": torch.randn(200, 6)}, "x.safetensors")
    return tmp_path


@pytest.fixture
def short_answers(monkeypatch):
    """A random encoder-decoder never ends its answer, so it would write up to the limit."""
    monkeypatch.setattr("ptq.models.decoding._ANSWER_TOKENS", 8)
