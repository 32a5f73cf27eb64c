"""Graph capture, with a stand-in that lets a test's logic run on the CPU."""

import torch
from torch.utils import _pytree as pytree

from ep.testing import timing
from ep.testing.trips import Trip
from support.environment import DEVICE, ON_GPU

load = Trip.load


def copied(results):
    return pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), results)


def capture(step):
    """Gives a function that replays `step` and returns a copy of its results.

    `step` runs once first, to warm up. The CPU has no graphs, so there a replay runs it again.
    """
    if not ON_GPU:
        step()
    replay = timing.capture(torch.device(DEVICE), step)
    return lambda: copied(replay())
