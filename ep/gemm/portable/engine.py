"""The engine itself: one launch for all experts, with the counts read on the device.

Launches depend on shapes alone, so a captured graph serves any offsets.
"""

import contextlib
import dataclasses

from torch import Tensor

from ep._base import backends
from ep.gemm.engine import Traits, Unsupported
from ep.gemm.portable.hardware import Hardware, hardware_of
from ep.gemm.portable.resources import Form, Tile, shared_bytes, threads_of
from ep.gemm.portable.tiles import good_tiles
from ep.gemm.problems import Gemm, GroupedGemm, WeightGradient
from ep.gemm.quantized import FP8_BLOCK, INT4_GROUPS, Fp8Columns, Fp8Rows, Fp8Weights, Int4Weights

_NAME = "triton"
_SCHEDULERS = ("persistent", "tiles")
_SIDES = (16, 32, 64, 128, 256)
_CHOICES = {
    "warps": ((1, 2, 4, 8, 16), "1, 2, 4, 8 or 16"),
    "stages": (range(1, 9), "1 to 8"),
    "scheduler": (_SCHEDULERS, "'persistent' or 'tiles'"),
    "padding": ((False, True), "True or False"),
    "split_k": (range(1, 65), "1 to 64"),
}
_MOST_SUMS = 256  # for a thread; more cannot stay in registers


class TritonEngine:
    name = _NAME
    takes_any_offsets = True

    def plan(self, problem: Gemm, requested: Traits) -> Traits:
        return self._completions(problem, requested)[0]

    def candidates(self, problem: Gemm) -> list[Traits]:
        found = self._completions(problem, Traits())
        (other,) = set(_SCHEDULERS) - {found[0].scheduler}
        return [*found, dataclasses.replace(found[0], scheduler=other)]

    def run(self, problem: Gemm, traits: Traits) -> None:
        from ep.gemm.portable import launches

        launches.run(problem, traits, _hardware_for(problem))

    def _completions(self, problem: Gemm, requested: Traits) -> list[Traits]:
        """The requested traits, completed from each good tile. There is at least one."""
        hardware = _hardware_for(problem)
        if problem.out.dtype not in backends.NATIVE_DTYPES:
            raise Unsupported(_NAME, str(problem.out.dtype))
        if isinstance(problem, GroupedGemm):
            _require_readable(problem, hardware)
        elif isinstance(problem.x, Fp8Columns) and problem.x.values.dtype not in hardware.fp8:
            raise Unsupported(_NAME, f"{problem.x.values.dtype} on this GPU")
        form = Form.of(problem)
        _require_known(requested, form)
        tiles = good_tiles(problem, form, hardware)
        tiles.sort(key=lambda tile: tile[:3] != requested.tile)
        found = []
        for tile in tiles:
            with contextlib.suppress(Unsupported):
                found.append(_complete(requested, tile, problem, form, hardware))
        # If none will do, the first says why.
        return list(dict.fromkeys(found)) or [
            _complete(requested, tiles[0], problem, form, hardware)
        ]


def _hardware_for(problem: Gemm) -> Hardware:
    device = problem.out.device
    if (hardware := hardware_of(device)) is None:
        raise Unsupported(_NAME, f"tensors on the {device.type.upper()}")
    return hardware


def _require_readable(problem: GroupedGemm, hardware: Hardware) -> None:
    x, weights = problem.x, problem.weights
    if isinstance(x, Fp8Rows) and not (
        isinstance(weights, Fp8Weights) and x.values.dtype == weights.values.dtype
    ):
        raise Unsupported(_NAME, "FP8 rows without weights in the same format")
    if isinstance(weights, Tensor):
        return
    if problem.backward and isinstance(x, Tensor):
        raise Unsupported(_NAME, "a backward GEMM of 16-bit rows on quantised weights")
    if not (weights.values.is_contiguous() and weights.scales.is_contiguous()):
        raise Unsupported(_NAME, "quantised weights that are transposed or not contiguous")
    if isinstance(weights, Int4Weights):
        if weights.group not in INT4_GROUPS:
            raise Unsupported(_NAME, f"int4 weights in groups of {weights.group}")
        if weights.scales.dtype != problem.out.dtype:
            raise Unsupported(_NAME, f"{weights.scales.dtype} scales for {problem.out.dtype} rows")
    if not isinstance(weights, Fp8Weights):
        if weights.values.data_ptr() % 4:
            raise Unsupported(_NAME, "4-bit weights at an address that is no multiple of 4")
    elif weights.values.dtype not in hardware.fp8:
        raise Unsupported(_NAME, f"{weights.values.dtype} on this GPU")


