"""Checks the rows between every pair of ranks, and times each direct path by itself.

A direct path joins two ranks of a node, or a rank and its gateway on another. Any other pair's rows
take one of each kind.
"""

import functools
import statistics
import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

import ep
from ep.testing import timing
from ep.testing.self_test.findings import Findings
from ep.testing.trips import difference

TIMING_SECONDS = 45.0
# Longer than the transport tries to connect, so that its error, which names the NIC, comes first.
_TIMEOUT = 75.0
_HIDDEN, _CHECKED_ROWS = 4096, 64
_TIMED_ROWS = {"cpu": 512, "cuda": 4096}
_SAMPLES = 3
_MOST_NAMED = 8

Pair = tuple[int, int]


def check(group: ep.Group, findings: Findings) -> None:
    if group.size == 1:
        return findings.skip("there is only one rank")
    with ep.Exchange(
        group, num_experts=group.size, hidden=_HIDDEN, top_k=1, timeout=_TIMEOUT
    ) as exchange:
        for shift in range(1, group.size):
            _check_rows(exchange, shift, findings)
        rates = _time_paths(exchange)
        nics = _gather(exchange, group._network and group._network.interface)

    def path(source: int, target: int) -> str:
        if group._network is None or group._nodes[source] == group._nodes[target]:
            return "shared memory" if group.device.type == "cpu" else "peer access"
        return f"{group._network.provider} from {nics[source]} to {nics[target]}"

    pairs = [pair for turn in direct_paths(group._nodes) for pair in turn]
    findings.figures["paths"] = [
        {"from": pair[0], "to": pair[1], "path": path(*pair), "GB/s": rates.get(pair)}
        for pair in sorted(pairs)
    ]
    note = f"{group.size * (group.size - 1)} pairs"
    if group._network and max(group._nodes) > 0:
        note += f", over {group._network.provider}" + " from GPU memory" * group._network.is_direct
    if len(rates) < len(pairs):
        note += f"; there was time to measure {len(rates)} of {len(pairs)} direct paths"
    findings.notes.append("; ".join([note, *summarize(rates, group._nodes)]))


def direct_paths(nodes: Sequence[int]) -> Iterator[list[Pair]]:
    """In turns, of which the first ones already use every rank's NICs and peer access."""
    members = [[r for r, own in enumerate(nodes) if own == node] for node in range(max(nodes) + 1)]
    places = [(rank, node, members[node].index(rank)) for rank, node in enumerate(nodes)]
    for shift in range(1, max(len(members), *map(len, members))):
        turn = []
        for rank, node, index in places:
            if shift < len(members):
                far = members[(node + shift) % len(members)]
                turn.append((rank, far[index % len(far)]))
            if shift < len(near := members[node]):
                turn.append((rank, near[(index + shift) % len(near)]))
        yield turn


def summarize(rates: dict[Pair, float], nodes: Sequence[int]) -> Iterator[str]:
    """A path is slow below half the median of its kind."""
    for kind, crosses in (("between nodes", True), ("within a node", False)):
        alike = {
            (a, b): rate for (a, b), rate in rates.items() if (nodes[a] != nodes[b]) == crosses
        }
        if not alike:
            continue
        yield f"{kind} {min(alike.values()):.3g} to {max(alike.values()):.3g} GB/s"
        limit = statistics.median_high(alike.values()) / 2
        if slow := sorted((rate, pair) for pair, rate in alike.items() if rate < limit):
            named = ", ".join(f"{a} to {b}" for _, (a, b) in slow[:_MOST_NAMED])
            more = f" and {len(slow) - _MOST_NAMED} more" * (len(slow) > _MOST_NAMED)
            yield f"SLOW: rank {named}{more}"


def _check_rows(exchange: ep.Exchange, shift: int, findings: Findings) -> None:
    group = exchange.group
    source, target = (group.rank - shift) % group.size, (group.rank + shift) % group.size

    def rows_of(rank: int) -> Tensor:
        random = torch.Generator().manual_seed(shift * group.size + rank)
        return torch.randn(_CHECKED_ROWS, _HIDDEN, generator=random).to(exchange.dtype)

    x = rows_of(group.rank).to(group.device)
    batch = exchange.dispatch(x, _all_to(target, x), layout="rank")
    # Answering with its own copy keeps a fault on the way there from showing twice.
    expected = rows_of(source)
    back = exchange.combine(-expected.to(group.device), batch.route, weights=None)
    if wrong := difference(batch.x, expected):
        findings.wrong(f"what rank {source} dispatched to rank {group.rank} {wrong}")
    if wrong := difference(back.float() + 0, -x.float() + 0):  # a sum may turn -0 into 0
        findings.wrong(f"what rank {target} returned to rank {group.rank} {wrong}")


def _time_paths(exchange: ep.Exchange) -> dict[Pair, float]:
    """The rows' GB/s in the fastest of a few round trips, while all other ranks send nothing."""
    group, rates = exchange.group, dict[Pair, float]()
    rows = _TIMED_ROWS[group.device.type]
    x = torch.ones(rows, _HIDDEN, dtype=exchange.dtype, device=group.device)

    def round_trip(rows: Tensor, ids: Tensor) -> None:
        batch = exchange.dispatch(rows, ids, layout="rank")
        exchange.combine(batch.x, batch.route, weights=None)

    deadline = time.monotonic() + TIMING_SECONDS
    for turn in direct_paths(group._nodes):
        own = []
        for source, target in turn:
            sent = x if source == group.rank else x[:0]
            trip = functools.partial(round_trip, sent, _all_to(target, sent))
            seconds = min(timing.elapsed(group.device, trip, wall=True) for _ in range(_SAMPLES))
            if source == group.rank:
                own.append([source, target, 2 * x.nbytes / seconds / 1e9])
        heard = _gather(exchange, [own, time.monotonic() > deadline])
        rates |= {(a, b): rate for found, _ in heard for a, b, rate in found}
        if any(is_late for _, is_late in heard):
            break
    return rates


def _all_to(rank: int, x: Tensor) -> Tensor:
    return torch.full((len(x), 1), rank, device=x.device)


def _gather(exchange: ep.Exchange, value: Any) -> list[Any]:
    """Unlike gloo's, it raises once a rank has left the case with an error."""
    messages = exchange._communicator.channel.all_gather(value, "the self-test")
    return [message.value for message in messages]
