"""The experts' feed-forward network and its gradients, as GEMMs. There is no autograd here.

With L experts, hidden size H and intermediate size I, the up projection has weights [L, 2I, H], or
[L, I, H] if the activation has no gate, and the down projection [L, H, I]. Weights may be
transposed views. Surplus rows and transfers are as in `ep.gemm.problems`.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ep._core import Transfer, empty_rows
from ep.gemm import plans
from ep.gemm.activations import Activation
from ep.gemm.problems import DOT_COLUMNS, GroupedGemm, Groups, WeightGradient, Weighting, Weights
from ep.gemm.quantized import Fp8Columns, Fp8Rows
from ep.gemm.unfused import dequantize, sum_rows

_NARROWEST = 8  # columns that every engine takes


class Network(NamedTuple):
    up: Weights
    down: Weights
    activation: Activation
    up_bias: Tensor | None = None
    down_bias: Tensor | None = None


def feed_forward(
    x: Tensor | Fp8Rows,
    network: Network,
    groups: Groups,
    out: Tensor,
    *,
    transfers: tuple[Transfer | None, Transfer | None] = (None, None),
    keep_preactivation: bool = False,
    engine: str | None = None,
    sms: int | None = None,
    inner_fp8: Fp8Rows | None = None,
) -> Tensor | None:
    """Fills `out`, and gives the preactivation if it is kept.

    `transfers` bring `x` and send `out`, which may be one tensor. If `inner_fp8` is given, the
    activation's result is cast into it for the second GEMM.
    """
    (up, down, activation, up_bias, down_bias), rows = network, out.shape[0]
    inner = empty_rows(out, rows, down.shape[2])
    kept = empty_rows(out, rows, up.shape[1]) if keep_preactivation else None
    first = x, usable(up), groups, inner, up_bias, activation, kept
    plans.run(GroupedGemm(*first, transfer=transfers[0], sms=sms, cast=inner_fp8), engine)
    second = inner_fp8 or inner, usable(down), groups, out, down_bias
    plans.run(GroupedGemm(*second, transfer=transfers[1], sms=sms), engine)
    return kept


@dataclass(slots=True)
class Backward:
    """The steps of a backward pass, between which the caller has its exchanges.

    `grad` is the result's gradient without the routing `weights`, so the second GEMM's input and
    result need not have been kept.
    """

    up: Weights  # quantised ones are dequantised for one GEMM at a time, and get no gradient
    down: Weights
    activation: Activation
    groups: Groups
    weights: Tensor | None = None
    engine: str | None = None
    sms: int | None = None
    bias_engine: str | None = None  # a layer's own engine need not take such narrow GEMMs

    def recompute(self, x: Tensor, up_bias: Tensor | None, transfer: Transfer) -> Tensor:
        """The preactivation."""
        out = empty_rows(x, x.shape[0], self.up.shape[1])
        operands = x, usable(self.up), self.groups, out, up_bias
        plans.run(GroupedGemm(*operands, transfer=transfer, sms=self.sms), self.engine)
        return out

    def through_down(
        self,
        grad: Tensor,
        preactivation: Tensor,
        down_bias: Tensor | None,
        *,
        for_down: bool,
        for_weights: bool,
        transfer: Transfer | None = None,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """The preactivation's gradient, what `of_down` needs, and the routing weights' in parts."""
        preactivation = self._plain(preactivation, self.up.shape[1])
        (rows, width), (_, hidden, inputs) = preactivation.shape, self.down.shape
        out, parts = empty_rows(preactivation, rows, width), -(-inputs // DOT_COLUMNS)
        activated = empty_rows(out, rows, inputs) if for_down else None
        dots = own = None
        if for_weights:
            assert self.weights is not None
            dots = empty_rows(self.weights, parts + (down_bias is not None), rows)
            own = dots if down_bias is None else dots[:parts]
        operands = self._rows(grad, hidden), self._transposed(self.down, out.dtype)
        gemm = *operands, self.groups, out, None, self.activation, preactivation
        is_plain = self.weights is None and not for_down
        weighting = None if is_plain else Weighting(self.weights, activated, own)
        plans.run(GroupedGemm(*gemm, True, weighting, transfer, self.sms), self.engine)
        if dots is not None and down_bias is not None:
            dots[parts] = self.dots_with_bias(self._plain(grad, hidden), down_bias)
        return out, activated, dots

    def dots_with_bias(self, grad: Tensor, down_bias: Tensor) -> Tensor:
        biases, out = (
            down_bias[:, None].repeat(1, _NARROWEST, 1),
            empty_rows(grad, len(grad), _NARROWEST),
        )
        plans.run(GroupedGemm(grad, biases, self.groups, out, sms=self.sms), self.bias_engine)
        return out[:, 0]

    def through_up(self, before: Tensor, out: Tensor, transfer: Transfer | None = None) -> None:
        """Fills `out` with the rows' gradient. `before` is that of the preactivation."""
        operands = self._rows(before, self.up.shape[1]), self._transposed(self.up, out.dtype)
        gemm = GroupedGemm(*operands, self.groups, out, transfer=transfer, sms=self.sms)
        plans.run(gemm, self.engine)

    def of_up(self, before: Tensor, x: Tensor, transfer: Transfer | None = None) -> Tensor:
        return self._weight_gradient(before, x, self.up, before.dtype, transfer)

    def of_down(self, grad: Tensor, activated: Tensor, transfer: Transfer | None = None) -> Tensor:
        return self._weight_gradient(grad, activated, self.down, activated.dtype, transfer)

    def of_down_bias(self, grad: Tensor) -> Tensor:
        grad = self._plain(grad, self.down.shape[1])
        if self.weights is None:
            return bias_gradient(grad, self.groups)
        # A weighted sum of rows is a weight gradient.
        factors = grad.new_empty((len(grad), _NARROWEST)).copy_(self.weights[:, None])
        out = grad.new_empty((self.down.shape[0], _NARROWEST, grad.shape[1]))
        plans.run(WeightGradient(factors, grad, self.groups, out, sms=self.sms), self.bias_engine)
        return out[:, 0].clone(memory_format=torch.contiguous_format)

    def _weight_gradient(
        self, grad: Tensor, x: Tensor, of: Weights, dtype: torch.dtype, transfer: Transfer | None
    ) -> Tensor:
        assert isinstance(of, Tensor)
        out = empty_weight_gradient(of, dtype)
        operands = self._columns(grad, of.shape[1]), self._columns(x, of.shape[2])
        return weight_gradient(*operands, out, self.groups, self.engine, transfer, self.sms)

    # The operands in the forms that the GEMMs take. `ep.gemm.fp8_ffn` has others.

    def _plain(self, rows: Tensor, width: int) -> Tensor:
        return rows

    def _rows(self, rows: Tensor, width: int) -> Tensor | Fp8Rows:
        return rows

    def _columns(self, rows: Tensor, width: int) -> Tensor | Fp8Columns:
        return rows

    def _transposed(self, weights: Weights, dtype: torch.dtype) -> Weights:
        return usable(plain(weights, dtype).mT)


