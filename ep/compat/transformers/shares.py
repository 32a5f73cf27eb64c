"""Ranks that hold the same batch each send a share of it, so that no token is computed twice."""

import math
from typing import Any

import torch
from torch import Tensor

from ep._base.errors import InputError, name_ranks
from ep.compat.transformers.exchanges import Exchanges
from ep.exchange.exchange import Exchange
from ep.exchange.layer import find_layer
from ep.exchange.op import Op

_SAMPLED_COLUMNS = 8
_MOST_DEVIATION = 0.1  # far more than rounding, so that only other tokens exceed it


class Shares:
    """For one call, on `tokens` tokens. The gradient of taking a share is joining, and back."""

    def __init__(self, exchanges: Exchanges, tokens: int) -> None:
        assert exchanges.group is not None
        self._exchanges, self._ranks, self._tokens = exchanges, exchanges.group.size, tokens
        rank = exchanges.group.rank
        self.own = slice(tokens * rank // self._ranks, tokens * (rank + 1) // self._ranks)
        self.largest = (tokens + self._ranks - 1) // self._ranks

    def take(self, whole: Tensor, static: bool) -> Tensor:
        if not (torch.is_grad_enabled() and whole.requires_grad):
            return whole[self.own]
        share: Tensor = _Take.apply(whole, *self._arguments(whole, static))
        return share

    def join(self, share: Tensor, static: bool) -> Tensor:
        whole: Tensor = _Join.apply(share, *self._arguments(share, static))
        return whole

    def require_same_batch(self, x: Tensor) -> None:
        """On the host. Otherwise each rank would go on with parts of the others' results."""
        sums = x.detach()[:, :_SAMPLED_COLUMNS].sum(0, dtype=torch.float32).tolist()
        with self._exchange(x)._communicator as communicator:
            messages = communicator.channel.all_gather(
                [self._tokens, sums], "comparing the batches"
            )
        counts, samples = zip(*(message.value for message in messages), strict=True)
        limit = _MOST_DEVIATION * math.hypot(*samples[0])
        others = [rank for rank, own in enumerate(samples) if math.dist(own, samples[0]) > limit]
        if len(set(counts)) > 1:
            cause = f"they have {', '.join(map(str, counts))} tokens"
        elif others:
            cause = f"the tokens of {name_ranks(others)} differ from those of rank 0"
        else:
            return
        raise InputError(
            f"the ranks of a tensor-parallel group must hold the same batch, but {cause}. Give"
            " them the same inputs and random seed; for a batch on each rank, load the model with"
            " fsdp_size in place of tp_size"
        )

    def _exchange(self, rows: Tensor) -> Exchange:
        """Each rank is one expert, and every row goes to all of them."""
        return self._exchanges.get(self._ranks, self._ranks, rows)

    def _arguments(self, rows: Tensor, static: bool) -> tuple[Any, ...]:
        name, most = self._exchange(rows)._name, self.largest if static else None
        return name, self.own.start, self.own.stop, self._tokens, most


def _all_gather(share: Tensor, exchange: str, tokens: int, most: int | None) -> Tensor:
    """It is static if the largest share, `most`, is given."""
    layer = find_layer(exchange)
    ranks, static = layer.settings.ranks, most is not None
    everyone = torch.arange(ranks, device=share.device).expand(share.shape[0], -1)
    capacity = None if most is None else ranks * most
    rows: Tensor = layer.dispatch(
        share, everyone, None, None, "rank", 1, static, most, capacity, 0
    )[0]
    if most is not None:
        return rows[:tokens].clone()
    if len(rows) != tokens:
        raise InputError(f"the ranks must hold the same batch; {len(rows)} tokens are not {tokens}")
    return rows


def _fake_all_gather(share: Tensor, exchange: str, tokens: int, most: int | None) -> Tensor:
    return share.new_empty((tokens, share.shape[1]))


# Unlike a dispatch's, its shape is known, which a compiled autograd function needs.
_gather: Op = Op(
    "gather_shares(Tensor share, str exchange, SymInt tokens, SymInt? most) -> Tensor",
    _all_gather,
    _fake_all_gather,
    collective=True,
)


class _Take(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: Tensor, *arguments: Any) -> Tensor:
        ctx.exchange, start, stop, ctx.tokens, ctx.most = arguments
        return whole[start:stop].clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _gather(grad, ctx.exchange, ctx.tokens, ctx.most), *(None,) * 5


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, share: Tensor, *arguments: Any) -> Tensor:
        exchange, ctx.start, ctx.stop, tokens, most = arguments
        whole: Tensor = _gather(share, exchange, tokens, most)
        return whole

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad[ctx.start : ctx.stop], *(None,) * 5