def _require_known(requested: Traits, form: Form) -> None:
    requested.require_only(_NAME, "tile", *_CHOICES)
    for name, (choices, text) in _CHOICES.items():
        value = getattr(requested, name)
        if value is not None and (value not in choices or type(value) is not type(choices[0])):
            raise Unsupported(_NAME, f"{name}={value!r}; it must be {text}")
    tile = requested.tile
    if tile is None:
        return
    if len(tile) != 3 or any(type(side) is not int or side not in _SIDES for side in tile):
        raise Unsupported(_NAME, f"tile={tile}; it must be three powers of two from 16 to 256")
    if tile[2] not in (depths := _depths(form)):
        lacks = f"tile={tile} with quantised weights; its depth must be {depths[0]} to {depths[-1]}"
        raise Unsupported(_NAME, lacks)


def _complete(
    requested: Traits, tile: Tile, problem: Gemm, form: Form, hardware: Hardware
) -> Traits:
    """What is not requested comes from `tile`, as far as that goes with the rest."""
    sizes = _sizes(problem)
    if requested.tile is not None and requested.tile != tile[:3]:
        height, width, depth = requested.tile
        tile = Tile(height, width, depth, 8 if height * width >= 128 * 128 else 4, tile.stages)
    elif requested.tile is None and requested.padding is False:
        # `size & -size` is the largest power of two that divides it.
        pairs = zip(tile, sizes, (_SIDES[0], _SIDES[0], _depths(form)[0]), strict=False)
        height, width, depth = (max(min(side, n & -n or side), least) for side, n, least in pairs)
        tile = Tile(height, width, depth, tile.warps, tile.stages)
    tile = tile._replace(
        warps=requested.warps or tile.warps, stages=requested.stages or tile.stages
    )
    fewest = requested.stages or (1 if requested.tile else min(tile.stages, 3))
    while tile.stages > fewest and shared_bytes(tile, form, hardware) > hardware.shared_bytes:
        tile = tile._replace(stages=tile.stages - 1)
    _require_resources(tile, form, hardware)

    hangs_over = any(size % side for size, side in zip(sizes, tile, strict=False))
    if hangs_over and requested.padding is False:
        shape = " by ".join(str(size) for size in sizes if size)
        raise Unsupported(_NAME, f"padding=False: tile={tile[:3]} does not divide {shape} weights")
    # The tiles of a weight gradient differ in cost, which the GPU's own scheduler evens out.
    scheduler = "tiles" if isinstance(problem, WeightGradient) else "persistent"
    return Traits(
        tile=tile[:3],
        warps=tile.warps,
        stages=tile.stages,
        scheduler=requested.scheduler or scheduler,
        padding=hangs_over or bool(requested.padding),
        split_k=requested.split_k or 1,
    )


def _depths(form: Form) -> list[int]:
    """An FP8 step must lie within one block."""
    least = 32 if form.weight_bits < 16 else 0
    most = FP8_BLOCK if form.weight_bits == 8 else _SIDES[-1]
    return [side for side in _SIDES if least <= side <= most]


def _sizes(problem: Gemm) -> tuple[int, int, int]:
    """Along a tile's sides, with 0 for the rows, which are always masked."""
    _, outputs, inputs = problem.shape
    return (outputs, inputs, 0) if isinstance(problem, WeightGradient) else (0, outputs, inputs)


def _require_resources(tile: Tile, form: Form, hardware: Hardware) -> None:
    if (needed := shared_bytes(tile, form, hardware)) > hardware.shared_bytes:
        raise Unsupported(
            _NAME,
            f"tile={tile[:3]} with stages={tile.stages}: that takes {needed:,} bytes of shared"
            f" memory, and this GPU has {hardware.shared_bytes:,}",
        )
    if (sums := tile.height * tile.width // threads_of(tile, hardware)) > _MOST_SUMS:
        raise Unsupported(
            _NAME,
            f"tile={tile[:3]} with warps={tile.warps}: a thread would hold {sums:,} sums, and has"
            f" room for {_MOST_SUMS}",
        )
