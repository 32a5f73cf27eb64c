"""Times and checks one shape: ep, the all-to-all, and ep's counts against the routing's."""

from collections.abc import Callable, Iterable, Sequence

import torch

from ep.bench.all_to_all import AllToAll, HandWritten
from ep.bench.bench import Bench, Report, each_variant
from ep.bench.traffic import ByLink, Load
from ep.testing import machine, timing
from ep.testing.gloo import gather


def measure(bench: Bench, all_to_all: AllToAll) -> Report:
    """Collective over the bench's group."""
    group, workload, dispatch = bench.group, bench.workload, bench.dispatcher("expert")

    def over_ranks(by_variant: Iterable[Sequence[float]]) -> torch.Tensor:
        return torch.tensor(gather(list(by_variant))).sum(0)

    def implied(load: Callable[[int, torch.Tensor], Load]) -> torch.Tensor:
        return over_ranks(load(group.rank, inputs.ids).totals() for inputs in bench.inputs)

    def mean_bytes(rows: torch.Tensor) -> dict[str, float]:
        return ByLink(*(rows.double().mean(0) * workload.row_bytes).tolist())._asdict()

    def counted(call: timing.Call, variant: int) -> list[int]:
        delivered, (near, far) = int(dispatch(variant).counts.sum()), bench.traffic(call, variant)
        return [delivered - near, near, far]

    def times(calls: dict[str, timing.Call], static: bool) -> Report:
        return {f"{n}_microseconds": bench.time(c, static=static) * 1e6 for n, c in calls.items()}

    outputs = bench.visible([bench.run_experts(b) for b in each_variant(bench.as_timed(dispatch))])
    calls = {"dispatch": dispatch, "combine": lambda variant: bench.combine(outputs[variant])}
    rows = {n: over_ranks(counted(c, v) for v in range(len(outputs))) for n, c in calls.items()}
    expected = implied(bench.cluster.load)
    ours = {
        "error": bench.error(bench.as_timed(calls["combine"])),
        **times(calls, bench.static),
        "bytes": {name: mean_bytes(own) for name, own in rows.items()},
        "bytes_from_routing": mean_bytes(expected),
        "counts_agree": all(torch.equal(own, expected) for own in rows.values()),
    }
    outputs.clear()

    hand = HandWritten(bench, all_to_all)
    theirs = {
        "error": bench.error(hand.combine),
        **times({"dispatch": hand.dispatch, "combine": hand.combine}, static=False),
        "bytes_from_routing": mean_bytes(implied(bench.cluster.direct_load)),
    }
    return {
        "ranks": group.size,
        "nodes": len(set(group._nodes)),
        "tokens_per_rank": workload.tokens,
        "ep": ours,
        "all_to_all": theirs,
        "right": ours["counts_agree"] and max(ours["error"], theirs["error"]) <= workload.tolerance,
        "machine": machine.summary(group, bench.exchange),
    }


def round_trip(side: Report) -> float:
    return float(side["dispatch_microseconds"] + side["combine_microseconds"])
