"""Checkpoints and float models by hub id, from a cache laid out as the hub's client does it."""

import hashlib
import os
import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants

import ptq
from ptq.models import stored_files
from tests import models
from tests.commands.refusals import assert_refused


@pytest.fixture
def publish(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    stored_files._is_only_in_cache.cache_clear()

    def into_the_cache(folder, name, revision="main"):
        repository = tmp_path / "hub" / f"models--{name.replace('/', '--')}"
        commit = hashlib.sha1(revision.encode()).hexdigest()
        for each in ("blobs", "refs", f"snapshots/{commit}", "../blobs/00"):
            (repository / each).mkdir(parents=True, exist_ok=True)
        (repository / "refs" / revision).write_text(commit)
        for path in Path(folder).iterdir():
            blob = hashlib.sha256(path.read_bytes()).hexdigest()
            shared = (
                path.suffix == ".safetensors"
            )  # large files are in a store for all repositories
            shutil.copy(path, repository / ("../blobs/00" if shared else "blobs") / blob)
            if shared:
                os.symlink(f"../../blobs/00/{blob}", repository / "blobs" / blob)
            os.symlink(f"../../blobs/{blob}", repository / "snapshots" / commit / path.name)
        return repository / "snapshots" / commit

    return into_the_cache


def test_a_checkpoint_opens_by_its_id_and_revision(publish, cli):
    (batch,), expected = models.token_batches(1), {}
    for revision in ("main", "v1"):
        ptq.save(model := ptq.quantize(models.llama(), [batch], "int8"), "q")
        snapshot, expected[revision] = publish("q", "ada/q", revision), models.output(model, batch)
    for model, revision in (
        (ptq.load("ada/q"), "main"),
        (ptq.load("ada/q", revision="v1"), "v1"),
        (ptq.load(snapshot), "v1"),
    ):
        assert torch.equal(models.output(model, batch), expected[revision])
    assert cli("inspect", "ada/q", "--revision", "v1", "--json").json["checkpoint"] == str(snapshot)
    assert cli("report", "ada/q").code == 0 and Path("report.html").exists()
    assert_refused(cli("report", "ada/q", "--out", snapshot / "r.html"), "the hub's cache")
    assert_refused(cli("verify", "ada/q", "--revision", "v2"), "ada/q@v2")
    assert_refused(cli("verify", "q", "--revision", "v1"), "--revision")


def test_a_link_out_of_the_cache_is_still_refused(publish):
    ptq.save(ptq.quantize(models.llama(), models.token_batches(1), "int8"), "q")
    blob = (publish("q", "ada/q") / "config.json").resolve()
    blob.unlink()
    blob.symlink_to(Path("q/config.json").absolute())
    with pytest.raises(ptq.PtqError, match="link out of the checkpoint"):
        ptq.load("ada/q")


def test_a_float_models_revision_is_loaded_recorded_and_found_again(publish, cli, folders):
    publish(folders.llama, "ada/float")
    shutil.copytree(folders.llama, "later")
    models.llama(num_hidden_layers=1).save_pretrained("later")
    Path("later/LICENSE").write_text("of v1")
    publish("later", "ada/float", "v1")
    data = ("--data", folders.text, "--samples", 4, "--seq-len", 16)
    made = cli(
        "calibrate", "--model", "ada/float", "--revision", "v1", *data, "--out", "q", "--json"
    )
    assert made.json["layers_quantized"] == 7 and Path("q/LICENSE").read_text() == "of v1"
    assert '"source": "ada/float@v1"' in Path("q/ptq.json").read_text()
    assert cli("eval", "q", *data, "--json").json["kl"] < 0.05

    model = type(models.llama()).from_pretrained("ada/float", revision="v1")
    ptq.save(ptq.quantize(model, models.token_batches(1)), "from-python")
    assert Path("from-python/LICENSE").read_text() == "of v1"
    assert cli("eval", "from-python", *data).code == 0
