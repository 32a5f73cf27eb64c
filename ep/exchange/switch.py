"""The switch table: which of a back end's kernels serves a configuration."""

import functools
from typing import NamedTuple

import torch

from ep import _core
from ep._base import backends
from ep.exchange.settings import Settings

RUN_TIME = 0


class KernelKey(NamedTuple):
    ranks: int
    dtype: torch.dtype
    hidden: int
    nodes: int = 1

    def __str__(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        if self.nodes != 1:
            return f"{dtype}, {self.nodes or 'any number of'} nodes"
        if self.ranks == RUN_TIME:
            return f"{dtype}, any shape"
        return f"{dtype}, {self.ranks} ranks, hidden {self.hidden}"


@functools.cache
def switch_table(platform: str) -> dict[KernelKey, int]:
    """Made from what the back end says it was built with, so the lists stand only there."""
    dtypes = {native: dtype for dtype, native in backends.NATIVE_DTYPES.items()}
    shapes = backends.load_backend(platform).kernel_shapes()
    return {
        KernelKey(s.ranks, dtypes[s.dtype], s.hidden, s.nodes): index
        for index, s in enumerate(shapes)
    }


def choose_kernel(platform: str, settings: Settings) -> KernelKey:
    """Between nodes the network sets the pace, so those kernels know only the node count."""
    ranks, dtype, hidden, nodes = (
        settings.ranks,
        settings.dtype,
        settings.hidden,
        settings.node_count,
    )
    if nodes == 1:
        listed, general = KernelKey(ranks, dtype, hidden), KernelKey(RUN_TIME, dtype, RUN_TIME)
    else:
        listed, general = (KernelKey(RUN_TIME, dtype, RUN_TIME, n) for n in (nodes, RUN_TIME))
    return listed if listed in switch_table(platform) else general


def layer_config(platform: str, settings: Settings) -> _core.LayerConfig:
    return _core.LayerConfig(
        hidden=settings.hidden,
        top_k=settings.top_k,
        max_tokens=settings.max_tokens or 0,
        exact=settings.exact,
        kernel=switch_table(platform)[choose_kernel(platform, settings)],
        placement=settings.placement_with_slots,
    )
