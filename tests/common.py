"""The settings and fixtures that all tests share. conftest.py loads this as a plugin."""

import json
import os
import signal
from functools import cache
from types import SimpleNamespace

import pytest
import torch
import typer

if not torch.cuda.is_available():  # before anything imports Triton
    os.environ["TRITON_INTERPRET"] = "1"

from huggingface_hub import constants
from hypothesis import settings
from torch._export import utils as export_utils

from ptq.commands import app, run
from ptq.measure import timing
from tests import models
from tests.pretend import pretend  # noqa: F401 (a fixture)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)  # the models are tiny, and the tests run side by side
timing._MOST_ROUNDS = timing._FEWEST_ROUNDS  # no test needs a steady time
# Every ONNX export would otherwise look up all of torch's composite operators, dozens of times.
export_utils._materialize_cpp_cia_ops = cache(export_utils._materialize_cpp_cia_ops)
COMMAND = typer.main.get_command(app)  # calling `app` would build every command's parser each time


@pytest.fixture(autouse=True, scope="session")
def _own_cache(tmp_path_factory):
    """Where checkpoints' float models lie is noted in the user's cache. The hub's stays shared."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", constants.HF_HOME)
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def cli(capsys):
    """Run the command line in this process."""

    def invoke(*args):
        capsys.readouterr()
        handler = signal.getsignal(signal.SIGTERM)
        code = run(COMMAND, [str(arg) for arg in args])
        signal.signal(signal.SIGTERM, handler)
        out, err = capsys.readouterr()
        parsed = json.loads(out) if "--json" in args and out else None
        return SimpleNamespace(code=code, out=out, err=err, json=parsed)

    return invoke


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    """Tiny random models saved as a user's would be, with their tokenizers and processors."""
    root = tmp_path_factory.mktemp("models")
    torch.manual_seed(0)
    for name, processor in (
        ("llama", models.tokenizer()),
        ("bert", models.tokenizer()),
        ("resnet", models.image_processor()),
    ):
        getattr(models, name)().save_pretrained(root / name)
        processor.save_pretrained(root / name)
    (root / "text.txt").write_text("\n".join(models.sentences(200)))
    return SimpleNamespace(**{path.stem: path for path in root.iterdir()})
