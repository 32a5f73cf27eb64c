"""The feed-forward network of `ep.gemm.ffn`, with FP8 for both operands of every GEMM.

Rows of type uint8 are packed FP8 ones, as they travel and as they are kept.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ep.gemm import casts, ffn, weight_cache
from ep.gemm.problems import Groups, Weights
from ep.gemm.quantized import Fp8Columns, Fp8Rows, Fp8Weights


class Recipe(NamedTuple):
    fp8: torch.dtype  # the device's e4m3 type
    dtype: torch.dtype  # of results
    caches: bool = True  # the casts of weights

    def weights(self, weights: Weights, transposed: bool = False) -> Fp8Weights:
        if isinstance(weights, Tensor):
            cast = weight_cache.cast if self.caches else casts.to_weights
            return cast(weights.mT if transposed else weights, self.fp8)
        assert isinstance(weights, Fp8Weights)
        if transposed:
            return Fp8Weights(weights.values.mT.contiguous(), weights.scales.mT.contiguous())
        return weights


def feed_forward(
    x: Fp8Rows, network: ffn.Network, groups: Groups, out: Tensor, recipe: Recipe, **options: Any
) -> Tensor | None:
    up, down = recipe.weights(network.up), recipe.weights(network.down)
    width = down.shape[2]
    inner = Fp8Rows.of_packed(casts.empty_packed(out, len(out), width), width, recipe.fp8)
    network = network._replace(up=up, down=down)
    kept = ffn.feed_forward(x, network, groups, out, inner_fp8=inner, **options)
    return None if kept is None else casts.cast_to_packed(kept, groups, recipe.fp8)


@dataclass(slots=True)
class Backward(ffn.Backward):
    recipe: Recipe = field(kw_only=True)

    def _plain(self, rows: Tensor, width: int) -> Tensor:
        return casts.dequantize_rows(self._rows(rows, width), self.groups, self.recipe.dtype)

    def _rows(self, rows: Tensor, width: int) -> Fp8Rows:
        if rows.dtype is torch.uint8:
            return Fp8Rows.of_packed(rows, width, self.recipe.fp8)
        return casts.to_rows(rows, self.groups, self.recipe.fp8)

    def _columns(self, rows: Tensor, width: int) -> Fp8Columns:
        x = self._rows(rows, width) if rows.dtype is torch.uint8 else rows
        return casts.to_columns(x, self.groups, self.recipe.fp8)

    def _weights(self, weights: Weights, transposed: bool, dtype: torch.dtype) -> Fp8Weights:
        return self.recipe.weights(weights, transposed)

    def _kept(self, rows: Tensor) -> Tensor:
        return casts.cast_to_packed(rows, self.groups, self.recipe.fp8)
