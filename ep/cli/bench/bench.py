"""What the measurements share: inputs, floors, the check of results, and the list of findings."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

import torch

import ep
from ep.cli import machine
from ep.cli.ranks import gather
from ep.cli.workload import Inputs, Workload, relative_error

VARIANTS = 3  # successive calls differ in data and routing, as a model's layers do
_Result = TypeVar("_Result")


@dataclass
class Measurement:
    library: str
    layout: str
    call: str
    microseconds: float
    floor_microseconds: float
    error: float
    # Over all ranks. ep's kernels count them; for the others they follow from the routing.
    bytes_across_ranks: float


def stand_in_factor(experts: torch.Tensor) -> torch.Tensor:
    """Here an expert only scales its rows: enough to expose a row that went astray."""
    return (1 + experts % 7).float()


@dataclass
class Bench:
    workload: Workload
    exchange: ep.Exchange
    copy_rate: float  # bytes read plus written a second, over all devices
    step: Callable[[str], None]
    measurements: list[Measurement] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.group = self.exchange.group
        self.inputs = [self.workload.inputs(self.group, variant) for variant in range(VARIANTS)]
        self.placement = torch.tensor(self.exchange.placement, device=self.group.device)
        self.local_experts = self.placement.new_tensor(self.exchange.local_experts)

    def time(self, call: Callable[[int], object]) -> float:
        """`call` gets the number of a variant."""
        return machine.time_calls(self.group.device, lambda number: call(number % VARIANTS))

    def each_variant(self, make: Callable[[int], _Result]) -> list[_Result]:
        return [make(variant) for variant in range(VARIANTS)]

    def rows(self, layout: str, *, crossing: bool = False) -> float:
        """Rows delivered by a timed call, over all ranks, worked out from the routing alone."""

        def count(inputs: Inputs) -> int:
            homes = torch.where(inputs.ids >= 0, self.placement[inputs.ids], -1)
            hits = homes[:, :, None] == torch.arange(self.group.size, device=homes.device)
            by_rank = (hits.any(1) if layout == "rank" else hits.sum(1)).sum(0)
            return int(by_rank.sum() - (by_rank[self.group.rank] if crossing else 0))

        return self.mean_over_timed_calls([count(inputs) for inputs in self.inputs])

    def mean_over_timed_calls(self, by_variant: list[int]) -> float:
        own = sum(by_variant[number % VARIANTS] for number in range(machine.CALLS))
        return float(sum(gather(own))) / machine.CALLS

    def floor(self, layout: str) -> float:
        rows = self.group.size * self.workload.tokens + self.rows(layout)
        return rows * self.workload.row_bytes / self.copy_rate

    def scale_rank_rows(
        self, rows: torch.Tensor, local_ids: torch.Tensor, weights: torch.Tensor
    ) -> torch.Tensor:
        """The stand-in experts in rank layout, weights included."""
        factors = torch.cat([stand_in_factor(self.local_experts), weights.new_zeros(1)])
        return scale_rows(rows, (factors[local_ids] * weights).sum(1))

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
        crossing_rows: float,
    ) -> None:
        crossing_bytes = crossing_rows * self.workload.row_bytes
        self.measurements.append(
            Measurement(*name, seconds * 1e6, floor * 1e6, error, crossing_bytes)
        )


def scale_rows(rows: torch.Tensor, factors: torch.Tensor) -> torch.Tensor:
    return torch.mul(rows, factors[:, None], out=torch.empty_like(rows))
