"""Chooses each token's experts. T tokens, H hidden, E experts, K top-k."""

import math
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from ep._base.errors import InputError, require_bool, require_int
from ep.exchange.exchange import Exchange
from ep.exchange.op import is_watched
from ep.exchange.tensors import require_tensor
from ep.moe.router import empty_rank_sums, route
from ep.nn import arguments, data_parallel
from ep.nn.auxiliary import AuxiliaryState
from ep.nn.precision import DefaultDtype

_NO_LOSSES = (1, None, None, False, 0)
_COUNT_TYPES = (torch.int64, torch.int32, torch.float32, torch.float64)


class Router(DefaultDtype):
    """A top-k router for `exchange`, with the parameter `weight` [E, H]. It computes in f32.

    Args:
        score: "softmax" or "sigmoid", applied to the logits.
        normalize: whether a token's K weights are divided by their sum.
        scale: multiplies the weights, last of all.
        groups: cuts the experts into that many equal ranges.
        top_groups: a token's experts come from that many of its best groups.
        group_score: rates a group by the sum of its two best scores ("top2") or its best ("max").
        selection_bias: adds an f32 buffer [E] of that name to the scores, for the choice only.
        balance_coefficient, z_loss_coefficient: the weights of those losses in `ep.balance_loss`.
        balance_over: the tokens to balance: the call's "batch", each "sequence", or the "global"
            batch of all ranks. After `ep.parallelize`, the batch is the global one.

    Attributes:
        load: int64 [E], the slots that this rank's training calls have routed to each expert.
        balance_loss, z_loss: the last training call's losses without coefficients, for logging.
    """

    weight: nn.Parameter
    selection_bias: Tensor | None

    def __init__(
        self,
        exchange: Exchange,
        *,
        score: str = "softmax",
        normalize: bool = True,
        scale: float = 1.0,
        groups: int = 1,
        top_groups: int | None = None,
        group_score: str = "top2",
        selection_bias: bool = False,
        balance_coefficient: float = 0.0,
        balance_over: str = "batch",
        z_loss_coefficient: float = 0.0,
        device: arguments.Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(arguments.require_exchange(exchange), dtype)
        self.exchange = exchange
        self.score = arguments.require_choice("score", score, "softmax", "sigmoid")
        self.normalize = require_bool("normalize", normalize)
        self.scale = arguments.require_factor("scale", scale)
        self.groups, self.top_groups = _checked_groups(exchange, groups, top_groups)
        self.group_score = arguments.require_choice("group_score", group_score, "top2", "max")
        self.balance_coefficient = arguments.require_factor(
            "balance_coefficient", balance_coefficient
        )
        self.balance_over = arguments.require_choice(
            "balance_over", balance_over, "batch", "sequence", "global"
        )
        self.z_loss_coefficient = arguments.require_factor("z_loss_coefficient", z_loss_coefficient)

        experts = exchange.num_experts
        self.weight = arguments.empty_parameter(exchange, (experts, exchange.hidden), device, dtype)
        bias = None
        if require_bool("selection_bias", selection_bias):
            bias = torch.empty(experts, dtype=torch.float32, device=self.weight.device)
        self.register_buffer("selection_bias", bias)

        # Not buffers, which DDP replaces with rank 0's, `to` rounds and `to_empty` loses.
        self.load = torch.zeros(experts, dtype=torch.int64, device=exchange.group.device)
        self._auxiliary = AuxiliaryState(exchange)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """The weight as `nn.Linear` has it; the selection bias and the counters at zero."""
        bound = self.exchange.hidden**-0.5
        with data_parallel.filling(self.weight) as weight:
            weight.uniform_(-bound, bound)
        for state in (self.selection_bias, self.load, self._auxiliary.values):
            if state is not None:
                state.zero_()

    @property
    def balance_loss(self) -> Tensor:
        return self._auxiliary.values[1]

    @property
    def z_loss(self) -> Tensor:
        return self._auxiliary.values[2]

    @property
    def loss_scale(self) -> Tensor:
        """Assign the factor on your loss, and the backward pass adds this router's losses by
        itself, in place of `ep.balance_loss`. None ends that."""
        return self._auxiliary.scale

    @loss_scale.setter
    def loss_scale(self, value: float | Tensor | None) -> None:
        scale = self._auxiliary.scale
        if not isinstance(value, Tensor):
            scale.fill_(1 if value is None else arguments.require_factor("loss_scale", value))
        elif value.numel() == 1:
            scale.copy_(value.detach().reshape(()))
        else:
            raise InputError(f"loss_scale has shape {list(value.shape)}; it must be one number")
        self._auxiliary.has_scale = value is not None

    def forward(self, x: Tensor, mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """[..., H] to int64 ids and f32 weights, both [..., K], the best expert first.

        Where `mask` [...] is false, ids are -1 and weights 0, and the token is not counted.
        """
        weight, bias, state = self.weight, self.selection_bias, self._auxiliary
        has_losses = self.training and bool(self.balance_coefficient or self.z_loss_coefficient)
        is_global = self.balance_over == "global" or state.process_group is not None
        by_sequence = self.balance_over == "sequence"
        try:
            self._check(x, mask, weight, bias)
        except InputError:
            if has_losses and is_global:  # the peers wait for this rank
                state.sum_over_ranks(empty_rank_sums(len(self.load), by_sequence, self.load.device))
            raise

        options = (
            self.exchange.top_k,
            self.score == "sigmoid",
            self.normalize,
            self.scale,
            self.groups,
            self.top_groups,
            self.group_score == "top2",
            by_sequence,
            self.balance_coefficient,
            self.z_loss_coefficient,
        )
        for_losses: tuple[Any, ...] = _NO_LOSSES
        if has_losses:
            sequences = math.prod(x.shape[:-2]) if by_sequence else 1
            for_losses = sequences, state.scale, state.key, is_global, state.epoch()
        trains = has_losses and weight.requires_grad
        records_later = self.training and is_watched()
        load = logged = None
        if self.training and not records_later:
            load, logged = state.counters(self.load, trains)

        weights, ids, loss, losses, _, counts = route(
            x, weight, bias, mask, options, *for_losses, load, logged, records_later
        )
        if records_later:
            state.record(self.load, counts, losses, trains)
        if has_losses:
            state.keep(loss)
        self._require_master_weights(weights)
        return ids, weights

    def _check(self, x: Tensor, mask: Tensor | None, weight: Tensor, bias: Tensor | None) -> None:
        exchange = self.exchange
        arguments.require_tokens(exchange, x, mask)
        experts, device = exchange.num_experts, exchange.group.device
        require_tensor("the router's weight", weight, (experts, exchange.hidden), None, device)
        if bias is not None:
            require_tensor("selection_bias", bias, (experts,), None, device)

    @torch.no_grad()
    def update_selection_bias(self, load: Tensor, rate: float = 1e-3) -> None:
        """Raises the bias of each expert with less than the mean load by `rate`; lowers the others.

        Collective: `load` [E] is summed over the ranks, so that their routers stay the same.
        """
        if self.selection_bias is None:
            raise InputError("selection_bias is False for this router; it must be True")
        rate = arguments.require_factor("rate", rate)
        bias = self.selection_bias
        require_tensor("load", load, tuple(bias.shape), _COUNT_TYPES, bias.device)
        total = self._auxiliary.sum_over_ranks(load.double())
        bias.add_(torch.sign(total.sum() - total * len(total)).float(), alpha=rate)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """The selection bias stays f32, since its steps are below what 16 bits resolve."""
        before = self.selection_bias
        super()._apply(fn, recurse)
        after = self.selection_bias
        if before is not None and after is not None and after.dtype is not torch.float32:
            self.selection_bias = before.to(after.device)
        return self

    def _load_from_state_dict(self, *args: Any) -> None:
        super()._load_from_state_dict(*args)
        if self.selection_bias is not None:  # `assign=True` takes the checkpoint's dtype
            self.selection_bias = self.selection_bias.float()

    def extra_repr(self) -> str:
        text = f"top {self.exchange.top_k} of {self.exchange.num_experts}, {self.score}"
        if self.top_groups < self.groups:
            text += f", {self.top_groups} of {self.groups} groups"
        return text


def _checked_groups(exchange: Exchange, groups: object, top_groups: object) -> tuple[int, int]:
    experts, top_k = exchange.num_experts, exchange.top_k
    if top_k > experts:
        raise InputError(f"the exchange's top_k is {top_k}; a router needs at most {experts}")
    count = require_int("groups", groups, 1, experts)
    if experts % count:
        raise InputError(f"groups is {count}; it must divide the {experts} experts")
    if top_groups is None and count == 1:
        return 1, 1
    return count, require_int("top_groups", top_groups, math.ceil(top_k * count / experts), count)
