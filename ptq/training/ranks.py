"""Keeping delayed scales the same on every rank of DistributedDataParallel.

DDP copies rank 0's buffers to the other ranks before a forward pass, which would lose the maxima
that those ranks saw. So the histories are merged first, in one all-reduce at the end of the
backward pass.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ptq.training.scaling import Scaler


class Histories:
    """The amax histories of all of a model's layers, which are merged across ranks together."""

    def __init__(self) -> None:
        self.scalers: list[Scaler] = []
        self._group: Any = None
        self._queued = -1

    def __reduce__(self) -> Any:
        return Histories, (), {"scalers": self.scalers}  # a process group cannot be copied

    def begin_step(self) -> None:
        """Note the process group of the running DDP wrapper, if this step syncs its gradients."""
        wrapper: Any = DistributedDataParallel._get_active_ddp_module()
        syncs = wrapper is not None and wrapper.require_backward_grad_sync
        self._group = wrapper.process_group if syncs else None

    def merge_after_backward(self) -> None:
        """Schedule one merge for the end of the running backward pass, however many layers ask."""
        if self._group is not None and self._queued != backward_pass():
            self._queued = backward_pass()
            torch.autograd.Variable._execution_engine.queue_callback(self._merge)

    def _merge(self) -> None:
        state = [tensor for scaler in self.scalers for tensor in scaler.buffers()]
        merged = torch.cat([tensor.flatten().to(state[0].device) for tensor in state])
        dist.all_reduce(merged, dist.ReduceOp.MAX, self._group)
        for tensor, part in zip(state, merged.split([t.numel() for t in state]), strict=True):
            tensor.copy_(part.view_as(tensor))


def backward_pass() -> int:
    """A number for the backward pass that is running, or -1 if none is."""
    return torch._C._current_graph_task_id()
