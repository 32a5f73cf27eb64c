"""The grouped engine for Hopper (sm_90), in CUDA C++: one launch for all experts.

The kernel reads the counts on the device and fits its tiles and its pipeline to them, so one choice
of traits serves any batch. Their tile's rows and their stages are upper limits.
"""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ep import _core
from ep._base import backends
from ep._base.errors import Error
from ep.gemm.engine import Traits, Unsupported
from ep.gemm.problems import Gemm, GroupedGemm, are_aligned, is_quantized
from ep.gemm.quantized import INT4_GROUPS, Fp8Rows, Int4Weights, Mxfp4Weights

_ALIGNMENT = 16  # bytes
_CLUSTERS = (2, 1)
_FEWEST_STAGES = 2


class WgmmaEngine:
    name = "wgmma"
    is_fused = takes_any_offsets = True

    def plan(self, problem: Gemm, requested: Traits) -> Traits:
        for lack in _lacks(problem):
            raise Unsupported(self.name, lack)
        backends.load_wgmma_engine()
        choices: dict[str, tuple[Any, ...]] = {  # but for the tile, with the default first
            "tile": tuple(tile for tile, _ in _core.wgmma_tiles(problem)),
            "stages": tuple(range(_core.WGMMA_MOST_STAGES, _FEWEST_STAGES - 1, -1)),
            "scheduler": ("dynamic",),
            "padding": (True,),
            "split_k": (1,),
            "cluster": _CLUSTERS,
        }
        requested.require_only(self.name, *choices)
        for name, value in (given := requested.given()).items():
            if value not in choices[name]:
                others = ", ".join(map(str, choices[name]))
                raise Unsupported(self.name, f"{name}={value}; for this GEMM it has {others}")
        defaults = {name: own[0] for name, own in choices.items()}
        defaults["tile"] = _default_tile(problem)
        return Traits(**defaults | given)

    def candidates(self, problem: Gemm) -> list[Traits]:
        return [
            self.plan(problem, Traits(tile=tile, cluster=cluster))
            for tile in _best_tiles(problem)
            for cluster in _CLUSTERS
        ]

    def fuses_cast(self, problem: GroupedGemm, traits: Traits) -> bool:
        """A cluster's two tiles hold one block of a gated activation's result."""
        is_gated = problem.activation is not None and problem.activation.gated
        return is_gated and traits.cluster == 2 and isinstance(problem.x, Fp8Rows)

    def run(self, problem: Gemm, traits: Traits) -> None:
        assert traits.tile and traits.stages and traits.cluster
        try:
            backends.load_wgmma_engine().run(problem, traits.tile[0], traits.stages, traits.cluster)
        except RuntimeError as error:
            shape = list(problem.out.shape)
            raise Error(f"the wgmma engine, for a result of {shape}: {error}") from error


def _best_tiles(problem: Gemm) -> tuple[tuple[int, int, int], tuple[int, int, int]]:
    """The highest, and the highest that leaves shared memory for one more stage."""
    (highest, stages), *lower = _core.wgmma_tiles(problem)
    return highest, next(tile for tile, fitting in lower if fitting > stages)


def _default_tile(problem: Gemm) -> tuple[int, int, int]:
    """One more stage pays with 16-bit rows, if an expert needs several tiles anyway."""
    highest, deeper = _best_tiles(problem)
    has_plain_rows = isinstance(problem, GroupedGemm) and isinstance(problem.x, Tensor)
    is_large = problem.out.shape[0] > 2 * highest[0] * problem.shape[0]
    return deeper if has_plain_rows and is_large else highest


@functools.cache
def is_hopper(device: torch.device) -> bool:
    is_nvidia = backends.platform_of(device) == "cuda"
    return is_nvidia and torch.cuda.get_device_capability(device) == (9, 0)


def _lacks(problem: Gemm) -> Iterator[str]:
    if not is_hopper(problem.out.device):
        yield "devices other than NVIDIA's of compute capability 9.0"
    if problem.out.dtype not in (torch.bfloat16, torch.float16):
        yield str(problem.out.dtype)
    columns = [problem.out.shape[-1]]
    if isinstance(problem, GroupedGemm):
        weights = problem.weights
        columns.append(weights.shape[1])
        if problem.backward and isinstance(problem.x, Tensor) and is_quantized(problem):
            yield "16-bit gradients through quantised weights"
        if isinstance(weights, Int4Weights):
            if weights.group not in INT4_GROUPS:
                yield f"int4 groups of {weights.group}"
            if weights.scales.shape[2] % 2 or weights.scales.data_ptr() % 4:
                yield "int4 scales whose rows do not start at multiples of 4 bytes"
        if isinstance(weights, Mxfp4Weights) and weights.scales.data_ptr() % 4:
            yield "MXFP4 scales at an address that is no multiple of 4"
    if any(count % 8 for count in columns):
        yield "results whose columns are not a multiple of 8"
    if not are_aligned(problem.matrices, _ALIGNMENT):
        yield f"rows that do not start at multiples of {_ALIGNMENT} bytes"