def plain(weights: Weights, dtype: torch.dtype) -> Tensor:
    return weights if isinstance(weights, Tensor) else dequantize(weights, dtype)


def usable(weights: Weights) -> Weights:
    """The weights themselves, unless they lie in a way that no GEMM takes."""
    if not isinstance(weights, Tensor):
        return weights
    (_, outputs, inputs), (_, by_output, by_input) = weights.shape, weights.stride()
    if by_output >= inputs if by_input == 1 else by_output == 1 and by_input >= outputs:
        return weights
    return weights.clone(memory_format=torch.contiguous_format)


def empty_weight_gradient(weights: Tensor, dtype: torch.dtype) -> Tensor:
    """It lies as the weights do, so that autograd need not copy it."""
    if weights.stride(2) != 1 and weights.stride(1) == 1:
        return empty_weight_gradient(weights.mT, dtype).mT
    return torch.empty_like(weights, dtype=dtype, memory_format=torch.contiguous_format)


def weight_gradient(
    grad: Tensor | Fp8Columns,
    x: Tensor | Fp8Columns,
    out: Tensor,
    groups: Groups,
    engine: str | None,
    transfer: Transfer | None = None,
    sms: int | None = None,
) -> Tensor:
    if out.stride(2) == 1:
        plans.run(WeightGradient(grad, x, groups, out, transfer, sms), engine)
    else:
        plans.run(WeightGradient(x, grad, groups, out.mT, transfer, sms), engine)
    return out


def bias_gradient(grad: Tensor, groups: Groups) -> Tensor:
    out = grad.new_empty((groups.offsets.shape[0] - 1, grad.shape[1]))
    sum_rows(grad, groups, out)
    return out
