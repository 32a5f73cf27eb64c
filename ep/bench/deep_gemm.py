"""DeepGEMM's two grouped GEMMs, without the activation and the cast between them."""

import importlib
import itertools
from typing import Any

import torch
from torch import Tensor

from ep.gemm.ffn import Network
from ep.gemm.problems import Weights
from ep.gemm.quantized import FP8_BLOCK, Fp8Rows
from ep.testing.workload import Workload


def obstacle(workload: Workload) -> str | None:
    model = workload.model
    try:
        importlib.import_module("deep_gemm")
    except ImportError as error:
        return f"it does not import ({error})"
    if workload.dtype is not torch.bfloat16 or model.bias:
        return "it takes bf16, and no biases"
    if model.hidden % FP8_BLOCK or model.intermediate % FP8_BLOCK:
        return f"it needs sizes that are multiples of {FP8_BLOCK}"
    return None


class DeepGemm:
    """Each expert's rows are padded as it asks. `places` are those of the real ones."""

    def __init__(
        self, x: Tensor, counts: list[int], copies: list[Network], fp8: torch.dtype | None
    ) -> None:
        self._library: Any = importlib.import_module("deep_gemm")
        self._copies, self._fp8 = copies, fp8
        unit = self._library.get_mk_alignment_for_contiguous_layout()
        padded = [count + -count % unit for count in counts]
        starts = itertools.accumulate(padded, initial=0)
        own = (torch.arange(start, start + n) for start, n in zip(starts, counts, strict=False))
        self.places = torch.cat(list(own)).to(x.device)
        self._experts = torch.full((sum(padded),), -1, dtype=torch.int32, device=x.device)
        self._experts[self.places] = torch.repeat_interleave(torch.tensor(counts)).to(self._experts)
        self._out = x.new_zeros((sum(padded), x.shape[1])).index_copy_(0, self.places, x)
        self._x = self._operand(self._out.clone())
        self._sums = x.new_zeros((sum(padded), copies[0].up.shape[1]))
        self._multiply(self._x, copies[0].up, self._sums)
        self._inner = self._operand(copies[0].activation(self._sums))

    def __call__(self, number: int) -> Tensor:
        network = self._copies[number % len(self._copies)]
        self._multiply(self._x, network.up, self._sums)
        self._multiply(self._inner, network.down, self._out)
        return self._out

    def _operand(self, rows: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        if self._fp8 is None:
            return rows
        made = Fp8Rows.quantize(rows, self._fp8)
        return made.values, made.scales.T.contiguous().T  # or it transposes them in each call

    def _multiply(self, rows: object, weights: Weights, out: Tensor) -> None:
        if isinstance(weights, Tensor):
            self._library.m_grouped_bf16_gemm_nt_contiguous(rows, weights, out, self._experts)
        else:
            pair = weights.values, weights.scales
            self._library.m_grouped_fp8_gemm_nt_contiguous(rows, pair, out, self._experts)
