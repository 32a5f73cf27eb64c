"""Bounds for clusters that were not run, from the routing's rows and given link speeds."""

import dataclasses
from collections.abc import Callable, Mapping

import torch

import ep
from ep.bench.bench import Report
from ep.bench.scale.shapes import cut_into_nodes, doublings
from ep.bench.traffic import Cluster, Load
from ep.testing.gloo import gather
from ep.testing.workload import Workload

MOST_RANKS = 160
# A rank's bytes a second: read plus written in memory, and each way on the links. They are from
# the data sheets of an H100 SXM and its NVLink, and a 400 Gb/s network card for each GPU.
DEFAULT_SPEEDS = {"memory": 3350e9, "node": 450e9, "network": 50e9}


def clusters(node_size: int) -> list[tuple[int, ...]]:
    """Each rank's node, for each size."""
    return [cut_into_nodes(n * node_size, node_size) for n in doublings(MOST_RANKS // node_size)]


def scaled(workload: Workload, scaling: str, ranks: int) -> Workload:
    tokens = workload.tokens if scaling == "weak" else -(-workload.tokens // ranks)
    return dataclasses.replace(workload, tokens=tokens)


def project(
    workload: Workload, nodes: tuple[int, ...], speeds: Mapping[str, float], group: ep.Group
) -> Report:
    """Collective: the ranks that are here share the drawing of the cluster's tokens."""
    cluster, random = Cluster(nodes, workload.placement(len(nodes))), torch.Generator(group.device)
    sources = range(group.rank, len(nodes), group.size)
    ids = {s: workload.routing(s, nodes, random.manual_seed(s))[0].cpu() for s in sources}

    def whole(load: Callable[..., Load]) -> Load:
        loads = (one for part in gather([load(*pair) for pair in ids.items()]) for one in part)
        return Load(*(torch.stack(parts).sum(0) for parts in zip(*loads, strict=True)))

    def bounds(load: Load) -> dict[str, float]:
        """Microseconds that each kind of link needs, for its busiest rank and direction."""
        rows = workload.tokens + load.delivered.max(), load.in_node.max(), load.network.max()
        pairs = zip(speeds.items(), rows, strict=True)
        return {link: int(n) * workload.row_bytes / rate * 1e6 for (link, rate), n in pairs}

    times = bounds(ours := whole(cluster.load))
    return {
        "projected": True,
        "ranks": len(nodes),
        "nodes": max(nodes) + 1,
        "tokens_per_rank": workload.tokens,
        "bytes": {link: n * workload.row_bytes for link, n in ours.totals()._asdict().items()},
        "microseconds_by_link": times,
        "bound_microseconds": max(times.values()),
        "bound_by": max(times, key=times.__getitem__),
        "all_to_all_bound_microseconds": max(bounds(whole(cluster.direct_load)).values()),
    }
