import torch

from ptq.calibrate.observers import Extremes, Histogram


def test_merging_two_halves_equals_observing_the_whole():
    rows = torch.randn(100, 6)
    for make, result in (
        (lambda: Extremes(6, rows.device), lambda seen: (seen.amax, seen.rows)),
        (lambda: Histogram(rows.abs().max()), lambda seen: seen.counts),
    ):
        whole, first, second = make(), make(), make()
        whole.update(rows)
        first.update(rows[:30])
        second.update(rows[30:])
        first.merge(second)
        torch.testing.assert_close(result(first), result(whole), rtol=0, atol=0)
