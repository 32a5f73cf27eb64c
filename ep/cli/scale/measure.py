"""Times and checks one shape: ep, the all-to-all, and ep's counts against the routing's."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch

import ep
from ep.cli.bench.all_to_all import AllToAll, HandWritten
from ep.cli.bench.bench import VARIANTS, Answer, Bench
from ep.cli.gloo import gather
from ep.cli.scale.links import ByLink, Cluster, Load
from ep.cli.scale.shapes import Shape
from ep.cli.workload import TOLERANCE

_CUT = "EP_RANKS_PER_NODE"


def make_group(comm: Any, shape: Shape, device: torch.device, *, cut: bool) -> ep.Group:
    """With `cut`, the shape's nodes are parts of machines."""
    with _ranks_per_node(max(map(shape.nodes.count, shape.nodes)) if cut else None):
        return ep.Group(comm, device)


@contextlib.contextmanager
def _ranks_per_node(ranks: int | None) -> Iterator[None]:
    saved = os.environ.pop(_CUT, None)
    if ranks is not None:
        os.environ[_CUT] = str(ranks)
    try:
        yield
    finally:
        os.environ.pop(_CUT, None)
        if saved is not None:
            os.environ[_CUT] = saved


def measure(bench: Bench, all_to_all: AllToAll, name: str) -> dict[str, Any]:
    """Collective over the bench's group. `name` is the all-to-all's."""
    group, workload = bench.group, bench.workload
    cluster = Cluster(group._nodes, bench.exchange.placement)

    def implied(load: Callable[[int, torch.Tensor], Load]) -> list[ByLink]:
        return [_over_ranks(load(group.rank, inputs.ids).totals()) for inputs in bench.inputs]

    def mean_bytes(by_variant: list[ByLink]) -> dict[str, float]:
        sums = ByLink(*map(sum, zip(*by_variant, strict=True)))
        return sums.times(workload.row_bytes / VARIANTS)._asdict()

    bench.step("ep")
    ours, counted = _measure_ep(bench)
    expected = implied(cluster.load)
    ours["bytes"] = {call: mean_bytes(rows) for call, rows in counted.items()}
    ours["bytes_from_routing"] = mean_bytes(expected)
    ours["counts_agree"] = all(rows == expected for rows in counted.values())

    bench.step(name)
    hand = HandWritten(bench, all_to_all)
    theirs = _times_and_error(bench, hand.dispatch, hand.combine, bench.error(hand.combine), False)
    theirs["bytes_from_routing"] = mean_bytes(implied(cluster.direct_load))

    worst = max(ours["error"], theirs["error"])
    return {
        "ranks": group.size,
        "nodes": len(set(group._nodes)),
        "tokens_per_rank": workload.tokens,
        "ep": ours,
        "all_to_all": theirs,
        "right": ours["counts_agree"] and worst <= TOLERANCE[workload.dtype],
    }


def _measure_ep(bench: Bench) -> tuple[dict[str, Any], dict[str, list[ByLink]]]:
    exchange, options = bench.exchange, bench.options("expert")

    def dispatch(variant: int) -> ep.Batch:
        batch: ep.Batch = exchange.dispatch(*bench.inputs[variant], **options)
        return batch

    def answer(variant: int) -> Answer:
        return bench.visible(bench.run_experts(bench.as_timed(dispatch)(variant)))

    answers = bench.each_variant(answer)
    exchange.dispatch(*bench.inputs[0])  # not static, so the peers map the new memory

    def combine(variant: int) -> torch.Tensor:
        return bench.combine(answers[variant])

    def so_far() -> torch.Tensor:
        """For dispatch and for combine: the rows in nodes, and those between them."""
        return torch.tensor([exchange.traffic(over="node"), exchange.traffic(over="network")]).T

    counted: dict[str, list[ByLink]] = {"dispatch": [], "combine": []}
    for variant in range(VARIANTS):
        before = so_far()
        delivered = int(dispatch(variant).counts.sum())
        combine(variant)
        for call, (near, far) in zip(counted, (so_far() - before).tolist(), strict=True):
            counted[call].append(_over_ranks(ByLink(delivered - near, near, far)))
    error = bench.error(bench.as_timed(combine))
    return _times_and_error(bench, dispatch, combine, error, bench.static), counted


def _times_and_error(
    bench: Bench,
    dispatch: Callable[[int], object],
    combine: Callable[[int], object],
    error: float,
    static: bool,
) -> dict[str, Any]:
    return {
        "dispatch_microseconds": bench.time(dispatch, static=static) * 1e6,
        "combine_microseconds": bench.time(combine, static=static) * 1e6,
        "error": error,
    }


def _over_ranks(own: ByLink) -> ByLink:
    return ByLink(*map(sum, zip(*gather(own), strict=True)))
