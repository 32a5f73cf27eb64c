"""The engine itself: one launch for all experts, with the counts read on the device.

Launches depend on shapes alone, so a captured graph serves any offsets.
"""

import contextlib
import dataclasses

import torch
from torch import Tensor

from ep.gemm.engine import Traits, Unsupported
from ep.gemm.portable.hardware import Hardware, hardware_of
from ep.gemm.portable.resources import Form
from ep.gemm.portable.tiles import good_tiles
from ep.gemm.portable.traits import NAME, SCHEDULERS, complete, require_known
from ep.gemm.problems import Gemm, GroupedGemm
from ep.gemm.quantized import INT4_GROUPS, Fp8Rows, Fp8Weights, Int4Weights

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


class TritonEngine:
    name = NAME

    def plan(self, problem: Gemm, requested: Traits) -> Traits:
        return self._meeting(problem, requested)[0]

    def candidates(self, problem: Gemm) -> list[Traits]:
        found = self._meeting(problem, Traits())
        (other,) = set(SCHEDULERS) - {found[0].scheduler}
        return [*found, dataclasses.replace(found[0], scheduler=other)]

    def run(self, problem: Gemm, traits: Traits) -> None:
        from ep.gemm.portable import launches

        launches.run(problem, traits, _hardware_for(problem))

    def _meeting(self, problem: Gemm, requested: Traits) -> list[Traits]:
        """The good tiles' traits, as far as none are requested. There is at least one."""
        hardware = _hardware_for(problem)
        if problem.out.dtype not in _DTYPES:
            raise Unsupported(NAME, str(problem.out.dtype))
        if isinstance(problem, GroupedGemm):
            _require_readable(problem, hardware)
        form = Form.of(problem)
        require_known(requested, form)
        tiles = good_tiles(problem, form, hardware)
        tiles.sort(key=lambda tile: tile[:3] != requested.tile)
        found = []
        for tile in tiles:
            with contextlib.suppress(Unsupported):
                found.append(complete(requested, tile, problem, form, hardware))
        # If none will do, the first says why.
        return list(dict.fromkeys(found)) or [
            complete(requested, tiles[0], problem, form, hardware)
        ]


def _hardware_for(problem: Gemm) -> Hardware:
    device = problem.out.device
    if (hardware := hardware_of(device)) is None:
        raise Unsupported(NAME, f"tensors on the {device.type.upper()}")
    return hardware


def _require_readable(problem: GroupedGemm, hardware: Hardware) -> None:
    x, weights = problem.x, problem.weights
    if isinstance(x, Fp8Rows) and not (
        isinstance(weights, Fp8Weights) and x.values.dtype == weights.values.dtype
    ):
        raise Unsupported(NAME, "FP8 rows without weights in the same format")
    if isinstance(weights, Tensor):
        return
    if problem.backward:
        raise Unsupported(NAME, "a backward GEMM on quantised weights")
    if not (weights.values.is_contiguous() and weights.scales.is_contiguous()):
        raise Unsupported(NAME, "quantised weights that are transposed or not contiguous")
    if isinstance(weights, Int4Weights):
        if weights.group not in INT4_GROUPS:
            raise Unsupported(NAME, f"int4 weights in groups of {weights.group}")
        if weights.scales.dtype != problem.out.dtype:
            raise Unsupported(NAME, f"{weights.scales.dtype} scales for {problem.out.dtype} rows")
        if weights.values.data_ptr() % 4:
            raise Unsupported(NAME, "int4 weights at an address that is no multiple of 4")
    elif weights.values.dtype not in hardware.fp8:
        raise Unsupported(NAME, f"{weights.values.dtype} on this GPU")
