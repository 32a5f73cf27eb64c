"""What decides a GEMM's plan: a quick key for the cache, and a readable one for files."""

from collections.abc import Hashable

import torch
from torch import Tensor

from ep.gemm.engine import Traits, row_bucket, typical_rows
from ep.gemm.problems import Gemm, WeightGradient
from ep.gemm.quantized import Fp8Rows, Fp8Weights, Int4Weights

# The bucket of rows, whether the counts are on the host, and all the rest.
Key = tuple[int, bool, Hashable]

_ALIGNMENT = 16  # bytes; no engine asks for more


def key_of(problem: Gemm, engine: str | None, requested: Traits | None) -> Key | None:
    """None for a GEMM without experts, rows, inputs or outputs. Every call comes through here.

    It has each operand's own strides and alignment, since an engine may refuse any of them.
    """
    out, counts = problem.out, problem.groups.host_counts
    rows = problem.x.shape[0] if counts is None else sum(counts)
    operands: Hashable
    if isinstance(problem, WeightGradient):
        shape = out.shape
        operands = _layout(problem.grad)
    else:
        shape, bias, kept = problem.weights.shape, problem.bias, problem.preactivation
        operands = (
            _layout(problem.weights),
            None if bias is None else bias.data_ptr() % _ALIGNMENT,
            None if kept is None else _layout(kept),
            problem.activation,
            problem.backward,
        )
    if not rows or 0 in shape:
        return None
    rest = (out.device, shape, _layout(problem.x), _layout(out), operands, engine, requested)
    return row_bucket(rows, shape[0]), counts is not None, rest


def _layout(operand: Tensor | Fp8Rows | Fp8Weights | Int4Weights) -> Hashable:
    if isinstance(operand, Tensor):
        return operand.dtype, operand.stride(), operand.data_ptr() % _ALIGNMENT
    scales = operand.scales
    # The strides of rows' scales may follow the row count, so they stay out.
    by_row = scales.stride(-1) == 1
    return _layout(operand.values), scales.shape[-1], by_row, scales.data_ptr() % _ALIGNMENT


def describe(problem: Gemm, engine: str | None, requested: Traits) -> dict[str, object]:
    """Part of the plan file's format. Strides count only by their alignment here."""
    out = problem.out
    found: dict[str, object]
    if isinstance(problem, WeightGradient):
        shape, operands = out.shape, [problem.grad, problem.x, out]
        found = {"kind": "weight_gradient"}
    else:
        x, weights = problem.x, problem.weights
        shape = weights.shape
        values = [part if isinstance(part, Tensor) else part.values for part in (x, weights)]
        operands = [
            *values,
            out,
            *(t for t in (problem.bias, problem.preactivation) if t is not None),
        ]
        found = {"kind": "transposed" if problem.transposed else "forward"}
        if isinstance(x, Fp8Rows):
            found["x"] = "fp8"
        if not isinstance(weights, Tensor):
            found["weights"] = "fp8" if isinstance(weights, Fp8Weights) else f"int4/{weights.group}"
        if problem.bias is not None:
            found["bias"] = True
        if (activation := problem.activation) is not None:
            found["activation"] = activation.kind + "/interleaved" * activation.interleaved
        if problem.preactivation is not None:
            found["preactivation"] = "read" if problem.backward else "written"
    found |= {
        "dtype": dtype_name(out.dtype),
        "experts": shape[0],
        "outputs": shape[1],
        "inputs": shape[2],
        "alignment": min(map(_alignment, operands)),
        "counts": "device" if problem.groups.host_counts is None else "host",
        "rows": typical_rows(problem),
    }
    if engine is not None:
        found["forced"] = engine
    if given := requested.given():
        found["wishes"] = given
    return found


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _alignment(tensor: Tensor) -> int:
    bits = _ALIGNMENT | tensor.data_ptr()
    for stride in tensor.stride():
        if stride != 1:
            bits |= stride * tensor.element_size()
    return bits & -bits
