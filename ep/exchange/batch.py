"""What a dispatch returns. T tokens, H hidden, K top-k, L local experts, R ranks.

"rows" is one dimension, or [L, capacity] in padded layout.
"""

import dataclasses
import math
from typing import Any

import torch

from ep._base.torch_private import pytree
from ep.exchange import fp8


@dataclasses.dataclass(eq=False)
class Route:
    """The way that a batch's rows came, for the calls that follow it. Its fields are internal.

    What varies from batch to batch is in tensors, so that compiled code need not be specialised.
    """

    plan: (
        torch.Tensor
    )  # the offsets, the counts, the ranks' counts and loads, and the slots' places
    arrivals: torch.Tensor  # [tokens received, K + 2]: each slot's place here, the token, its rank
    # [T, rows, 0]. It holds those sizes, and makes a combine's backward pass lead to dispatch's.
    tie: torch.Tensor
    host_counts: torch.Tensor | None  # `counts` on the CPU; a static call has none
    topk_idx: torch.Tensor | None
    layout: str
    static: bool
    exchange: str
    local_experts: int
    ranks: int

    @property
    def tokens(self) -> int:
        return self.tie.shape[0]

    @property
    def rows(self) -> tuple[int, ...]:
        return tuple(self.tie.shape)[1:-1]

    def table(self, start: int, size: int) -> torch.Tensor:
        # Through `data`, or autograd would take a write there for one to the part that it saves.
        return self.plan.data[start : start + size]

    @property
    def offsets(self) -> torch.Tensor | None:
        return None if self.layout == "rank" else self.table(0, self.local_experts + 1)

    @property
    def counts(self) -> torch.Tensor:
        return self.table(self.local_experts + 1, self.local_experts)

    @property
    def rank_counts(self) -> torch.Tensor:
        return self.table(2 * self.local_experts + 1, self.ranks)

    def source(self) -> tuple[torch.Tensor, torch.Tensor]:
        arrivals, rows = self.arrivals.long(), self.rows
        numbers = torch.arange(arrivals.shape[0], device=arrivals.device)[:, None]
        places = numbers if self.layout == "rank" else arrivals[:, :-2]
        count = math.prod(rows)
        # Other ranks' slots and a static call's surplus hit the spare entry.
        places = torch.where((numbers < self.rank_counts.sum()) & (places >= 0), places, count)

        def by_row(values: torch.Tensor) -> torch.Tensor:
            spread = values.new_full((count + 1,), -1)
            spread[places] = values[:, None]
            return spread[:-1].view(rows)

        return by_row(arrivals[:, -1]), by_row(arrivals[:, -2])


@dataclasses.dataclass(eq=False)
class Batch:
    """The rows that one dispatch brought to this rank."""

    x: torch.Tensor  # [rows, H]
    weights: torch.Tensor | None  # f32; [rows], or [rows, K] in rank layout
    topk_idx: torch.Tensor | None  # rank layout: int64 [rows, K], local experts or -1
    route: Route
    scales: torch.Tensor | None  # of an FP8 `x`
    _stand_in: torch.Tensor | None  # takes the gradient for an FP8 `x`
    _fp8: int
    _dtype: torch.dtype

    @property
    def counts(self) -> torch.Tensor:
        """int32 [L]."""
        return self.route.counts

    @property
    def offsets(self) -> torch.Tensor | None:
        """int32 [L + 1], except in rank layout."""
        return self.route.offsets

    @property
    def rank_counts(self) -> torch.Tensor:
        """int32 [R]."""
        return self.route.rank_counts

    def dequantize(self) -> torch.Tensor:
        """The rows in the exchange's type. Gradients pass through a cast unchanged."""
        if self.scales is None:
            return self.x
        block = fp8.format_of(self._fp8).block
        values = fp8.dequantize(self.x, self.scales, block, self._dtype)
        # Not an autograd.Function, whose gradient torch 2.11's compiler can lose.
        return values if self._stand_in is None else values + self._stand_in

    def source(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Each row's source rank and token, as two int64 [rows] tensors; -1 for other rows."""
        return self.route.source()


def _register_pytree(kind: Any) -> None:
    """Tensors and routes are children; everything else, None included, is context."""

    def flatten_with_keys(value: Any) -> tuple[list[tuple[Any, Any]], Any]:
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(kind)}
        names = tuple(
            name for name, item in fields.items() if isinstance(item, (torch.Tensor, Route))
        )
        constants = tuple((name, item) for name, item in fields.items() if name not in names)
        return [(pytree.GetAttrKey(name), fields[name]) for name in names], (names, constants)

    def flatten(value: Any) -> tuple[list[Any], Any]:
        children, context = flatten_with_keys(value)
        return [child for _, child in children], context

    def unflatten(children: Any, context: Any) -> Any:
        names, constants = context
        return kind(**dict(zip(names, children, strict=True)), **dict(constants))

    pytree.register_pytree_node(kind, flatten, unflatten, flatten_with_keys_fn=flatten_with_keys)


_register_pytree(Route)
_register_pytree(Batch)
