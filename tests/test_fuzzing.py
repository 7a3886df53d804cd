"""Any checkpoint or quant_params.json gives a model or a PtqError."""

import json
import shutil

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ptq
from tests import models

WORDS = ["", "0", "3", "../x", "/etc/hostname", "int8", "conv1d", "linear", "bool", "os", "a" * 300]
SCALARS = st.none() | st.booleans() | st.integers(-2, 9) | st.floats() | st.sampled_from(WORDS)
VALUES = st.recursive(
    SCALARS,
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(WORDS), inner, max_size=2)
    ),
    max_leaves=4,
)


def mutated(text, data):
    root = node = {"root": json.loads(text)}
    key = "root"
    while isinstance(node[key], dict | list) and node[key] and data.draw(st.integers(0, 5)):
        node = node[key]
        key = data.draw(st.sampled_from(list(node) if isinstance(node, dict) else range(len(node))))
    change = data.draw(st.sampled_from(["replace", "drop", "rename"]))
    if change == "replace" or node is root:
        node[key] = data.draw(VALUES)
    elif (value := node.pop(key)) is not None and change == "rename" and isinstance(node, dict):
        node[data.draw(st.sampled_from(WORDS))] = value
    return json.dumps(root["root"])


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    root = tmp_path_factory.mktemp("fuzz")
    ptq.save(model := ptq.quantize(models.cnn(), models.cnn_batches(), "int8"), root / "q")
    ptq.export_quant_params(model, root / "amd")
    ptq.save(ptq.quantize(models.llama(), models.token_batches()), root / "llama")
    return root


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("file", "read"),
    [
        ("q/ptq.json", lambda folder: ptq.load(folder, models.cnn())),
        ("llama/ptq.json", ptq.load),
        ("llama/config.json", ptq.load),
        ("amd/quant_params.json", lambda folder: ptq.import_quant_params(folder, models.cnn())),
        (
            "amd/quant_params.json",
            lambda f: ptq.import_quant_params(f, models.cnn(), skip_unsupported=True),
        ),
    ],
)
@settings(max_examples=120)
@given(data=st.data())
def test_a_changed_file_gives_a_model_or_a_ptq_error(written, file, read, data):
    path = written / file
    original = path.read_text()
    try:
        path.write_text(mutated(original, data))
        assert isinstance(read(path.parent), torch.nn.Module)
    except ptq.PtqError as error:
        assert str(error)
    finally:
        path.write_text(original)


@pytest.mark.parametrize("name", ["ptq.json", "ptq.safetensors", "config.json"])
def test_a_link_out_of_the_folder_is_not_followed(written, tmp_path, name):
    shutil.copytree(written / "llama", tmp_path / "q")
    (tmp_path / "q" / name).unlink()
    (tmp_path / "q" / name).symlink_to(written / "llama" / name)
    with pytest.raises(ptq.PtqError, match="link out of the checkpoint"):
        ptq.load(tmp_path / "q")
