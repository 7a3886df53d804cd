"""A job that needs a library from an extra names that extra."""

import sys
import tomllib
from pathlib import Path

import pytest
import transformers

import ptq
from ptq.data.audio import clips_of
from ptq.models.hugging_face import from_pretrained
from tests.export.gguf import families

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]


@pytest.mark.parametrize(
    ("data", "library"), [("rows.parquet", "pyarrow.parquet"), ("owner/set", "datasets")]
)
def test_data_that_needs_an_extra(cli, folders, tmp_path, monkeypatch, data, library):
    monkeypatch.chdir(tmp_path)
    Path("rows.parquet").write_bytes(b"PAR1")
    monkeypatch.setitem(sys.modules, library, None)
    result = cli("calibrate", "--model", folders.llama, "--data", data, "--out", "q")
    assert result.code == 2
    assert "pip install 'ptq-toolkit[datasets]'" in result.err
    assert "datasets" in PROJECT["optional-dependencies"]


def test_sound_needs_the_speech_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "soundfile", None)
    with pytest.raises(ptq.PtqError, match=r"ptq-toolkit\[speech\]"):
        clips_of(tmp_path / "a.wav", 30, "data")


@pytest.mark.skipif(transformers.is_torchvision_available(), reason="torchvision is installed")
def test_a_processor_that_wants_torchvision_names_it(tmp_path):
    with pytest.raises(ptq.PtqError, match=r"uses torchvision.*ptq-toolkit\[vision\]"):
        from_pretrained(transformers.Qwen2VLVideoProcessor, str(tmp_path))


def test_a_gguf_file_needs_its_extra(tmp_path, monkeypatch):
    model = families.quickly(families.model())
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(ptq.PtqError, match=r"ptq-toolkit\[gguf\]"):
        ptq.export_gguf(model, tmp_path / "m.gguf")
