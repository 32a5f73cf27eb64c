"""Bounds for clusters that were not run, from the routing's rows and given link speeds."""

import argparse
import dataclasses
import functools
import math
import operator
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import ep
from ep.cli.gloo import gather
from ep.cli.scale.links import Cluster, Load
from ep.cli.scale.shapes import cut_into_nodes, doublings
from ep.cli.scale.workload import ClusterWorkload

MOST_RANKS = 160
_UNITS = {"": 1e9, "GB/s": 1e9, "TB/s": 1e12, "Gb/s": 1e9 / 8, "Gbit/s": 1e9 / 8, "Gbps": 1e9 / 8}


class Speeds(NamedTuple):
    """Bytes a second, for one rank."""

    memory: float  # read plus written
    node: float  # each way
    network: float  # each way


# From the data sheets of an H100 SXM and its NVLink, and a 400 Gb/s network card for each GPU.
DEFAULT_SPEEDS = Speeds(3350e9, 450e9, 50e9)


def speed(text: str) -> float:
    number, unit = re.split(r"(?=[GT])|$", text.strip(), maxsplit=1)
    try:
        value = float(number) * _UNITS[unit]
    except (ValueError, KeyError):
        value = math.nan
    if not 1 <= value < math.inf:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a speed above 0, such as 50 (in GB/s), 3.35TB/s or 400Gb/s"
        )
    return value


def clusters(node_size: int) -> list[tuple[int, ...]]:
    """Each rank's node, for each size."""
    counts = doublings(MOST_RANKS // node_size)
    return [cut_into_nodes(count * node_size, node_size) for count in counts]


def tokens_per_rank(scaling: str, tokens: int, ranks: int) -> int:
    return tokens if scaling == "weak" else -(-tokens // ranks)


def project(
    workload: ClusterWorkload, scaling: str, nodes: tuple[int, ...], speeds: Speeds, group: ep.Group
) -> dict[str, Any]:
    """Collective: the ranks that are here share the drawing of the cluster's tokens."""
    tokens = tokens_per_rank(scaling, workload.tokens, len(nodes))
    workload = dataclasses.replace(workload, tokens=tokens)
    cluster = Cluster(nodes, workload.placement(len(nodes)))
    sources = range(group.rank, len(nodes), group.size)
    ids = {source: workload.routes(source, nodes, 0, group.device)[0].cpu() for source in sources}

    def whole(load: Callable[..., Load]) -> Load:
        parts = gather([load(source, own) for source, own in ids.items()])
        total: Load = functools.reduce(operator.add, (one for part in parts for one in part))
        return total

    ours, theirs = whole(cluster.load), whole(cluster.direct_load)
    times = _bounds(ours, workload, speeds)
    return {
        "projected": True,
        "scaling": scaling,
        "ranks": len(nodes),
        "nodes": max(nodes) + 1,
        "tokens_per_rank": tokens,
        "bytes": ours.totals().times(workload.row_bytes)._asdict(),
        "microseconds_by_link": times,
        "bound_microseconds": max(times.values()),
        "bound_by": max(times, key=times.__getitem__),
        "all_to_all_bound_microseconds": max(_bounds(theirs, workload, speeds).values()),
    }


def _bounds(load: Load, workload: ClusterWorkload, speeds: Speeds) -> dict[str, float]:
    """Microseconds that each kind of link needs, for its busiest rank and direction."""
    rows = (workload.tokens + load.delivered.max(), load.in_node.max(), load.network.max())
    return {
        link: int(count) * workload.row_bytes / rate * 1e6
        for link, count, rate in zip(Speeds._fields, rows, speeds, strict=True)
    }
