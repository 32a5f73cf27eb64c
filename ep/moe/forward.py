"""The experts' forward pass: dispatch, two GEMMs with the activation between them, and combine.

A token arrives once, and a transfer copies it to its experts' rows while the first GEMM runs. Where
the exchange can overlap, its dispatch and combine only meet the peers, and transfers do the rest.
"""

import functools
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ep._base.profiling import in_range
from ep._core import Cause, Direction, Phase
from ep.balance.replicas import LastingCopies, Replicas, signature_of
from ep.balance.table import lasting_copies, rank_load_of
from ep.exchange.fp8 import PACKED
from ep.exchange.layer import Layer
from ep.gemm import ffn, fp8_ffn
from ep.gemm.activations import Activation
from ep.gemm.quantized import Fp8Rows
from ep.moe import operands, schedule
from ep.moe.operands import Precision, Projection, weights_operand
from ep.moe.schedule import Call


class Kept(NamedTuple):
    """For the backward pass of a batch, or of a half."""

    plan: Tensor
    arrivals: Tensor
    tie: Tensor
    host_counts: Tensor | None
    weights: Tensor | None
    row_index: Tensor
    received: Tensor | None
    preactivation: Tensor | None


@dataclass(slots=True)
class ForwardPass:
    layer: Layer
    up: Projection
    down: Projection
    activation: Activation
    engine: str | None
    precision: Precision
    static: bool
    capacity: int | None
    keeps_rows: bool
    keeps_preactivation: bool
    table: Tensor | None
    layout: str = "indexed"
    copies: list[Any] | None = None  # the lasting ones' `up` and `down`, if they serve this call
    halves: int = 1
    kept: list[Kept] = field(default_factory=list)
    sums: list[Tensor] = field(default_factory=list)

    def run(
        self,
        inputs: tuple[Tensor, Tensor, Tensor | None],
        bias: Tensor | None,
        max_tokens: int | None,
        forked: bool,
    ) -> Tensor:
        """Collective."""
        layer, static, code = self.layer, self.static, self.precision.rows
        self.layout = self._choose_layout()
        may_split = layer.may_split and not static
        capacity = None if may_split else self.capacity
        sent: Any = *inputs, None, self.layout, 1, static, max_tokens, capacity, code
        signature = self._choose_copies() if layer.slots else 0
        first: Any = *sent, 0 if may_split else None, self.table, signature, bool(self.copies)
        side_stream = layer.communicator.side_stream
        got = side_stream.join(layer.dispatch, first) if forked else layer.dispatch(*first)
        if not (may_split and layer.has_second_half()):
            schedule.run_whole(layer, self._after_dispatch(got, bias), static, got[4])
            return self.sums[0]
        self.halves, tokens = 2, len(got[6])
        biases = (None, None) if bias is None else (bias[:tokens], bias[tokens:])
        load = None if self.table is None else rank_load_of(self.table, layer.settings.ranks)
        of_first = None if load is None else load.clone()
        second = self._from_dispatch((*sent, 1, self.table), biases[1])
        schedule.run_halves(layer, self._after_dispatch(got, biases[0]), second)
        if load is not None and of_first is not None:
            load.add_(of_first)
        return torch.cat(self.sums)

    def _choose_copies(self) -> int:
        """Gives what all ranks must agree on."""
        weights, trains = (*self.up, *self.down), self.keeps_rows or self.keeps_preactivation
        if self.table is not None:
            self.copies = lasting_copies(self.table, self.layer, weights, trains)
        return signature_of(weights, bool(self.copies))

    def _replicas(self, plan: Tensor) -> Replicas | None:
        if not self.copies:
            return Replicas(self.layer, plan) if self.layer.slots else None
        recipe, ready = self.precision.recipe(self.layer), list[Any]()
        for values, scales, bias in (self.copies[:3], self.copies[3:]):
            weights = weights_operand(values, scales)
            ready += ffn.usable(weights if recipe is None else recipe.weights(weights)), bias
        return LastingCopies(self.layer, plan, ready)

    def _choose_layout(self) -> str:
        """The expert layout spares a copy, where the rank layout's rows would serve nothing."""
        layer, trains = self.layer, self.keeps_rows or self.keeps_preactivation
        code = self.precision.rows
        if code not in (0, PACKED):
            is_direct = operands.takes_fp8_rows(self.up.weights, layer.checks.fp8_dtype, code)
        elif code == PACKED and (layer.settings.node_count > 1 or layer.settings.exact):
            is_direct = not trains
        else:
            is_direct = not (layer.communicator.has_links or self.static or trains)
        return "expert" if is_direct else "indexed"

    def _from_dispatch(self, sent: tuple[Any, ...], bias: Tensor | None) -> schedule.Pass:
        got = yield Call(self.layer.dispatch, sent, Phase.PLAN, None)
        yield from self._after_dispatch(got, bias)

    def _after_dispatch(self, got: tuple[Any, ...], bias: Tensor | None) -> schedule.Pass:
        received, scales, weights, index, plan, arrivals, tie, host_counts = got
        layer, up, down, static = self.layer, self.up, self.down, self.static
        overlaps, count, arriving, leaving = received is None, tie.shape[1], None, None
        if self.capacity is not None and not static:
            self._check_capacity(count, self.capacity)
        groups = operands.groups_of(layer, plan, host_counts)
        tables = groups.offsets, arrivals, index
        (code, packs_sums, _), recipe = self.precision, self.precision.recipe(layer)
        y = layer.rows(count) if overlaps else layer.empty(count, static)
        rows: Tensor | Fp8Rows
        if self.layout == "expert":
            rows = received if scales is None else Fp8Rows(received, scales)
            if self.keeps_preactivation:
                index = operands.row_index(layer, plan, arrivals, count)
        else:
            rows = y if recipe is None else operands.empty_rows(layer, count, code)
            if overlaps:
                if self.keeps_rows:
                    received = operands.empty_rows(layer, arrivals.shape[0], code)
                arriving = layer.transfer(Direction.DISPATCH, tables, rows, received)
                leaving = layer.transfer(Direction.COMBINE, tables, y, None, weights, packs_sums)
            else:
                received = operands.for_transfer(layer, received, scales, code)
                arriving = layer.transfer(Direction.EXPAND, tables, rows, received)
            if recipe is not None:
                rows = Fp8Rows.of_packed(rows, y.shape[1], recipe.fp8)
        projections = (
            weights_operand(up.weights, up.scales),
            weights_operand(down.weights, down.scales),
        )
        replicas = self._replicas(plan)
        feed_forward: Any = ffn.feed_forward
        if recipe is not None:
            feed_forward = functools.partial(fp8_ffn.feed_forward, recipe=recipe)
        preactivation = in_range("experts", feed_forward)(
            rows,
            ffn.Network(*projections, self.activation, up.bias, down.bias),
            groups,
            y,
            transfers=(arriving, leaving),
            keep_preactivation=self.keeps_preactivation,
            engine=self.engine,
            sms=layer.gemm_sms(tie.shape[0], self.halves > 1),
            replicas=replicas,
        )
        if replicas is not None:
            replicas.finish_sending()
        received = received if self.keeps_rows else None
        self.kept.append(
            Kept(plan, arrivals, tie, host_counts, weights, index, received, preactivation)
        )
        route = plan, arrivals, tie, self.layout, static
        sent = route, y, None if overlaps else weights, bias, None, None, overlaps, packs_sums
        self.sums.append((yield Call(layer.combine, sent, Phase.COMBINE_START, plan))[0])

    def _check_capacity(self, count: int, capacity: int) -> None:
        count += sum(half.tie.shape[1] for half in self.kept)
        if count > capacity and len(self.kept) + 1 == self.halves:
            self.layer.fail(Cause.ROWS, count, capacity)
