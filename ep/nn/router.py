"""Chooses each token's experts. T tokens, H hidden, E experts, K top-k."""

import math
from collections.abc import Callable
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ep._base.errors import InputError, require_bool, require_int
from ep.exchange.exchange import Exchange
from ep.exchange.tensors import require_tensor
from ep.nn import arguments, balance, data_parallel
from ep.nn.auxiliary import AuxiliaryState
from ep.nn.precision import DefaultDtype

_TINY = 1e-20  # sigmoids can all underflow to zero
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
        with torch.autocast(self.load.device.type, enabled=False):
            try:
                logits = self._logits(x, mask)
            except InputError:
                if self._has_losses() and self._sums_over_ranks():  # the peers wait for this rank
                    balance.sum_nothing(self.load, self._auxiliary.sum_over_ranks)
                raise
            scores, ids, weights = self._route(logits, mask)
            if self.training:
                weights = self._balance(logits, scores, ids, weights, mask)
        self._require_master_weights(weights)
        return ids, weights

    def _logits(self, x: Tensor, mask: Tensor | None) -> Tensor:
        exchange = self.exchange
        arguments.require_tokens(exchange, x, mask)
        shape = (exchange.num_experts, exchange.hidden)
        weight = require_tensor("the router's weight", self.weight, shape, None, x.device)
        if mask is not None:
            x = torch.where(mask[..., None], x, 0)  # padding may hold NaN
        return F.linear(x.float(), weight.float())

    def _route(self, logits: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        scores = logits.softmax(-1) if self.score == "softmax" else logits.sigmoid()
        ids = self._choose(logits.detach(), scores.detach())
        weights = scores.gather(-1, ids)
        if self.normalize:
            weights = _normalized(weights)
        if self.scale != 1:
            weights = weights * self.scale
        if mask is not None:
            ids = torch.where(mask[..., None], ids, -1)
            weights = torch.where(mask[..., None], weights, 0)
        return scores, ids, weights

    def _choose(self, logits: Tensor, scores: Tensor) -> Tensor:
        """Scores round to 0 and 1 long before their logits are equal, so logits break ties."""
        biased = None if self.selection_bias is None else scores + self.selection_bias
        if self.top_groups < self.groups:
            barred = self._barred(logits, scores if biased is None else biased)
            if biased is None:
                logits = logits.masked_fill(barred, -math.inf)
            else:
                biased = biased.masked_fill(barred, -math.inf)
        return _best(logits, biased, self.exchange.top_k)

    def _barred(self, logits: Tensor, scores: Tensor) -> Tensor:
        """Bool [..., E]: the experts outside each token's best groups."""
        logits, scores = (each.unflatten(-1, (self.groups, -1)) for each in (logits, scores))
        size = scores.shape[-1]
        if self.group_score == "max" or size == 1:
            ratings, odds = scores.amax(-1), logits.amax(-1)
        else:
            ratings, two = scores.topk(2).values.sum(-1), logits.topk(2).values
            if self.score == "softmax":
                odds = torch.logaddexp(*two.unbind(-1))
            else:  # the logit of their mean score
                logs = F.logsigmoid(torch.stack([two, -two]))
                odds = torch.sub(*torch.logaddexp(*logs.unbind(-1)).unbind())
        best = _best(odds, ratings, self.top_groups)
        barred = torch.ones_like(ratings, dtype=torch.bool).scatter(-1, best, False)
        return barred[..., None].expand(scores.shape).flatten(-2)

    def _has_losses(self) -> bool:
        return self.training and bool(self.balance_coefficient or self.z_loss_coefficient)

    def _sums_over_ranks(self) -> bool:
        return self.balance_over == "global" or self._auxiliary.process_group is not None

    def _balance(
        self, logits: Tensor, scores: Tensor, ids: Tensor, weights: Tensor, mask: Tensor | None
    ) -> Tensor:
        """Counts the load, and gives `weights` with the losses attached."""
        experts, top_k, auxiliary = self.exchange.num_experts, self.exchange.top_k, self._auxiliary
        by_sequence = self.balance_over == "sequence"
        sets = (1, math.prod(ids.shape[:-1]))
        if by_sequence and ids.dim() > 2:
            sets = (math.prod(ids.shape[:-2]), ids.shape[-2])
        counts = balance.count_slots(ids.reshape(*sets, top_k), experts)
        if not self._has_losses():
            auxiliary.record(self.load, counts.sum(0))
            return weights

        probabilities = scores if self.score == "softmax" else _normalized(scores)
        z = logits.logsumexp(-1).square() if self.z_loss_coefficient else logits.new_zeros(())
        if mask is not None:
            probabilities, z = probabilities * mask[..., None], z * mask
        losses = balance.losses(
            probabilities.reshape(*sets, experts).sum(1),
            counts,
            z.sum(),
            top_k,
            by_sequence=by_sequence,
            sum_over_ranks=auxiliary.sum_over_ranks if self._sums_over_ranks() else None,
        )
        loss = losses[0] * self.balance_coefficient + losses[1] * self.z_loss_coefficient
        values = torch.stack([loss, losses[0] * bool(self.balance_coefficient), losses[1]]).detach()
        auxiliary.record(self.load, counts.sum(0), values, trains=self.weight.requires_grad)
        return auxiliary.attach(weights, loss)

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


def _best(logits: Tensor, scores: Tensor | None, count: int) -> Tensor:
    """The best by score, then by logit, then by lower number. `topk` leaves ties to the device."""
    order = logits.argsort(dim=-1, descending=True, stable=True)
    if scores is None:
        return order[..., :count].contiguous()
    places = scores.gather(-1, order).argsort(dim=-1, descending=True, stable=True)
    return order.gather(-1, places[..., :count])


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
