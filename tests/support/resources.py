"""What this process holds."""

import gc
import os
from pathlib import Path

import torch

from support.environment import ON_GPU


def shared_bytes():
    """On the CPU, all mapped segments; on a GPU, all that torch holds, which includes arenas."""
    gc.collect()
    if ON_GPU:
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved()
    lines = Path("/proc/self/maps").read_text().splitlines()
    spans = (line.split()[0].split("-") for line in lines if "/memfd:ep " in line)
    return sum(int(end, 16) - int(start, 16) for start, end in spans)


def held():
    return {
        "bytes": shared_bytes(),
        "descriptors": len(os.listdir("/proc/self/fd")),
        "threads": len(os.listdir("/proc/self/task")),
    }
