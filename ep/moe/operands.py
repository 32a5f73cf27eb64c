"""What the experts' ops have in common. Their arguments can only be tensors and plain values."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from ep._base.torch_private import FSDP_MARK
from ep.exchange import fp8
from ep.exchange.layer import Layer
from ep.gemm import casts
from ep.gemm.fp8_ffn import Recipe
from ep.gemm.problems import Groups, Weights
from ep.gemm.quantized import FP8_BLOCK, Fp8Rows, Fp8Weights, Int4Weights, Mxfp4Weights


class Projection(NamedTuple):
    weights: Tensor  # [L, outputs, inputs], or the values of quantised weights
    scales: Tensor | None
    bias: Tensor | None


class Precision(NamedTuple):
    """In which formats a layer's rows travel and are multiplied."""

    rows: int = 0  # a code of `ep.exchange.fp8`. With PACKED, gradients and GEMMs are FP8 too.
    packs_sums: bool = False  # on their way back
    caches_casts: bool = True  # of weights

    def recipe(self, layer: Layer) -> Recipe | None:
        if self.rows != fp8.PACKED:
            return None
        assert layer.checks.fp8_dtype is not None
        return Recipe(layer.checks.fp8_dtype, layer.settings.dtype, self.caches_casts)


def in_fp8(module: nn.Module, static: bool, packs_sums: bool = False) -> Precision:
    """The casts of its weights are kept, unless FSDP frees those or a compiler may record them."""
    is_transient = hasattr(module, FSDP_MARK) or (static and torch.compiler.is_compiling())
    return Precision(fp8.PACKED, packs_sums, not is_transient)


def groups_of(layer: Layer, plan: Tensor, host_counts: Tensor | None) -> Groups:
    """A static batch has no `host_counts`; its surplus rows hold anything, in the results too."""
    offsets = plan[: layer.checks.local_experts + 1]
    return Groups(offsets, None if host_counts is None else host_counts.tolist())


def takes_fp8_rows(weights: Tensor, rows: torch.dtype | None, code: int) -> bool:
    """Whether the first GEMM takes such rows as they arrive."""
    format = fp8.format_of(code)
    return weights.dtype is rows and format.block == FP8_BLOCK and not format.has_exponents


def scales_by_row(code: int) -> int:
    """The format that gives the same values, with the scales by row."""
    return code and fp8.format_of(code)._replace(scale_layout="row").code()


def empty_rows(layer: Layer, count: int, code: int) -> Tensor:
    """For a transfer to fill."""
    if code != fp8.PACKED:
        return layer.rows(count)
    size = Fp8Rows.packed_bytes(layer.settings.hidden)
    return torch.empty((count, size), dtype=torch.uint8, device=layer.communicator.device)


def for_transfer(layer: Layer, rows: Tensor, scales: Tensor | None, code: int) -> Tensor:
    """A dispatch's result, in the form of `empty_rows`."""
    if scales is None:
        return rows
    if code == fp8.PACKED:
        return casts.packed(Fp8Rows(rows, scales))
    block = fp8.format_of(code).block
    return fp8.dequantize(rows, scales, block, layer.settings.dtype).contiguous()


def weights_operand(values: Tensor, scales: Tensor | None) -> Weights:
    if scales is None:
        return values
    if values.dtype is torch.int32:
        return Int4Weights(values.view(torch.uint8), scales)
    return (Mxfp4Weights if values.dtype is torch.uint8 else Fp8Weights)(values, scales)


def inputs_of(values: Tensor) -> int:
    """Of weights [L, outputs, ...], which may be packed."""
    return values.shape[2] * {torch.int32: 8, torch.uint8: 2}.get(values.dtype, 1)


def row_index(layer: Layer, plan: Tensor, arrivals: Tensor, rows: int) -> Tensor:
    """Each row's arrival, which only a dispatch in indexed layout gives by itself."""
    counts_at = 2 * layer.checks.local_experts + 1
    numbers = torch.arange(len(arrivals), dtype=torch.int32, device=plan.device)[:, None]
    slots = arrivals[:, : layer.settings.top_k]
    is_real = (slots >= 0) & (numbers < plan[counts_at : counts_at + layer.settings.ranks].sum())
    index = plan.new_zeros(rows + 1)
    index[torch.where(is_real, slots, rows)] = numbers
    return index[:rows]
