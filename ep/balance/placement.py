"""Chooses where experts and their lasting copies lie. Every rank finds the same from the same load.

A place is named by the expert that starts there, so `ranks[place]` never changes.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

_TOLERANCE = 0.02  # by which a rank may exceed the mean load
_LEAST_GAIN = 0.005  # of the mean load, for which weights are moved
_Array = npt.NDArray[np.int64]


class Copies(NamedTuple):
    experts: list[list[int]]  # in each rank's slots
    targets: dict[int, list[int]]  # for each such expert, the rank that gets each sender's rows


def chunk_placement(experts: int, ranks: int) -> tuple[int, ...]:
    """As `torch.chunk` cuts, and so as a DTensor is sharded."""
    each = math.ceil(experts / ranks)
    return tuple(expert // each for expert in range(experts))


def swap_experts(
    load: Sequence[int], experts: Sequence[int], ranks: Sequence[int], nodes: Sequence[int]
) -> list[int]:
    """Gives the expert for each place, after as few swaps of `experts` as even out the load."""
    placed, rank_of, node_of = np.array(experts), np.array(ranks), np.array(nodes)
    rows, loads = np.array(load)[placed], np.zeros(len(nodes), np.int64)
    np.add.at(loads, rank_of, rows)
    mean = loads.mean()
    while loads[busiest := loads.argmax()] > (1 + _TOLERANCE) * mean:
        own = np.flatnonzero(rank_of == busiest)
        # Routers that choose groups of experts send less between nodes if the groups stay together.
        for allowed in (node_of[rank_of] == node_of[busiest], rank_of != busiest):
            others = np.flatnonzero(allowed)
            gain, first, second = _best_swap(rows, own, others, loads[busiest] - loads[rank_of])
            if gain > _LEAST_GAIN * mean:
                break
        else:
            break
        moved, pair = rows[first] - rows[second], [first, second]
        loads[rank_of[pair]] += -moved, moved
        rows[pair], placed[pair] = rows[pair[::-1]], placed[pair[::-1]]
    return [int(expert) for expert in placed]


def _best_swap(rows: _Array, own: _Array, others: _Array, gaps: _Array) -> tuple[int, int, int]:
    """By how much it lowers the larger load of its two ranks, and its two places."""
    if not len(others):
        return 0, 0, 0
    own = own[rows[own].argsort(kind="stable")]
    above = np.searchsorted(rows[own], rows[others] + gaps[others] // 2)  # which halves the gap
    partners = own[np.clip([above - 1, above], 0, len(own) - 1)]
    moved = rows[partners] - rows[others]
    gains = np.minimum(moved, gaps[others] - moved)
    side, other = np.unravel_index(gains.argmax(), gains.shape)
    return int(gains[side, other]), int(partners[side, other]), int(others[other])


def choose_copies(
    load: Sequence[int],
    owners: Sequence[int],
    nodes: Sequence[int],
    slots: int,
    spares: bool = False,
) -> Copies:
    """A sender gives all its rows for an expert to one holder. Senders are taken to be alike.

    With `spares`, as many experts as there are slots for first get a copy each, in case of a loss.
    """
    count = len(nodes)
    # The senders that each rank serves, for each expert that it holds. Loads are times `count`.
    held: list[dict[int, int]] = [{} for _ in nodes]
    for expert, owner in enumerate(owners):
        held[owner][expert] = count
    loads = [count * sum(load[expert] for expert in own) for own in held]
    experts = _spare_copies(load, owners, nodes, slots) if spares else [[] for _ in nodes]
    for rank, copied in enumerate(experts):
        held[rank] |= dict.fromkeys(copied, 0)
    mean = sum(loads) / count
    while loads[busiest := loads.index(max(loads))] > (1 + _TOLERANCE) * mean:
        options = [(0, 0, 0, 0)]
        for rank in (rank for rank in range(count) if loads[rank] < mean):
            gap, has_room = loads[busiest] - loads[rank], len(experts[rank]) < slots
            for expert, served in held[busiest].items():
                if load[expert] and (has_room or expert in held[rank]):
                    # It fills that rank to about the mean, which uses its slot in full.
                    wanted = min(mean - loads[rank], loads[busiest] - mean) / load[expert]
                    senders = min(max(round(wanted), 1), served)
                    gain = min(senders * load[expert], gap - senders * load[expert])
                    options.append((gain, rank, expert, senders))
        gain, rank, expert, senders = max(options, key=lambda option: option[0])
        if gain <= _LEAST_GAIN * mean:
            break
        if expert not in held[rank]:
            experts[rank].append(expert)
        for holder, change in ((busiest, -senders), (rank, senders)):
            held[holder][expert] = held[holder].get(expert, 0) + change
            loads[holder] += change * load[expert]
    copied = sorted({expert for own in experts for expert in own})
    shares = ([own.get(expert, 0) for own in held] for expert in copied)
    return Copies(experts, {e: _nearest(s, nodes) for e, s in zip(copied, shares, strict=True)})


def _spare_copies(
    load: Sequence[int], owners: Sequence[int], nodes: Sequence[int], slots: int
) -> list[list[int]]:
    """The busiest come first. A rank's experts go to many others, in other nodes if it can."""
    count = len(nodes)
    # Each step moves all ranks alike, so that ranks with equally many experts get equally many.
    steps = sorted(
        range(1, count),
        key=lambda step: sum(nodes[r] == nodes[(r + step) % count] for r in range(count)),
    )
    far = [
        s for s in steps if all(nodes[r] != nodes[(r + s) % count] for r in range(count))
    ] or steps
    experts: list[list[int]] = [[] for _ in nodes]
    given = [0] * count
    for expert in sorted(range(len(owners)), key=lambda expert: -load[expert]):
        owner = owners[expert]
        for step in (far[given[owner] % len(far)], *steps):
            if len(held := experts[(owner + step) % count]) < slots:
                held.append(expert)
                break
        given[owner] += 1
    return experts


def _nearest(shares: list[int], nodes: Sequence[int]) -> list[int]:
    """A holder for each sender: itself, one in its node, or any that has a share left."""
    ranks = range(len(nodes))
    holders, targets = [rank for rank in ranks if shares[rank]], dict[int, int]()
    for parts in (ranks, nodes, [0] * len(nodes)):
        for sender in (rank for rank in ranks if rank not in targets):
            for holder in holders:
                if shares[holder] and parts[holder] == parts[sender]:
                    targets[sender] = holder
                    shares[holder] -= 1
                    break
    return [targets[sender] for sender in ranks]
