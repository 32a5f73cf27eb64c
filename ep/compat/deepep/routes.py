"""All that the drop-in reads of a route's internal tables."""

import dataclasses

import torch
from torch import Tensor

from ep import _core
from ep.exchange.batch import Route
from ep.exchange.exchange import Exchange


def lend(route: Route, exchange: Exchange) -> Route:
    """The same route for an exchange that differs only in its rows' length and type."""
    return dataclasses.replace(route, exchange=exchange._name)


def tables(route: Route) -> list[Tensor]:
    return [route.plan, route.arrivals]


def arrivals(route: Route) -> tuple[Tensor, Tensor, Tensor]:
    """For each token received: its K rows (in rank layout, experts), its number and its rank.

    -1 stands for other ranks' slots, and fills a static call's surplus.
    """
    table = route.arrivals
    if route.static:
        numbers = torch.arange(len(table), device=table.device)
        table = torch.where(numbers[:, None] < route.rank_counts.sum(), table, -1)
    return table[:, :-2], table[:, -2], table[:, -1]


def received_ids(route: Route) -> Tensor | None:
    """The batch's `topk_idx` anew, since clients write to the one that they were given."""
    return arrivals(route)[0].long() if route.layout == "rank" else None


def departures(route: Route) -> tuple[Tensor, Tensor, Tensor]:
    """[T, K] each: a slot's rank or -1, its local expert there, and its token's arrival or -1."""
    top_k = route.arrivals.shape[1] - 2
    words = route.tokens * top_k * _core.SLOT_WORDS
    end = len(route.plan) - 2 * (route.local_experts + 1)  # a span for each expert follows them
    slots = route.plan[end - words : end].view(route.tokens, top_k, _core.SLOT_WORDS)
    expert, _, arrival, rank_and_count = slots.unbind(2)
    rank = rank_and_count << 16 >> 16
    return rank, expert, torch.where(rank >= 0, arrival, -1)


def sent_ids(route: Route) -> Tensor:
    """The `topk_idx` that made the route. All ranks have equally many experts."""
    rank, expert, _ = departures(route)
    return torch.where(rank >= 0, rank * route.local_experts + expert, -1).long()
