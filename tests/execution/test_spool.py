from contextlib import closing

import pytest
import torch

from ptq.execution import spool


@pytest.fixture
def on_disk(monkeypatch):
    """The bytes that a spool writes for 20 items of 51 bytes, which have to come back equal."""
    monkeypatch.setattr(spool, "BUDGET", 51)

    def written(stored, free):
        monkeypatch.setattr(spool, "free_bytes", lambda device: free)
        items = [
            {
                "x": torch.randn(5, 4).T.bfloat16(),
                "rest": (torch.tensor(i), None, [torch.rand(3) > 0.5]),
            }
            for i in range(20)
        ]
        for item in items:
            stored.append(item)
        for item in stored:
            item["x"].zero_()
        torch.testing.assert_close(list(stored), items, rtol=0, atol=0)
        return stored._file.seek(0, 2) if stored._file else 0

    return written


@pytest.mark.parametrize(
    ("free", "streamed", "kept"), [(10**9, False, 20), (0, False, 1), (10**9, True, 1)]
)
def test_items_stay_in_memory_while_there_is_room(on_disk, free, streamed, kept):
    with closing(spool.Spool(streamed)) as stored:
        assert on_disk(stored, free) == (20 - kept) * 51


def test_all_spools_together_take_a_quarter_of_the_memory(on_disk):
    with closing(spool.Spool(False)) as first, closing(spool.Spool(False)) as second:
        assert on_disk(first, free=4 * 30 * 51) == 0
        assert on_disk(second, free=(4 * 30 - 20) * 51) == pytest.approx(10 * 51, abs=50)


def test_what_a_device_has_no_room_for_goes_to_the_host(monkeypatch):
    device, copies = torch.device("meta"), []
    monkeypatch.setattr(spool, "BUDGET", 0)
    monkeypatch.setattr(spool, "memory_of", lambda device: device)
    monkeypatch.setattr(spool, "free_bytes", lambda memory: 4 * 8 if memory == device else 10**9)
    monkeypatch.setattr(torch.Tensor, "to", lambda t, place, copy: copies.append(place.type) or t)
    for streamed in (False, True):
        with closing(spool.Spool(streamed)) as stored:
            stored.append([torch.empty(2, device=device)] * 2)
    assert copies == ["meta", "cpu", "cpu", "cpu"]
