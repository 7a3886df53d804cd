import errno

import pytest

from ptq import PtqError, files


@pytest.mark.parametrize("exchange", [True, False])
def test_a_folder_is_replaced_whole(tmp_path, monkeypatch, exchange):
    if not exchange:
        monkeypatch.setattr(files, "_exchange", lambda a, b: False)
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "old").touch()
    with files.staged(tmp_path / "out") as new:
        new.mkdir()
        (new / "new").touch()
        assert (tmp_path / "out" / "old").exists()
    assert sorted(p.name for p in tmp_path.rglob("*")) == ["new", "out"]


@pytest.mark.parametrize(
    ("raised", "seen"),
    [(KeyboardInterrupt(), KeyboardInterrupt), (OSError(errno.ENOSPC, "No space left"), PtqError)],
)
def test_a_failure_leaves_the_old_file_and_nothing_else(tmp_path, raised, seen):
    (tmp_path / "out").write_text("old")
    with pytest.raises(seen), files.staged(tmp_path / "out") as new:
        new.write_text("half")
        raise raised
    assert [p.read_text() for p in tmp_path.iterdir()] == ["old"]


def test_a_link_keeps_pointing_at_its_target(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "real")
    with files.staged(tmp_path / "link") as new:
        new.write_text("new")
    assert (tmp_path / "link").is_symlink()
    assert (tmp_path / "real").read_text() == "new"
