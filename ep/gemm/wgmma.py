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
from ep._core import WgmmaForm as Form
from ep.gemm.activations import KINDS
from ep.gemm.engine import Traits, Unsupported
from ep.gemm.problems import Gemm, GroupedGemm, WeightGradient
from ep.gemm.quantized import INT4_GROUPS, Fp8Rows, Fp8Weights, Int4Weights

_ALIGNMENT = 16  # bytes
_CLUSTERS = (2, 1)
_FEWEST_STAGES = 2


class WgmmaEngine:
    name = "wgmma"

    def plan(self, problem: Gemm, requested: Traits) -> Traits:
        for lack in _lacks(problem):
            raise Unsupported(self.name, lack)
        backends.load_wgmma_engine()
        requested.require_only(
            self.name, "tile", "stages", "scheduler", "padding", "split_k", "cluster"
        )
        form = _form_of(problem)
        highest = _core.wgmma_most_tile_rows(form)
        unit = 64 if form is Form.WEIGHT_GRADIENT else 16
        choices: dict[str, tuple[Any, ...]] = {  # each with its default first
            "tile": tuple(_tile(form, rows) for rows in range(highest, 0, -unit)),
            "stages": tuple(range(_core.WGMMA_MOST_STAGES, _FEWEST_STAGES - 1, -1)),
            "scheduler": ("dynamic",),
            "padding": (True,),
            "split_k": (1,),
            "cluster": _CLUSTERS,
        }
        given: dict[str, Any] = requested.given()
        for name, value in given.items():
            if value not in choices[name]:
                others = ", ".join(map(str, choices[name]))
                raise Unsupported(self.name, f"{name}={value}; for this GEMM it has {others}")
        return Traits(**{name: given.get(name, own[0]) for name, own in choices.items()})

    def candidates(self, problem: Gemm) -> list[Traits]:
        """The highest tile, and the highest that leaves room for one more stage."""
        form = _form_of(problem)
        highest = _core.wgmma_most_tile_rows(form)
        stages = _core.wgmma_stages(form, highest)
        lower = range(highest, 0, -64 if form is Form.WEIGHT_GRADIENT else -16)
        deeper = next(rows for rows in lower if _core.wgmma_stages(form, rows) > stages)
        return [
            self.plan(problem, Traits(tile=_tile(form, rows), cluster=cluster))
            for rows in (highest, deeper)
            for cluster in _CLUSTERS
        ]

    def run(self, problem: Gemm, traits: Traits) -> None:
        assert traits.tile and traits.stages and traits.cluster
        if isinstance(problem, WeightGradient):
            native = _describe_weight_product(problem)
        else:
            native = _describe_row_product(problem)
        device = problem.out.device
        limits = _core.WgmmaTraits(traits.tile[0], traits.stages, traits.cluster)
        try:
            backends.load_wgmma_engine().run(
                native, limits, device.index, backends.current_stream(device)
            )
        except RuntimeError as error:
            shape = list(problem.out.shape)
            raise Error(f"the wgmma engine, for a result of {shape}: {error}") from error


@functools.cache
def is_hopper(device: torch.device) -> bool:
    is_nvidia = backends.platform_of(device) == "cuda"
    return is_nvidia and torch.cuda.get_device_capability(device) == (9, 0)


def _tile(form: Form, rows: int) -> tuple[int, int, int]:
    return rows, _core.WGMMA_TILE_COLUMNS, _core.wgmma_step_terms(form)


def _form_of(problem: Gemm) -> Form:
    if isinstance(problem, WeightGradient):
        return Form.WEIGHT_GRADIENT
    if isinstance(problem.weights, Tensor):
        return Form.TRANSPOSED if problem.transposed else Form.PLAIN
    if isinstance(problem.weights, Int4Weights):
        return Form.INT4_WEIGHTS
    return Form.FP8 if isinstance(problem.x, Fp8Rows) else Form.FP8_WEIGHTS


