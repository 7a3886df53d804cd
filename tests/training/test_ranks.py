import copy

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import ptq


def build():
    torch.manual_seed(0)
    model = ptq.prepare_training(nn.Sequential(nn.Linear(6, 4)), "train-fp8-delayed")
    # Micro-batch, rank, rows, features. Rank 1 sees the larger values.
    return model, torch.randn(4, 2, 5, 6) * torch.tensor([1, 50])[:, None, None]


def rank_main(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    model, data = build()
    wrapped, optimizer = DistributedDataParallel(model), torch.optim.SGD(model.parameters(), 1e-4)
    for first, second in data[:, rank].split(2):
        with wrapped.no_sync():
            wrapped(first).square().mean().backward()
        wrapped(second).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.save(copy.deepcopy(model).state_dict(), folder / str(rank))
    dist.destroy_process_group()


def test_ranks_end_each_step_with_the_maxima_of_all(tmp_path):
    torch.multiprocessing.spawn(rank_main, (tmp_path,), nprocs=2)
    first, second = (torch.load(tmp_path / str(rank)) for rank in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    maxima = build()[1].abs().flatten(1).amax(dim=1).flip(0)
    assert first["0.input_scaler.amax_history"][:5].tolist() == [*maxima.tolist(), 0]
