"""From a GEMM and its traits to the kernels' arguments, which depend on shapes alone."""

import functools

import torch
from torch import Tensor
from triton import OutOfResources

from ep.gemm.engine import Traits, Unsupported
from ep.gemm.portable import passes
from ep.gemm.portable.grouped_gemm import grouped_gemm
from ep.gemm.portable.hardware import Hardware
from ep.gemm.portable.resources import Form, Tile, is_swapped, occupancy, register_limit, threads_of
from ep.gemm.portable.weight_gradient import weight_gradient
from ep.gemm.problems import Gemm, GroupedGemm, WeightGradient, Weights
from ep.gemm.quantized import Fp8Columns, Fp8Rows, Int4Weights, Mxfp4Weights

_FEWEST_EXPERT_SLOTS = 128  # so that most models share one compiled kernel


def run(problem: Gemm, traits: Traits, hardware: Hardware) -> None:
    form, parts = Form.of(problem), traits.split_k or 1
    try:
        with torch.cuda.device_of(problem.out):
            if isinstance(problem, WeightGradient):
                _run_weight_gradient(problem, form, traits, hardware)
            elif parts == 1:
                _run_grouped_gemm(problem, form, traits, hardware)
            else:
                shape = (problem.out.shape[0], parts * problem.shape[1])
                sums = problem.out.new_empty(shape, dtype=torch.float32)
                plain = problem.bare(sums)
                _run_grouped_gemm(plain, form, traits, hardware)
                passes.finish_rows(sums, parts, problem)
    except OutOfResources as error:  # a plan can only estimate what the compiler will take
        raise Unsupported(
            "triton",
            f"tile={traits.tile} with warps={traits.warps} and stages={traits.stages}: that takes"
            f" {error.required:,} of {error.name}, and this GPU has {error.limit:,}",
        ) from error


def _run_weight_gradient(
    problem: WeightGradient, form: Form, traits: Traits, hardware: Hardware
) -> None:
    (grad, x, out), scales = problem.matrices, list[Tensor | None]((None, None))
    if isinstance(problem.grad, Fp8Columns) and isinstance(problem.x, Fp8Columns):
        scales = [problem.grad.scales, problem.x.scales]
    tile, parts = Tile.of(traits), traits.split_k or 1
    experts, height, width = out.shape
    sums = out
    if parts > 1:
        sums = out.new_empty((experts * parts, height, width), dtype=torch.float32)
    jobs = experts * parts * -(-height // tile.height) * -(-width // tile.width)
    weight_gradient[_grid(jobs, tile, form, traits, hardware, problem.sms)](
        grad,
        scales[0],
        x,
        scales[1],
        sums,
        problem.groups.offsets,
        experts,
        height,
        width,
        grad.stride(0),
        x.stride(0),
        *sums.stride()[:2],
        *tile[:3],
        traits.padding,
        parts,
        **_options(tile, form, hardware),
    )
    if parts > 1:
        out.copy_(functools.reduce(Tensor.add_, sums.unflatten(0, (experts, parts)).unbind(1)))


def _run_grouped_gemm(problem: GroupedGemm, form: Form, traits: Traits, hardware: Hardware) -> None:
    x, weights, out, kept = problem.x, problem.weights, problem.out, problem.preactivation
    tile, parts = Tile.of(traits), traits.split_k or 1
    experts, outputs, inputs = weights.shape
    transposed, scales, x_scales, x_scale_strides = problem.transposed, None, None, (0, 0)
    nibbles = _nibble_options(weights, tile, hardware)
    if not isinstance(weights, Tensor):
        scales, weights = weights.scales, weights.values
    if isinstance(x, Fp8Rows):
        x_scales, x = x.scales, x.values
        x_scale_strides = x_scales.stride(0), x_scales.stride(1)
    epilogue = passes.epilogue_of(problem)
    most_jobs = (out.shape[0] // tile.height + experts) * -(-outputs // tile.width) * parts
    grouped_gemm[_grid(most_jobs, tile, form, traits, hardware, problem.sms)](
        x,
        x_scales,
        weights,
        scales,
        problem.bias,
        out,
        kept,
        problem.groups.offsets,
        experts,
        outputs // 2 if epilogue.halves else outputs,
        inputs,
        x.stride(0),
        *x_scale_strides,
        weights.stride(0),
        weights.stride(2 if transposed else 1),
        out.stride(0),
        0 if kept is None else kept.stride(0),
        *epilogue,
        transposed,
        *nibbles,
        max(1 << (experts - 1).bit_length(), _FEWEST_EXPERT_SLOTS),
        hardware.nvidia,
        is_swapped(tile, form, hardware),
        *tile[:3],
        traits.padding,
        parts,
        tile.stages,
        **_options(tile, form, hardware),
    )


def _nibble_options(weights: Weights, tile: Tile, hardware: Hardware) -> tuple[int, int, bool]:
    """The kernel's GROUP, SCALES and SCALE_PAIRS."""
    if not isinstance(weights, Int4Weights | Mxfp4Weights):
        return 0, 0, False
    group, scales = weights.group, weights.scales
    # With fewer scales than threads, Triton loads one for each weight.
    fewest = max(threads_of(tile, hardware) // tile.width, 1)
    loads = min(max(tile.depth // group, fewest), tile.depth // 8)
    is_even = scales.shape[-1] % 2 == 0 and scales.data_ptr() % 4 == 0
    return group, loads, hardware.nvidia and scales.element_size() == 2 and is_even


def _grid(
    jobs: int, tile: Tile, form: Form, traits: Traits, hardware: Hardware, sms: int | None
) -> tuple[int]:
    if traits.scheduler == "persistent":
        return (min(jobs, (sms or hardware.sms) * occupancy(tile, form, hardware)),)
    return (jobs,)


@functools.cache
def _options(tile: Tile, form: Form, hardware: Hardware) -> dict[str, int]:
    options = {"num_warps": tile.warps, "num_stages": tile.stages}
    if (limit := register_limit(tile, form, hardware)) is not None:
        options["maxnreg"] = limit
    return options
