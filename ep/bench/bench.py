"""What the measurements share: inputs, floors, the check of results, and the report's rows."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

import ep
from ep._base.torch_private import has_cpu_kernels
from ep.bench.traffic import Cluster
from ep.testing import machine, timing
from ep.testing.gloo import gather
from ep.testing.layers import relative_error
from ep.testing.workload import Workload

VARIANTS = 3  # successive calls differ in data and routing, as a model's layers do
DECODE_TOKENS = 128  # batches up to this size are static by default
_COPIED_BYTES = {"cuda": 1 << 30, "cpu": 1 << 27}
_GEMM_SIDE = {"cuda": 8192, "cpu": 1024}

Report = dict[str, Any]
Step = Callable[[str], None]  # names the work that is under way
_Result = TypeVar("_Result")


class Output(NamedTuple):
    """The experts' rows, with what a combine needs besides."""

    y: Tensor
    route: ep.Route
    weights: Tensor | None


def _best_rate(group: ep.Group, amount: float, work: timing.Call) -> float:
    """The better of all ranks at once and one rank for each device, so that floors stay low."""
    rates = []
    for ranks in (range(group.size), machine.first_ranks_of_devices(group)):
        seconds = timing.time_calls(group.device, work if group.rank in ranks else lambda _: None)
        rates.append(len(ranks) * amount / seconds)
    return max(rates)


