"""How much memory the host and a device have free."""

from pathlib import Path

import torch

HOST = torch.device("cpu")


def memory_of(device: torch.device) -> torch.device:
    """The device itself if it has memory of its own. Otherwise, as with Apple's GPUs, `HOST`."""
    return device if hasattr(getattr(torch, device.type, None), "mem_get_info") else HOST


def free_bytes(device: torch.device) -> int:
    """What new tensors on the device can take, within a container's limit."""
    if memory_of(device) != HOST:
        backend = getattr(torch, device.type)
        cached = backend.memory_reserved(device) - backend.memory_allocated(device)
        return backend.mem_get_info(device)[0] + cached
    import psutil

    room = [psutil.virtual_memory().available]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        path = Path("/sys/fs/cgroup", name)
        if path.is_file() and (limit := path.read_text().strip()).isdigit():
            room.append(int(limit) - psutil.Process().memory_info().rss)
    return min(room)
