"""A user's kernel as a GEMM engine."""

import ctypes
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from ep._base.errors import InputError, require_bool, require_int
from ep.gemm import unfused
from ep.gemm.code_object import Extent, Kernel
from ep.gemm.engine import Engine, Traits, Unsupported
from ep.gemm.problems import (
    Gemm,
    GroupedGemm,
    WeightGradient,
    are_aligned,
    dtype_name,
    is_quantized,
)

_VERSION = 1
_DTYPES = (torch.bfloat16, torch.float32, torch.float16)  # the kernel knows them by their place
LAYOUTS = ("forward", "input-gradient", "weight-gradient")


class GemmArguments(ctypes.Structure):
    """EpGemmArguments of launch/kernels/ep_gemm.h. Users' binaries rely on it, so it is frozen."""

    _fields_ = (
        ("version", ctypes.c_int32),
        ("product", ctypes.c_int32),
        ("dtype", ctypes.c_int32),
        ("experts", ctypes.c_int32),
        ("rows", ctypes.c_int64),
        ("outputs", ctypes.c_int64),
        ("inputs", ctypes.c_int64),
        ("offsets", ctypes.c_void_p),
        ("x", ctypes.c_void_p),
        ("weights", ctypes.c_void_p),
        ("y", ctypes.c_void_p),
        ("bias", ctypes.c_void_p),
        ("x_stride", ctypes.c_int64),
        ("y_stride", ctypes.c_int64),
        ("expert_stride", ctypes.c_int64),
        ("output_stride", ctypes.c_int64),
        ("input_stride", ctypes.c_int64),
    )


class CodeObjectEngine(Engine):
    """Runs each GEMM as one launch of `kernel`, whose parameter is an EpGemmArguments.

    Args:
        grid: the blocks, or a function that gives them from those arguments. The default is one
            for each SM.
        block, shared_bytes: of the launch.
        dtypes, layouts, bias: what the kernel can do. Other GEMMs are refused.
        alignment: the bytes of which it needs addresses and leading strides to be multiples.
    """

    def __init__(
        self,
        kernel: Kernel,
        *,
        grid: Extent | Callable[[Any], Extent] | None = None,
        block: Extent = 256,
        shared_bytes: int = 0,
        dtypes: Collection[torch.dtype] = _DTYPES,
        layouts: Collection[str] = LAYOUTS,
        bias: bool = True,
        alignment: int = 1,
    ) -> None:
        if not isinstance(kernel, Kernel):
            raise InputError(f"kernel is {kernel!r}; it must come from CodeObject.kernel")
        kernel._require_argument_bytes(ctypes.sizeof(GemmArguments))
        kernel._require_fit(block, shared_bytes)
        if grid is None:
            grid = torch.cuda.get_device_properties(kernel.device).multi_processor_count
        self.name = kernel.name
        self._kernel, self._grid = kernel, grid
        self._block, self._shared_bytes = block, shared_bytes
        self._dtypes = _some_of("dtypes", dtypes, _DTYPES)
        self._layouts = _some_of("layouts", layouts, LAYOUTS)
        self._bias = require_bool("bias", bias)
        self._alignment = require_int("alignment", alignment, 1, 256)

    def plan(self, problem: Gemm, requested: Traits) -> Traits:
        requested.require_only(self.name)
        self._require_supported(problem)
        return Traits()

    def run(self, problem: Gemm, traits: Traits) -> None:
        unfused.run(problem, self._launch)

    def _launch(self, problem: Gemm) -> None:
        self._require_supported(problem)  # a plan may come from operands that lay elsewhere
        arguments = gemm_arguments(problem)
        grid = self._grid(arguments) if callable(self._grid) else self._grid
        self._kernel.launch(grid, self._block, arguments, shared_bytes=self._shared_bytes)

    def _require_supported(self, problem: Gemm) -> None:
        out = problem.out
        if out.device != self._kernel.device:
            raise Unsupported(self.name, f"tensors on {out.device}, being on {self._kernel.device}")
        if out.dtype not in self._dtypes:
            raise Unsupported(self.name, dtype_name(out.dtype))
        if is_quantized(problem):
            raise Unsupported(self.name, "quantised weights or rows")
        matrices = problem.matrices
        if isinstance(problem, GroupedGemm) and problem.bias is not None:
            if not self._bias:
                raise Unsupported(self.name, "a bias")
            matrices.append(problem.bias)
        if (layout := layout_of(problem)) not in self._layouts:
            raise Unsupported(self.name, f"the {layout} layout")
        if self._alignment > out.itemsize and not are_aligned(matrices, self._alignment):
            raise Unsupported(self.name, f"rows that are not aligned to {self._alignment} bytes")


def layout_of(problem: Gemm) -> str:
    return LAYOUTS[2 if isinstance(problem, WeightGradient) else problem.transposed]


def gemm_arguments(problem: Gemm) -> GemmArguments:
    """Of a GEMM without an activation or quantised operands."""
    if isinstance(problem, WeightGradient):
        assert isinstance(problem.x, Tensor) and isinstance(problem.grad, Tensor)
        x, weights, y, bias = problem.x, problem.out, problem.grad, None
    else:
        assert isinstance(problem.x, Tensor) and isinstance(problem.weights, Tensor)
        x, weights, y, bias = problem.x, problem.weights, problem.out, problem.bias
    experts, outputs, inputs = weights.shape
    expert_stride, output_stride, input_stride = weights.stride()
    return GemmArguments(
        version=_VERSION,
        product=isinstance(problem, WeightGradient),
        dtype=_DTYPES.index(y.dtype),
        experts=experts,
        rows=y.shape[0],
        outputs=outputs,
        inputs=inputs,
        offsets=problem.groups.offsets.data_ptr(),
        x=x.data_ptr(),
        weights=weights.data_ptr(),
        y=y.data_ptr(),
        bias=None if bias is None else bias.data_ptr(),
        x_stride=x.stride(0),
        y_stride=y.stride(0),
        expert_stride=expert_stride,
        output_stride=output_stride,
        input_stride=input_stride,
    )


def _some_of(name: str, chosen: object, choices: tuple[object, ...]) -> tuple[object, ...]:
    items = tuple(chosen) if isinstance(chosen, Collection) else ()
    if not items or any(item not in choices for item in items):
        raise InputError(f"{name} is {chosen!r}; it must be a list of some of {list(choices)}")
    return items
