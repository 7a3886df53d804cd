import torch

from ptq.calibrate.observe.observers import Extremes, Histogram, Reservoir, spread_keys


def test_merging_two_halves_equals_observing_the_whole():
    rows = torch.randn(100, 6)
    whole, first, second = (Histogram(rows.abs().max()) for _ in range(3))
    for histogram, part in ((whole, rows), (first, rows[:30]), (second, rows[30:])):
        histogram.update(part)
    first.merge(second)
    assert torch.equal(first.counts, whole.counts)


def test_ranks_that_take_turns_keep_the_rows_and_the_folds_of_one_process():
    rows, sizes = torch.randn(9000, 3), [1, 700, 2299, 40, 5000, 960]
    ranks, start = [(Extremes(3, rows.device), Reservoir()) for _ in range(2)], 0
    for turn, part in enumerate(rows.split(sizes)):
        for observer in ranks[turn % 2]:
            observer.update(part, start)
        start += len(part)
    for own, other in zip(*ranks, strict=True):
        own.merge(other)
    (extremes, reservoir), whole = ranks[0], Extremes(3, rows.device)
    whole.update(rows, 0)
    assert torch.equal(extremes.high, whole.high) and torch.equal(extremes.low, whole.low)
    assert torch.equal(reservoir.sample(), rows[spread_keys(0, 9000).argsort()[:1024]])
