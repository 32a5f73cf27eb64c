"""Completes the requested traits, and refuses those that the kernels cannot meet."""

from ep.gemm.engine import Traits, Unsupported
from ep.gemm.portable.hardware import Hardware
from ep.gemm.portable.resources import Form, Tile, shared_bytes, threads_of
from ep.gemm.problems import Gemm, WeightGradient
from ep.gemm.quantized import FP8_BLOCK

NAME = "triton"
SCHEDULERS = ("persistent", "tiles")
_SIDES = (16, 32, 64, 128, 256)
_CHOICES = {
    "warps": ((1, 2, 4, 8, 16), "1, 2, 4, 8 or 16"),
    "stages": (range(1, 9), "1 to 8"),
    "scheduler": (SCHEDULERS, "'persistent' or 'tiles'"),
    "padding": ((False, True), "True or False"),
    "split_k": (range(1, 65), "1 to 64"),
}
_MOST_SUMS = 256  # for a thread; more cannot stay in registers


def require_known(requested: Traits, form: Form) -> None:
    requested.require_only(NAME, "tile", *_CHOICES)
    for name, (choices, text) in _CHOICES.items():
        value = getattr(requested, name)
        if value is not None and (value not in choices or type(value) is not type(choices[0])):
            raise Unsupported(NAME, f"{name}={value!r}; it must be {text}")
    tile = requested.tile
    if tile is None:
        return
    if len(tile) != 3 or any(type(side) is not int or side not in _SIDES for side in tile):
        raise Unsupported(NAME, f"tile={tile}; it must be three powers of two from 16 to 256")
    if tile[2] not in (depths := _depths(form)):
        lacks = f"tile={tile} with quantised weights; its depth must be {depths[0]} to {depths[-1]}"
        raise Unsupported(NAME, lacks)


def complete(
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
        raise Unsupported(NAME, f"padding=False: tile={tile[:3]} does not divide {shape} weights")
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
    if isinstance(problem, WeightGradient):
        return problem.out.shape[1], problem.out.shape[2], 0
    return 0, problem.weights.shape[1], problem.weights.shape[2]


def _require_resources(tile: Tile, form: Form, hardware: Hardware) -> None:
    if (needed := shared_bytes(tile, form, hardware)) > hardware.shared_bytes:
        raise Unsupported(
            NAME,
            f"tile={tile[:3]} with stages={tile.stages}: that takes {needed:,} bytes of shared"
            f" memory, and this GPU has {hardware.shared_bytes:,}",
        )
    if (sums := tile.height * tile.width // threads_of(tile, hardware)) > _MOST_SUMS:
        raise Unsupported(
            NAME,
            f"tile={tile[:3]} with warps={tile.warps}: a thread would hold {sums:,} sums, and has"
            f" room for {_MOST_SUMS}",
        )
