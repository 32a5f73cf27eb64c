"""Chooses each token's experts. T tokens, H hidden, E experts, K top-k."""

import math
from collections.abc import Callable
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ep.errors import InputError, require_bool, require_int
from ep.exchange.exchange import Exchange
from ep.exchange.tensors import require_tensor
from ep.nn import arguments, balance, data_parallel

_TINY = 1e-20  # sigmoids can all underflow to zero
_COUNT_TYPES = (torch.int64, torch.int32, torch.float32, torch.float64)


class Router(nn.Module):
    """A top-k router for `exchange`, with the parameter `weight` [E, H]. It computes in f32.

    Args:
        score: "softmax" or "sigmoid", applied to the logits.
        normalize: whether a token's K weights are divided by their sum.
        scale: multiplies the weights, last of all.
        groups: cuts the experts into that many equal ranges.
        top_groups: a token's experts come from that many of its best groups.
        group_score: rates a group by the sum of its two best scores ("top2") or its best ("max").
        selection_bias: adds an f32 buffer [E] of that name to the scores, for the choice only.
        balance_coefficient: in training mode, the backward pass adds the gradient of the balancing
            loss times this and `loss_scale`. Do not add it to your own loss.
        balance_over: the tokens to balance: the call's whole "batch", or each "sequence".

    Attributes:
        load: int64 [E], the slots that this rank has routed to each expert since `load.zero_()`.
        balance_loss: the last training call's loss without its coefficient, for logging.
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
        device: arguments.Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.exchange = arguments.require_exchange(exchange)
        self.score = arguments.require_choice("score", score, "softmax", "sigmoid")
        self.normalize = require_bool("normalize", normalize)
        self.scale = arguments.require_factor("scale", scale)
        self.groups, self.top_groups = _checked_groups(exchange, groups, top_groups)
        self.group_score = arguments.require_choice("group_score", group_score, "top2", "max")
        self.balance_coefficient = arguments.require_factor(
            "balance_coefficient", balance_coefficient
        )
        self.balance_over = arguments.require_choice(
            "balance_over", balance_over, "batch", "sequence"
        )

        experts = exchange.num_experts
        self.weight = arguments.empty_parameter(exchange, (experts, exchange.hidden), device, dtype)
        bias = None
        if require_bool("selection_bias", selection_bias):
            bias = torch.empty(experts, dtype=torch.float32, device=self.weight.device)
        self.register_buffer("selection_bias", bias)

        # Not buffers, which DDP replaces with rank 0's, `to` rounds and `to_empty` loses.
        self.load = torch.zeros(experts, dtype=torch.int64, device=exchange.group.device)
        self.balance_loss = self.load.new_zeros((), dtype=torch.float32)
        self._loss_scale = torch.ones_like(self.balance_loss)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """The weight as `nn.Linear` has it; the selection bias and the counters at zero."""
        bound = self.exchange.hidden**-0.5
        with data_parallel.filling(self.weight) as weight:
            weight.uniform_(-bound, bound)
        for state in (self.selection_bias, self.load, self.balance_loss):
            if state is not None:
                state.zero_()

    @property
    def loss_scale(self) -> Tensor:
        """Set it to the factor on your own loss, from gradient accumulation or a GradScaler."""
        return self._loss_scale

    @loss_scale.setter
    def loss_scale(self, value: float | Tensor) -> None:
        # In place, so that compiled code and captured graphs follow.
        if not isinstance(value, Tensor):
            self._loss_scale.fill_(arguments.require_factor("loss_scale", value))
        elif value.numel() == 1:
            self._loss_scale.copy_(value.detach().reshape(()))
        else:
            raise InputError(f"loss_scale has shape {list(value.shape)}; it must be one number")

    def forward(self, x: Tensor, mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """[..., H] to int64 ids and f32 weights, both [..., K], the best expert first.

        Where `mask` [...] is false, ids are -1 and weights 0, and the token is not counted.
        """
        exchange = self.exchange
        arguments.require_tokens(exchange, x, mask)
        shape = (exchange.num_experts, exchange.hidden)
        weight = require_tensor("the router's weight", self.weight, shape, None, x.device)
        if mask is not None:
            x = torch.where(mask[..., None], x, 0)  # padding may hold NaN
        with torch.autocast(x.device.type, enabled=False):
            logits = F.linear(x.float(), weight.float())
            scores = logits.softmax(-1) if self.score == "softmax" else logits.sigmoid()
            ids = self._choose(scores.detach())
            weights = scores.gather(-1, ids)
            if self.normalize:
                weights = _normalized(weights)
            if self.scale != 1:
                weights = weights * self.scale
            if mask is not None:
                ids = torch.where(mask[..., None], ids, -1)
                weights = torch.where(mask[..., None], weights, 0)
            return ids, self._balance(scores, ids, weights, mask)

    def _choose(self, scores: Tensor) -> Tensor:
        if self.selection_bias is not None:
            scores = scores + self.selection_bias
        if self.top_groups < self.groups:
            grouped = scores.unflatten(-1, (self.groups, -1))
            rated = min(2 if self.group_score == "top2" else 1, grouped.shape[-1])
            ratings = grouped.topk(rated).values.sum(-1)
            best = ratings.topk(self.top_groups).indices
            barred = torch.ones_like(ratings, dtype=torch.bool).scatter(-1, best, False)
            scores = grouped.masked_fill(barred[..., None], -math.inf).flatten(-2)
        return scores.topk(self.exchange.top_k).indices

    def _balance(self, scores: Tensor, ids: Tensor, weights: Tensor, mask: Tensor | None) -> Tensor:
        """Counts the load, and gives `weights` with the balancing loss attached."""
        experts, top_k = self.exchange.num_experts, self.exchange.top_k
        sets = (1, math.prod(ids.shape[:-1]))
        if self.balance_over == "sequence" and ids.dim() > 2:
            sets = (math.prod(ids.shape[:-2]), ids.shape[-2])
        counts = balance.count_slots(ids.reshape(*sets, top_k), experts)
        logged = None
        if self.training and self.balance_coefficient:
            probabilities = scores if self.score == "softmax" else _normalized(scores)
            if mask is not None:
                probabilities = probabilities * mask[..., None]
            loss = balance.balance_loss(probabilities.reshape(*sets, experts), counts, top_k)
            logged = loss.detach()
            factor = self._loss_scale * self.balance_coefficient
            weights = balance.attach_loss(weights, loss * factor)
        balance.record(self.load, self.balance_loss, counts.sum(0), logged)
        return weights

    @torch.no_grad()
    def update_selection_bias(self, load: Tensor, rate: float = 1e-3) -> None:
        """Raises the bias of each expert with less than the mean load by `rate`; lowers the others.

        `load` [E] must be summed over all ranks that hold a copy of this router.
        """
        if self.selection_bias is None:
            raise InputError("selection_bias is False for this router; it must be True")
        rate = arguments.require_factor("rate", rate)
        bias = self.selection_bias
        require_tensor("load", load, tuple(bias.shape), _COUNT_TYPES, bias.device)
        bias.add_(torch.sign(load.sum() - load.double() * len(load)).float(), alpha=rate)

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


def _normalized(scores: Tensor) -> Tensor:
    return scores / (scores.sum(-1, keepdim=True) + _TINY)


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
