"""Each rank's load in each layer of a routing, without replicas and under their plan."""

import torch

import ep
from ep import _core
from ep.bench.bench import Report
from ep.exchange.settings import MAX_REPLICAS
from ep.testing.gloo import gather
from ep.testing.workload import Workload

EVEN = 1.05  # the busiest rank's rows over the mean


def plan_balance(workload: Workload, exchange: ep.Exchange) -> Report:
    """For the exchange's replicas, or if it has none for as many as are needed. Collective."""
    group, least_rows = exchange.group, exchange._communicator.least_replica_rows
    slots = [
        workload.inputs(group, layer).ids.flatten()
        for layer in range(len(workload.recording[1].ids) if workload.recording else 1)
    ]
    own = [ids[ids >= 0].bincount(minlength=exchange.num_experts).tolist() for ids in slots]
    placement = torch.tensor(exchange.placement)
    layers = [
        [counts[placement == rank].tolist() for rank in range(group.size)]
        for counts in torch.tensor(gather(own)).sum(0)
    ]

    def loads(rows: list[list[int]], replicas: int) -> list[int]:
        return _core.balanced_loads(rows, group._nodes, replicas, least_rows)

    def needed(rows: list[list[int]]) -> int:
        """The fewest that make it even, or as even as it gets."""
        busiest = [max(loads(rows, replicas)) for replicas in range(MAX_REPLICAS + 1)]
        enough = max(EVEN * sum(map(sum, rows)) / group.size, min(busiest))
        return next(replicas for replicas, most in enumerate(busiest) if most <= enough)

    needs = list(map(needed, layers))
    replicas = exchange.replicas or max(needs)
    return {
        "replicas": replicas,
        "replicas_needed": max(needs),
        "least_rows": least_rows,
        "layers": [
            {
                "layer": number,
                "before": loads(rows, 0),
                "after": loads(rows, replicas),
                "replicas_needed": needs[number],
            }
            for number, rows in enumerate(layers)
        ],
    }


def over_mean(loads: list[int]) -> list[float]:
    return [load * len(loads) / (sum(loads) or 1) for load in loads]
