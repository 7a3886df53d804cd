"""The summary and the report show how the data was read, and a checkpoint keeps none of it."""

from pathlib import Path

import pytest

pytestmark = pytest.mark.usefixtures("here")

SAMPLE = "kab lod mig nut"


@pytest.fixture
def calibrate(cli, folders):
    rows = "prompt,completion,note\n" + "kab lod,mig nut,très apprécié\n" * 24
    Path("a.csv").write_bytes(rows.encode("cp1252"))
    return lambda *more: cli(
        "calibrate", "--model", folders.llama, "--data", "a.csv", "--out", "q", *more
    )


def test_calibrate_says_what_it_fed(calibrate):
    fed = calibrate("--samples", 8, "--json").json["fed"]
    assert fed == {
        "encoding": "cp1252",
        "columns": ["prompt", "completion"],
        "samples": 8,
        "tokens": 32,
        "pictures": None,
        "start": SAMPLE,
    }
    out = calibrate("--samples", 8).out
    assert all(part in out for part in ("cp1252", "'prompt', 'completion'", repr(SAMPLE)))


def test_a_sample_is_shown_and_never_written(calibrate, cli):
    calibrate()
    assert (
        repr(SAMPLE) in cli("report", "q", "--data", "a.csv", "--samples", 2, "--out", "a.html").out
    )
    assert not [
        f for f in (*Path("q").iterdir(), Path("a.html")) if SAMPLE.encode() in f.read_bytes()
    ]


def test_a_columns_name_stays_text(cli, folders):
    name = "<script>[red]\x1b[2J"
    Path("b.csv").write_text(f"id,{name}\n" + f"1,{SAMPLE}\n" * 24)
    data = ("--data", "b.csv", "--column", name, "--samples", 2)
    out = cli("calibrate", "--model", folders.llama, "--out", "q", *data).out
    assert repr(name) in out
    assert cli("report", "q", *data).code == 0
    assert "[red]" not in Path("q/report.html").read_text()
