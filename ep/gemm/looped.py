"""The CPU's engine: a loop over experts, on torch's own operations."""

import functools
from collections.abc import Iterator, Sequence

import torch

_WORTH_WIDENING = 16  # rows; below this, converting the weights costs more than it saves


@functools.cache
def has_cpu_kernels(dtype: torch.dtype) -> bool:
    """Without them, torch's 16-bit products are several times slower than f32."""
    if dtype is torch.float32:
        return True
    query = "_is_mkldnn_bf16_supported" if dtype is torch.bfloat16 else "_is_mkldnn_fp16_supported"
    return torch.backends.mkldnn.is_available() and bool(getattr(torch.ops.mkldnn, query)())


class LoopedEngine:
    def __init__(self, counts: Sequence[int]) -> None:
        self._counts = counts

    def linear(
        self, x: torch.Tensor, weights: torch.Tensor, bias: torch.Tensor | None, out: torch.Tensor
    ) -> None:
        for expert, rows in self._occupied():
            own_bias = None if bias is None else bias[expert]
            _multiply(x[rows], weights[expert].T, own_bias, out[rows], self._counts[expert])

    def input_gradient(self, grad: torch.Tensor, weights: torch.Tensor, out: torch.Tensor) -> None:
        for expert, rows in self._occupied():
            _multiply(grad[rows], weights[expert], None, out[rows], self._counts[expert])

    def weight_gradient(self, grad: torch.Tensor, x: torch.Tensor, out: torch.Tensor) -> None:
        self._clear_empty(out)
        for expert, rows in self._occupied():
            _multiply(grad[rows].T, x[rows], None, out[expert], self._counts[expert])

    def bias_gradient(self, grad: torch.Tensor, out: torch.Tensor) -> None:
        self._clear_empty(out)
        for expert, rows in self._occupied():
            out[expert] = grad[rows].sum(0, dtype=torch.float32)

    def _occupied(self) -> Iterator[tuple[int, slice]]:
        start = 0
        for expert, count in enumerate(self._counts):
            if count:
                yield expert, slice(start, start + count)
            start += count

    def _clear_empty(self, out: torch.Tensor) -> None:
        for expert, count in enumerate(self._counts):
            if count == 0:
                out[expert].zero_()


def _multiply(
    a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None, out: torch.Tensor, rows: int
) -> None:
    if rows >= _WORTH_WIDENING and not has_cpu_kernels(out.dtype):
        wide = torch.empty_like(out, dtype=torch.float32)
        _multiply(a.float(), b.float(), None if bias is None else bias.float(), wide, rows)
        out.copy_(wide)
    elif bias is None:
        torch.mm(a, b, out=out)
    else:
        torch.addmm(bias, a, b, out=out)
