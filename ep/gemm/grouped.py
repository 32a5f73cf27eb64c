"""The GPU's engine for counts that stay on the device: one Triton launch for all experts.

Launches depend on shapes alone, so a captured graph serves any offsets.
"""

import functools

import torch

from ep.errors import Error
from ep.gemm import tiles

try:
    import triton
except ImportError as error:
    raise Error(
        "static calls and graph capture need Triton for the experts' products, and it does not"
        f" import ({error}). Install the release that your build of torch asks for"
    ) from error

from ep.gemm import kernels

_FEWEST_EXPERT_SLOTS = 128  # so that most models share one compiled kernel
_SUM_TILE = 64


class GroupedEngine:
    def __init__(self, offsets: torch.Tensor) -> None:
        self._offsets = offsets
        self._experts = offsets.shape[0] - 1
        self._hardware = _hardware_of(offsets.device)

    def linear(
        self, x: torch.Tensor, weights: torch.Tensor, bias: torch.Tensor | None, out: torch.Tensor
    ) -> None:
        self._multiply_rows(x, weights, bias, out, transposed=True)

    def input_gradient(self, grad: torch.Tensor, weights: torch.Tensor, out: torch.Tensor) -> None:
        self._multiply_rows(grad, weights, None, out, transposed=False)

    def weight_gradient(self, grad: torch.Tensor, x: torch.Tensor, out: torch.Tensor) -> None:
        experts, height, width = out.shape
        tile = tiles.for_weights(x.shape[0], out, self._hardware)
        programs = experts * _covering(height, tile.height) * _covering(width, tile.width)
        with torch.cuda.device_of(out):
            kernels.sum_outer_products[(programs,)](
                grad, x, out, self._offsets, height, width, **_options(tile)
            )

    def bias_gradient(self, grad: torch.Tensor, out: torch.Tensor) -> None:
        experts, width = out.shape
        with torch.cuda.device_of(out):
            kernels.sum_rows[(experts * _covering(width, _SUM_TILE),)](
                grad, out, self._offsets, width, WIDTH=_SUM_TILE, DEPTH=_SUM_TILE
            )

    def _multiply_rows(
        self,
        a: torch.Tensor,
        weights: torch.Tensor,
        bias: torch.Tensor | None,
        out: torch.Tensor,
        transposed: bool,
    ) -> None:
        experts, (rows, width) = self._experts, out.shape
        if experts == 0:
            return
        tile = tiles.for_rows(rows, weights, self._hardware)
        most_tiles = (rows // tile.height + experts) * _covering(width, tile.width)
        programs = min(most_tiles, tiles.resident_programs(tile, out.dtype, self._hardware))
        with torch.cuda.device_of(out):
            kernels.multiply_rows[(programs,)](
                a,
                weights,
                bias,
                out,
                self._offsets,
                experts,
                width,
                a.shape[1],
                TRANSPOSED=transposed,
                EXPERTS=max(1 << (experts - 1).bit_length(), _FEWEST_EXPERT_SLOTS),
                **_options(tile),
            )


@functools.cache
def _hardware_of(device: torch.device) -> tiles.Hardware:
    properties = triton.runtime.driver.active.utils.get_device_properties(device.index)
    return tiles.Hardware(properties["multiprocessor_count"], properties["max_shared_mem"])


def _covering(size: int, tile_size: int) -> int:
    return -(-size // tile_size)


def _options(tile: tiles.Tile) -> dict[str, int]:
    return {
        "HEIGHT": tile.height,
        "WIDTH": tile.width,
        "DEPTH": tile.depth,
        "num_warps": tile.warps,
        "num_stages": tile.stages,
    }
