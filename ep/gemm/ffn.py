"""The experts' feed-forward network and its gradients, as GEMMs. There is no autograd here.

With L experts, hidden size H and intermediate size I, the up projection has weights [L, 2I, H], or
[L, I, H] if the activation has no gate, and the down projection [L, H, I]. Weights may be
transposed views. Surplus rows and transfers are as in `ep.gemm.problems`.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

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


class Replicas(Protocol):
    """The last groups of rows, whose experts are other ranks'. See `ep.balance.replicas`."""

    def send(self, *operands: Weights | None) -> list[Any]:
        """Starts a pass. Gives the replicas' operands for these of this rank's experts."""

    def run(
        self, gemm: GroupedGemm, weights: Weights, bias: Tensor | None, engine: str | None
    ) -> None:
        """`gemm` has all groups, and the operands of this rank's experts."""

    def run_weight_gradient(self, gemm: WeightGradient, engine: str | None) -> None: ...

    def own_part(self, gradient: Tensor) -> Tensor:
        """Of a gradient that has an entry for each group."""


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
    replicas: Replicas | None = None,
) -> Tensor | None:
    """Fills `out`, and gives the preactivation if it is kept.

    `transfers` bring `x` and send `out`, which may be one tensor. If `inner_fp8` is given, the
    activation's result is cast into it for the second GEMM.
    """
    (up, down, activation, up_bias, down_bias), rows = network, out.shape[0]
    inner = empty_rows(out, rows, down.shape[2])
    kept = empty_rows(out, rows, up.shape[1]) if keep_preactivation else None
    first = GroupedGemm(x, usable(up), groups, inner, up_bias, activation, kept)
    second = GroupedGemm(inner_fp8 or inner, usable(down), groups, out, down_bias)
    first.transfer, second.transfer = transfers
    first.sms, second.sms, first.cast = sms, sms, inner_fp8
    if replicas is None:
        plans.run(first, engine)
        plans.run(second, engine)
    else:
        copies = replicas.send(first.weights, up_bias, second.weights, down_bias)
        replicas.run(first, copies[0], copies[1], engine)
        replicas.run(second, copies[2], copies[3], engine)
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
    replicas: Replicas | None = None
    _sent: dict[str, tuple[Any, Any]] = field(default_factory=dict)  # own operands and replicas'

    def send_weights(
        self, biases: tuple[Tensor | None, ...], recomputes: bool, dtype: torch.dtype
    ) -> None:
        """To the replicas, before any other step."""
        assert self.replicas is not None
        own: dict[str, Weights | None] = {
            name: self._operand(name, dtype) for name in ("down", "up")
        }
        own |= {"up_bias": biases[0] if recomputes else None, "down_bias": biases[1]}
        if recomputes and not isinstance(own["up"], Tensor):
            own["forward"] = self._operand("forward", dtype)
        pairs = zip(own.values(), self.replicas.send(*own.values()), strict=True)
        self._sent = dict(zip(own, pairs, strict=True))
        if recomputes and "forward" not in own:
            self._sent["forward"] = self._sent["up"][0].mT, self._sent["up"][1].mT

    def recompute(
        self, x: Tensor, up_bias: Tensor | None, transfer: Transfer, dtype: torch.dtype
    ) -> Tensor:
        """The preactivation."""
        _, outputs, hidden = self.up.shape
        out = x.new_empty((len(x), outputs), dtype=dtype)
        operands = self._rows(x, hidden), self._operand("forward", dtype), self.groups, out, up_bias
        self._run("forward", GroupedGemm(*operands, transfer=transfer, sms=self.sms))
        return self._kept(out)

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
        operands = self._rows(grad, hidden), self._operand("down", out.dtype)
        gemm = *operands, self.groups, out, None, self.activation, preactivation
        is_plain = self.weights is None and not for_down
        weighting = None if is_plain else Weighting(self.weights, activated, own)
        self._run("down", GroupedGemm(*gemm, True, weighting, transfer, self.sms))
        if dots is not None and down_bias is not None:
            if self._sent:
                down_bias = torch.cat(self._sent["down_bias"])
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
        operands = self._rows(before, self.up.shape[1]), self._operand("up", out.dtype)
        self._run("up", GroupedGemm(*operands, self.groups, out, transfer=transfer, sms=self.sms))

    def of_up(self, before: Tensor, x: Tensor, transfer: Transfer | None = None) -> Tensor:
        return self._weight_gradient(before, x, self.up, before.dtype, transfer)

    def of_down(self, grad: Tensor, activated: Tensor, transfer: Transfer | None = None) -> Tensor:
        return self._weight_gradient(grad, activated, self.down, activated.dtype, transfer)

    def of_up_bias(self, before: Tensor) -> Tensor:
        return self._own_part(bias_gradient(before, self.groups))

    def of_down_bias(self, grad: Tensor) -> Tensor:
        grad = self._plain(grad, self.down.shape[1])
        if self.weights is None:
            return self.of_up_bias(grad)
        # A weighted sum of rows is a weight gradient.
        factors = grad.new_empty((len(grad), _NARROWEST)).copy_(self.weights[:, None])
        out = grad.new_empty((len(self.groups.offsets) - 1, _NARROWEST, grad.shape[1]))
        plans.run(WeightGradient(factors, grad, self.groups, out, sms=self.sms), self.bias_engine)
        return self._own_part(out[:, 0].clone(memory_format=torch.contiguous_format))

    def _own_part(self, gradient: Tensor) -> Tensor:
        return gradient if self.replicas is None else self.replicas.own_part(gradient)

    def _operand(self, name: str, dtype: torch.dtype) -> Weights:
        """The weights through "down" or "up", or those of the first "forward" GEMM."""
        if name in self._sent:
            own: Weights = self._sent[name][0]
            return own
        return self._weights(self.down if name == "down" else self.up, name != "forward", dtype)

    def _run(self, name: str, gemm: GroupedGemm) -> None:
        if self.replicas is None:
            plans.run(gemm, self.engine)
        else:
            bias = None if gemm.bias is None else self._sent["up_bias"][1]
            self.replicas.run(gemm, self._sent[name][1], bias, self.engine)

    def _weight_gradient(
        self, grad: Tensor, x: Tensor, of: Weights, dtype: torch.dtype, transfer: Transfer | None
    ) -> Tensor:
        assert isinstance(of, Tensor)
        out = empty_weight_gradient(of, dtype)
        operands = self._columns(grad, of.shape[1]), self._columns(x, of.shape[2])
        return weight_gradient(
            *operands, out, self.groups, self.engine, transfer, self.sms, self.replicas
        )

    # The operands in the forms that the GEMMs take. `ep.gemm.fp8_ffn` has others.

    def _plain(self, rows: Tensor, width: int) -> Tensor:
        return rows

    def _rows(self, rows: Tensor, width: int) -> Tensor | Fp8Rows:
        return rows

    def _columns(self, rows: Tensor, width: int) -> Tensor | Fp8Columns:
        return rows

    def _weights(self, weights: Weights, transposed: bool, dtype: torch.dtype) -> Weights:
        return usable(plain(weights, dtype).mT if transposed else weights)

    def _kept(self, rows: Tensor) -> Tensor:
        return rows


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
    replicas: Replicas | None = None,
) -> Tensor:
    run = plans.run if replicas is None else replicas.run_weight_gradient
    if out.stride(2) == 1:
        run(WeightGradient(grad, x, groups, out, transfer, sms), engine)
    else:
        run(WeightGradient(x, grad, groups, out.mT, transfer, sms), engine)
    return out


def bias_gradient(grad: Tensor, groups: Groups) -> Tensor:
    out = grad.new_empty((groups.offsets.shape[0] - 1, grad.shape[1]))
    sum_rows(grad, groups, out)
    return out
