"""Each format version's manifest has a frozen schema, which the live records cannot drift from."""

import json
from pathlib import Path

import jsonschema
import pytest

import ptq
from ptq.checkpoint.manifest import FORMAT_VERSION, Manifest

FIXTURES = Path(__file__).parents[1] / "fixtures"
SCHEMAS = Path(ptq.__file__).parent / "checkpoint" / "schemas"


def read(path):
    return json.loads(path.read_text())


def without_prose(node):
    if isinstance(node, dict):
        return {k: without_prose(v) for k, v in node.items() if k not in ("title", "description")}
    return [without_prose(item) for item in node] if isinstance(node, list) else node


def test_the_records_are_those_of_the_latest_format():
    """If this fails, what is stored has changed. docs/architecture.md says what that takes."""
    frozen = read(SCHEMAS / f"format-{FORMAT_VERSION}.json")
    assert without_prose(Manifest.model_json_schema()) == frozen


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_checkpoint_of_each_format_migrates_with_nothing_lost(version, tmp_path):
    old = read(FIXTURES / f"format-{version}" / "ptq.json")
    jsonschema.validate(old, read(SCHEMAS / f"format-{version}.json"))
    ptq.save(ptq.load(FIXTURES / f"format-{version}"), tmp_path / "again")
    new = read(tmp_path / "again" / "ptq.json")
    jsonschema.validate(new, read(SCHEMAS / f"format-{FORMAT_VERSION}.json"))

    def kept(before, after):
        if isinstance(before, dict):
            return all(key in after and kept(value, after[key]) for key, value in before.items())
        return before == after

    assert new["format_version"] == FORMAT_VERSION
    rewritten = ("format_version", "ptq_version", "tensor_files", "written")
    assert [key for key in old if key not in rewritten and not kept(old[key], new[key])] == []
