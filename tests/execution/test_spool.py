from contextlib import closing

import torch

from ptq.execution import spool


def test_items_come_back_equal_from_memory_and_from_disk(monkeypatch):
    monkeypatch.setattr(spool, "BUDGET", 200)
    items = [
        {
            "x": torch.randn(5, 4).T.bfloat16(),
            "rest": (torch.tensor(i), None, [torch.rand(3) > 0.5]),
        }
        for i in range(20)
    ]
    with closing(spool.Spool()) as stored:
        for item in items:
            stored.append(item)
        for item in stored:
            item["x"].zero_()
        torch.testing.assert_close(list(stored), items, rtol=0, atol=0)
        assert stored._held <= 200
