"""What the measurements share: inputs, floors, the check of results, and the list of findings."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch
import torch.nn.functional as F

import ep
from ep.cli import machine
from ep.cli.gloo import gather
from ep.cli.workload import TOLERANCE, Inputs, Workload, relative_error

VARIANTS = 3  # successive calls differ in data and routing, as a model's layers do
DECODE_TOKENS = 128  # batches up to this size are static by default
_Result = TypeVar("_Result")


@dataclass
class Measurement:
    library: str
    layout: str
    call: str
    microseconds: float
    floor_microseconds: float
    error: float
    tolerance: float
    # Over all ranks. ep's kernels count them; for the others they follow from the routing.
    bytes_across_ranks: float  # of one node
    bytes_between_nodes: float


class Crossing(NamedTuple):
    """Rows that leave their rank in a call, over all ranks."""

    in_node: float = 0
    between_nodes: float = 0


class Answer(NamedTuple):
    y: torch.Tensor
    route: ep.Route
    weights: torch.Tensor | None


def stand_in_factor(experts: torch.Tensor) -> torch.Tensor:
    """Here an expert only scales its rows: enough to expose a row that went astray."""
    return (1 + experts % 7).float()


@dataclass
class Bench:
    workload: Workload
    exchange: ep.Exchange
    copy_rate: float  # bytes read plus written a second, over all devices
    step: Callable[[str], None]
    static: bool  # for the exchange's own rows and the layer
    measurements: list[Measurement] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    findings: dict[str, dict[str, float]] = field(default_factory=dict)  # those with no floor

    def __post_init__(self) -> None:
        self.group = self.exchange.group
        self.inputs = [self.workload.inputs(self.group, variant) for variant in range(VARIANTS)]
        self.placement = torch.tensor(self.exchange.placement, device=self.group.device)
        self.local_experts = self.placement.new_tensor(self.exchange.local_experts)

    def time(self, call: Callable[[int], object], *, static: bool = False) -> float:
        """`call` gets the number of a variant."""
        timer = machine.time_captured if static else machine.time_calls
        return timer(self.group.device, lambda number: call(number % VARIANTS))

    def as_timed(self, call: Callable[[int], _Result]) -> Callable[[int], _Result]:
        """So that the results that are checked come from a graph, if the times do."""

        def replay(variant: int) -> _Result:
            graph, result = machine.capture(lambda: call(variant))
            graph.replay()
            machine.synchronize(self.group.device)
            return result

        return replay if self.static and self.group.device.type == "cuda" else call

    def options(self, layout: str) -> dict[str, Any]:
        """For `dispatch`. Room for any routing would be too much for a large static batch."""
        options: dict[str, Any] = {"layout": layout, "static": self.static}
        if self.static and self.workload.tokens > DECODE_TOKENS:
            batches = (self.exchange.dispatch(*inputs, layout=layout) for inputs in self.inputs)
            options["capacity"] = max(len(batch.x) for batch in batches)
        return options

    def counted_rows(self, call: Callable[[int], object]) -> Crossing:
        """Those of a timed call, as the kernels count them."""

        def so_far() -> tuple[int, int]:
            traffic = self.exchange.traffic
            return sum(traffic(over="node")), sum(traffic(over="network"))

        def count(variant: int) -> list[int]:
            before = so_far()
            call(variant)
            return [new - old for new, old in zip(so_far(), before, strict=True)]

        return Crossing(
            *map(self.mean_over_timed_calls, zip(*self.each_variant(count), strict=True))
        )

    def each_variant(self, make: Callable[[int], _Result]) -> list[_Result]:
        return [make(variant) for variant in range(VARIANTS)]

    def rows(self, layout: str, to: Sequence[int] | None = None) -> float:
        """Rows delivered by a timed call, over all ranks, worked out from the routing alone.

        With `to`, only those that each rank sends to the ranks that it names.
        """
        ranks = self.placement.new_tensor(range(self.group.size) if to is None else to)

        def count(inputs: Inputs) -> int:
            homes = torch.where(inputs.ids >= 0, self.placement[inputs.ids], -1)
            hits = homes[:, :, None] == ranks
            return int((hits.any(1) if layout == "rank" else hits).sum())

        return self.mean_over_timed_calls([count(inputs) for inputs in self.inputs])

    def direct_rows(self, layout: str) -> Crossing:
        """Those of a library that sends each row straight to its rank."""
        nodes, own = self.group._nodes, self.group.rank
        near = [rank for rank, node in enumerate(nodes) if node == nodes[own] and rank != own]
        far = [rank for rank, node in enumerate(nodes) if node != nodes[own]]
        return Crossing(self.rows(layout, near), self.rows(layout, far))

    def mean_over_timed_calls(self, by_variant: Sequence[int]) -> float:
        own = sum(by_variant[number % VARIANTS] for number in range(machine.CALLS))
        return float(sum(gather(own))) / machine.CALLS

    def floor(self, layout: str) -> float:
        rows = self.group.size * self.workload.tokens + self.rows(layout)
        return rows * self.workload.row_bytes / self.copy_rate

    def scale_rank_rows(
        self, rows: torch.Tensor, local_ids: torch.Tensor, weights: torch.Tensor
    ) -> torch.Tensor:
        """The stand-in experts in rank layout, weights included."""
        return scale_rows(rows, (self._factors()[local_ids] * weights).sum(1))

    def run_experts(self, batch: ep.Batch, rows: torch.Tensor | None = None) -> Answer:
        """The stand-in experts, on the batch's rows or on others like them."""
        rows = batch.dequantize() if rows is None else rows
        assert batch.weights is not None
        if batch.topk_idx is not None:
            return Answer(
                self.scale_rank_rows(rows, batch.topk_idx, batch.weights), batch.route, None
            )
        assert batch.offsets is not None
        numbers = torch.arange(len(rows), dtype=torch.int32, device=rows.device)
        experts = torch.searchsorted(batch.offsets[1:], numbers, right=True)
        return Answer(scale_rows(rows, self._factors()[experts]), batch.route, batch.weights)

    def combine(self, answer: Answer) -> torch.Tensor:
        return self.exchange.combine(answer.y, answer.route, weights=answer.weights)

    def visible(self, answer: Answer) -> Answer:
        return answer._replace(y=self.exchange.empty(answer.route).copy_(answer.y))

    def _factors(self) -> torch.Tensor:
        """By local expert, and then a zero for the rows and slots that have none."""
        return F.pad(stand_in_factor(self.local_experts), (0, 1))

    def error(self, combine: Callable[[int], torch.Tensor]) -> float:
        """The worst over ranks and variants, for sums of the stand-in experts' rows."""

        def of_variant(variant: int) -> float:
            x, ids, weights = self.inputs[variant]
            factor = (stand_in_factor(ids) * weights * (ids >= 0)).sum(1, keepdim=True)
            return relative_error(combine(variant), x.float() * factor)

        return float(max(gather(max(self.each_variant(of_variant)))))

    def record(
        self,
        name: tuple[str, str, str],
        *,
        seconds: float,
        floor: float,
        error: float,
        crossing_rows: Crossing,
        row_bytes: int | None = None,
        tolerance: float | None = None,
    ) -> None:
        crossing_bytes = (rows * (row_bytes or self.workload.row_bytes) for rows in crossing_rows)
        tolerance = tolerance or TOLERANCE[self.workload.dtype]
        self.measurements.append(
            Measurement(*name, seconds * 1e6, floor * 1e6, error, tolerance, *crossing_bytes)
        )


def scale_rows(rows: torch.Tensor, factors: torch.Tensor) -> torch.Tensor:
    return torch.mul(rows, factors[:, None], out=torch.empty_like(rows))
