"""What a dispatch returns. T tokens, H hidden, K top-k, L local experts, R ranks."""

import dataclasses
from typing import Any

import torch
from torch.utils import _pytree as pytree


@dataclasses.dataclass(frozen=True, eq=False)
class Route:
    """The way back for a batch's rows, for `combine` and `empty`. Its fields are internal."""

    plan: torch.Tensor  # where each of this rank's slots went
    arrivals: torch.Tensor  # [tokens received, K + 1]: each slot's place here, then the token
    exchange_id: str
    stream: int  # on which the tensors were allocated
    layout: str
    tokens: int
    rows: int
    host_counts: tuple[int, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Batch:
    """The rows that one dispatch brought to this rank."""

    x: torch.Tensor  # [rows, H]
    weights: torch.Tensor | None  # f32; [rows], or [rows, K] in rank layout
    topk_idx: torch.Tensor | None  # rank layout: int64 [rows, K], local experts or -1
    counts: torch.Tensor  # int32 [L]
    offsets: torch.Tensor | None  # expert layout: int32 [L + 1]
    rank_counts: torch.Tensor  # int32 [R]
    route: Route

    def source(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Each row's source rank and token, as two int64 [rows] tensors; -1 for padding."""
        arrivals = self.route.arrivals.long()
        ranks = torch.repeat_interleave(self.rank_counts.long(), output_size=len(arrivals))
        tokens = arrivals[:, -1].contiguous()
        if self.route.layout == "rank":
            return ranks, tokens

        def by_row(values: torch.Tensor) -> torch.Tensor:
            spread = values.new_full((self.route.rows + 1,), -1)
            spread[arrivals[:, :-1]] = values[:, None]  # other ranks' slots hit the spare entry
            return spread[:-1]

        return by_row(ranks), by_row(tokens)


def _register_pytree(kind: Any) -> None:
    """Tensors and routes are children; everything else, None included, is context."""

    def flatten_with_keys(value: Any) -> tuple[list[tuple[Any, Any]], Any]:
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(kind)}
        names = tuple(
            name for name, item in fields.items() if isinstance(item, torch.Tensor | Route)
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