def _lacks(problem: Gemm) -> Iterator[str]:
    if not is_hopper(problem.out.device):
        yield "devices other than NVIDIA's of compute capability 9.0"
    if problem.out.dtype not in (torch.bfloat16, torch.float16):
        yield str(problem.out.dtype)
    if isinstance(problem, WeightGradient):
        matrices, columns = [problem.grad, problem.x], [problem.out.shape[2]]
    else:
        weights = problem.weights
        values = _values(weights)
        matrices = [_values(problem.x), values.mT if problem.transposed else values]
        matrices += [] if problem.preactivation is None else [problem.preactivation]
        columns = [weights.shape[1], problem.out.shape[1]]
        if problem.backward and not isinstance(weights, Tensor):
            yield "gradients through quantised weights"
        if isinstance(weights, Int4Weights):
            if weights.group not in INT4_GROUPS:
                yield f"int4 groups of {weights.group}"
            if weights.scales.shape[2] % 2 or weights.scales.data_ptr() % 4:
                yield "int4 scales whose rows do not start at multiples of 4 bytes"
    if any(count % 8 for count in columns):
        yield "results whose columns are not a multiple of 8"
    for matrix in (*matrices, problem.out):
        steps = (stride * matrix.itemsize for stride in matrix.stride()[:-1])
        if any(size % _ALIGNMENT for size in (matrix.data_ptr(), *steps)):
            yield f"rows that do not start at multiples of {_ALIGNMENT} bytes"


def _values(operand: Tensor | Fp8Rows | Fp8Weights | Int4Weights) -> Tensor:
    return operand if isinstance(operand, Tensor) else operand.values


def _matrix(matrix: Tensor) -> tuple[int, int, int]:
    return matrix.data_ptr(), matrix.stride(0) * matrix.itemsize, 0


def _stack(matrices: Tensor, rows: int = 1) -> tuple[int, int, int]:
    strides, size = matrices.stride(), matrices.itemsize
    return matrices.data_ptr(), strides[rows] * size, strides[0] * size


def _describe_weight_product(problem: WeightGradient) -> _core.WgmmaProduct:
    out, offsets = problem.out, problem.groups.offsets.data_ptr()
    experts, height, width = out.shape
    dtype, rows = backends.NATIVE_DTYPES[out.dtype], problem.x.shape[0]
    native = _core.WgmmaProduct(Form.WEIGHT_GRADIENT, dtype, experts, rows, height, width, offsets)
    native.set_x(*_matrix(problem.grad))
    native.set_weights(*_matrix(problem.x))
    native.set_out(*_stack(out))
    return native


def _describe_row_product(problem: GroupedGemm) -> _core.WgmmaProduct:
    x, weights, out, form = problem.x, problem.weights, problem.out, _form_of(problem)
    experts, outputs, inputs = weights.shape
    dtype, offsets = backends.NATIVE_DTYPES[out.dtype], problem.groups.offsets.data_ptr()
    native = _core.WgmmaProduct(form, dtype, experts, out.shape[0], inputs, outputs, offsets)
    native.set_x(*_matrix(_values(x)))
    native.set_weights(*_stack(_values(weights), rows=2 if form is Form.TRANSPOSED else 1))
    native.set_out(*_matrix(out))
    if isinstance(x, Fp8Rows):
        native.set_x_scales(x.scales.data_ptr(), *(4 * stride for stride in x.scales.stride()))
    if not isinstance(weights, Tensor):
        _, lines, each = weights.scales.shape
        line_bytes = each * weights.scales.itemsize
        native.set_weight_scales(weights.scales.data_ptr(), line_bytes, lines * line_bytes)
    if isinstance(weights, Int4Weights):
        native.group = weights.group
    if problem.bias is not None:
        native.set_bias(*_matrix(problem.bias))
    if problem.preactivation is not None:
        native.set_preactivation(*_matrix(problem.preactivation))
    if (activation := problem.activation) is not None:
        kind, interleaved = KINDS.index(activation.kind), activation.interleaved
        native.set_activation(
            kind, interleaved, problem.backward, activation.alpha, activation.limit
        )
    return native
