"""Graph capture, with a stand-in that lets a test's logic run on the CPU."""

import torch
from torch.utils import _pytree as pytree

from support.environment import ON_GPU


def copied(results):
    return pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), results)


def capture(step):
    """Gives a function that replays `step` and returns a copy of its results.

    `step` runs once first, to warm up. The CPU has no graphs, so there a replay runs it again.
    """
    if not ON_GPU:
        step()
        return lambda: copied(step())

    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side):
        results = step()

    def replay():
        graph.replay()
        return copied(results)

    return replay


def load(held, trip):
    """Puts a trip's inputs into the tensors of the trip that was captured."""
    for name in ("x", "ids", "weights", "bias", "y", "y_weights"):
        getattr(held, name).copy_(getattr(trip, name))
