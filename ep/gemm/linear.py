"""One linear layer per expert, over rows that are grouped by expert."""

import functools
import warnings
from collections.abc import Sequence

import torch
import torch.nn.functional as F

from ep import _core, backends
from ep.errors import Error

_WORTH_WIDENING = 16  # rows; below this, converting the weights costs more than it saves


def expert_linear(
    x: torch.Tensor,
    weights: torch.Tensor,
    bias: torch.Tensor | None,
    counts: Sequence[int],
    out: torch.Tensor,
) -> torch.Tensor:
    """Fills `out` with `x @ weights[e].T + bias[e]` for expert e's `counts[e]` rows.

    All tensors are contiguous and of one dtype; `weights` is [experts, outputs, inputs].
    """
    if x.device.type == "cpu":
        _with_torch(x, weights, bias, counts, out)
    else:
        _with_lt(x, weights, bias, counts, out)
    return out


def _with_torch(
    x: torch.Tensor,
    weights: torch.Tensor,
    bias: torch.Tensor | None,
    counts: Sequence[int],
    out: torch.Tensor,
) -> None:
    start = 0
    for expert, count in enumerate(counts):
        if count == 0:
            continue
        rows = slice(start, start + count)
        start += count
        own_bias = None if bias is None else bias[expert]
        if count >= _WORTH_WIDENING and not has_cpu_kernels(x.dtype):
            wide_bias = None if own_bias is None else own_bias.float()
            out[rows] = F.linear(x[rows].float(), weights[expert].float(), wide_bias)
        elif own_bias is None:
            torch.mm(x[rows], weights[expert].T, out=out[rows])
        else:
            torch.addmm(own_bias, x[rows], weights[expert].T, out=out[rows])


@functools.cache
def has_cpu_kernels(dtype: torch.dtype) -> bool:
    """Without them, torch's 16-bit products are several times slower than f32."""
    if dtype is torch.float32:
        return True
    query = "_is_mkldnn_bf16_supported" if dtype is torch.bfloat16 else "_is_mkldnn_fp16_supported"
    return torch.backends.mkldnn.is_available() and bool(getattr(torch.ops.mkldnn, query)())


def _with_lt(
    x: torch.Tensor,
    weights: torch.Tensor,
    bias: torch.Tensor | None,
    counts: Sequence[int],
    out: torch.Tensor,
) -> None:
    gemm = _core.ExpertGemm()
    gemm.device = x.device.index
    gemm.dtype = backends.NATIVE_DTYPES[x.dtype]
    gemm.outputs, gemm.inputs = weights.shape[1:]
    gemm.x = x.data_ptr()
    gemm.weights = weights.data_ptr()
    gemm.bias = 0 if bias is None else bias.data_ptr()
    gemm.out = out.data_ptr()
    gemm.counts = counts
    engine = backends.load_gemm_engine(backends.platform_of(x.device))
    try:
        misses = engine.run(gemm, backends.current_stream(x.device))
    except RuntimeError as error:
        raise Error(str(error)) from error
    if misses:
        warnings.warn(
            f"ep: the GEMM library offers no algorithm for some row counts of {x.dtype} weights"
            f" {list(weights.shape[1:])}, so it will choose on every call, which is slower",
            RuntimeWarning,
            stacklevel=2,
        )
