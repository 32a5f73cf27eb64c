"""The switch table: which of a back end's kernels serves a configuration."""

import functools
from typing import NamedTuple

import torch

from ep import backends

RUN_TIME = 0


class KernelKey(NamedTuple):
    ranks: int
    dtype: torch.dtype
    hidden: int

    def __str__(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        if self.ranks == RUN_TIME:
            return f"{dtype}, any shape"
        return f"{dtype}, {self.ranks} ranks, hidden {self.hidden}"


@functools.cache
def switch_table(platform: str) -> dict[KernelKey, int]:
    """Made from what the back end says it was built with, so the lists stand only there."""
    dtypes = {native: dtype for dtype, native in backends.NATIVE_DTYPES.items()}
    shapes = backends.load_backend(platform).kernel_shapes()
    return {KernelKey(s.ranks, dtypes[s.dtype], s.hidden): index for index, s in enumerate(shapes)}


def choose_kernel(platform: str, ranks: int, dtype: torch.dtype, hidden: int) -> KernelKey:
    listed = KernelKey(ranks, dtype, hidden)
    return listed if listed in switch_table(platform) else KernelKey(RUN_TIME, dtype, RUN_TIME)