@functools.cache
def copy_rate(group: ep.Group) -> float:
    """Bytes read plus written a second, over all devices, on buffers larger than any cache."""
    size = _COPIED_BYTES[group.device.type]
    source = torch.rand(size // 4, device=group.device)
    target = torch.empty_like(source)
    return _best_rate(group, 2 * size, lambda _: target.copy_(source))


def arithmetic_rate(group: ep.Group, dtype: torch.dtype) -> float:
    """FLOP a second in one large GEMM, in the type that the experts multiply in."""
    side = _GEMM_SIDE[group.device.type]
    matrix = torch.randn(side, side, device=group.device)
    if matrix.is_cuda or has_cpu_kernels(dtype):
        matrix = matrix.to(dtype)
    return _best_rate(group, 2 * side**3, lambda _: matrix @ matrix.T)


def stand_in_factor(experts: Tensor) -> Tensor:
    """Here an expert only scales its rows: enough to expose a row that went astray."""
    return (1 + experts % 7).float()


def scale_rows(rows: Tensor, factors: Tensor) -> Tensor:
    return torch.mul(rows, factors[:, None], out=torch.empty_like(rows))


def each_variant(make: Callable[[int], _Result]) -> list[_Result]:
    return [make(variant) for variant in range(VARIANTS)]


def over_timed_calls(by_variant: Sequence[Sequence[float]]) -> list[float]:
    """The mean over a sample's calls, summed over the ranks."""
    own = [by_variant[number % VARIANTS] for number in range(timing.CALLS)]
    return list((torch.tensor(gather(own)).double().sum((0, 1)) / timing.CALLS).tolist())


@dataclass
class Bench:
    """Calls here take the number of a variant. Whatever times, counts or checks is collective."""

    workload: Workload
    exchange: ep.Exchange
    step: Step
    static: bool  # for the exchange's own rows and the layer
    report: Report = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.group, self.device = self.exchange.group, self.exchange.group.device
        self.inputs = each_variant(functools.partial(self.workload.inputs, self.group))
        self.cluster = Cluster(self.group._nodes, self.exchange.placement)
        # By local expert, and then a zero for the rows and slots that have none.
        local = torch.tensor(self.exchange.local_experts, dtype=torch.int64, device=self.device)
        self._factors = F.pad(stand_in_factor(local), (0, 1))

    def skip(self, name: str, reason: str | None) -> bool:
        if reason:
            self.report["skipped"][name] = reason
        return bool(reason)

    def options(self, layout: str) -> dict[str, Any]:
        """For `dispatch`. A capacity for any routing would be too much for a large static batch."""
        options: dict[str, Any] = {"layout": layout, "static": self.static}
        if self.static and self.workload.tokens > DECODE_TOKENS:
            batches = (self.exchange.dispatch(*inputs, layout=layout) for inputs in self.inputs)
            options["capacity"] = max(len(batch.x) for batch in batches)
        return options

    def dispatcher(self, layout: str, **more: Any) -> Callable[[int], Any]:
        options = self.options(layout) | more
        return lambda variant: self.exchange.dispatch(*self.inputs[variant], **options)

    def scale_rank_rows(self, rows: Tensor, local_ids: Tensor, weights: Tensor) -> Tensor:
        """The stand-in experts in rank layout, weights included."""
        return scale_rows(rows, (self._factors[local_ids] * weights).sum(1))

    def run_experts(self, batch: ep.Batch, rows: Tensor | None = None) -> Output:
        """The stand-in experts, on the batch's rows or on others like them."""
        rows = batch.dequantize() if rows is None else rows
        if batch.offsets is None:
            assert batch.topk_idx is not None and batch.weights is not None
            y = self.scale_rank_rows(rows, batch.topk_idx, batch.weights)
            return Output(y, batch.route, None)
        numbers = torch.arange(len(rows), dtype=torch.int32, device=rows.device)
        experts = torch.searchsorted(batch.offsets[1:], numbers, right=True)
        return Output(scale_rows(rows, self._factors[experts]), batch.route, batch.weights)

    def visible(self, outputs: list[Output]) -> list[Output]:
        """The same in `exchange.empty`."""
        copies = [out._replace(y=self.exchange.empty(out.route).copy_(out.y)) for out in outputs]
        self.exchange.dispatch(*self.inputs[0])  # not static, so the peers map the new memory
        return copies

    def combine(self, output: Output) -> Tensor:
        return self.exchange.combine(output.y, output.route, weights=output.weights)

    def time(self, call: timing.Call, *, static: bool = False) -> float:
        return timing.time_calls(self.device, lambda n: call(n % VARIANTS), graph=static)

    def as_timed(self, call: Callable[[int], _Result]) -> Callable[[int], _Result]:
        """So that the results that are checked come from a graph, if the times do."""

        def from_a_graph(variant: int) -> _Result:
            replay = timing.capture(self.device, lambda: call(variant))
            result = replay()
            timing.synchronize(self.device)  # while the graph lives
            return result

        return from_a_graph if self.static else call

    def error(self, combine: Callable[[int], Tensor]) -> float:
        """The worst over ranks and variants, for sums of the stand-in experts' rows."""

        def of_variant(variant: int) -> float:
            x, ids, weights = self.inputs[variant]
            factor = (stand_in_factor(ids) * weights * (ids >= 0)).sum(1, keepdim=True)
            return relative_error(combine(variant), x.float() * factor)

        return max(gather(max(each_variant(of_variant))))

    def traffic(self, call: timing.Call, variant: int) -> list[int]:
        """This rank's rows in its node and between nodes, as the kernels count them."""
        count = self.exchange.traffic
        near, far = sum(count(over="node")), sum(count(over="network"))
        call(variant)
        return [sum(count(over="node")) - near, sum(count(over="network")) - far]

    def direct_rows(self, layout: str) -> list[float]:
        """For a library that sends each row straight to its rank: all rows that are delivered,
        those that cross within a node, and those between nodes."""
        loads = (self.cluster.direct_load(self.group.rank, i.ids, layout) for i in self.inputs)
        return over_timed_calls([(sum(each.totals()[:2]), *each.totals()[1:]) for each in loads])

    def floor(self, layout: str, row_bytes: int | None = None) -> float:
        """The seconds to read all tokens and write all delivered rows."""
        read = self.group.size * self.workload.tokens * self.workload.row_bytes
        written = self.direct_rows(layout)[0] * (row_bytes or self.workload.row_bytes)
        return (read + written) / copy_rate(self.group)

    def record(
        self,
        name: tuple[str, str, str],
        seconds: float,
        floor: float,
        error: float,
        crossing: timing.Call | Sequence[float],
        *,
        row_bytes: int | None = None,
        tolerance: float | None = None,
    ) -> None:
        """`crossing` is the rows within and between nodes, or a call in which ep counts them."""
        if callable(crossing):
            crossing = over_timed_calls(each_variant(functools.partial(self.traffic, crossing)))
        near, far = (rows * (row_bytes or self.workload.row_bytes) for rows in crossing)
        self.report["measurements"].append(
            dict(zip(("library", "layout", "call"), name, strict=True))
            | {"microseconds": seconds * 1e6, "floor_microseconds": floor * 1e6}
            | {"error": error, "tolerance": tolerance or self.workload.tolerance}
            | {"bytes_across_ranks": near, "bytes_between_nodes": far}
        )
