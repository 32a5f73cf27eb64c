"""Which ranks form a node: those that can map each other's memory."""

import os
from collections import Counter
from collections.abc import Container, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from ep._base.errors import InputError, require_int
from ep._core import MAX_RANKS

_SETTING = "EP_RANKS_PER_NODE"


class Place(NamedTuple):
    """Ranks of one machine and network namespace can pass descriptors, and so share memory."""

    machine: str
    namespace: str
    ranks_per_node: int | None


def machine_identity() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def own_place() -> Place:
    text = os.environ.get(_SETTING, "").strip()
    if text and not (text.isdecimal() and int(text) > 0):
        raise InputError(
            f"the environment variable {_SETTING} is {os.environ[_SETTING]!r}; it must be a whole"
            " number from 1, or unset"
        )
    return Place(machine_identity(), os.readlink("/proc/self/ns/net"), int(text) if text else None)


def share_a_namespace(places: Sequence[Place]) -> bool:
    return len({(place.machine, place.namespace) for place in places}) == 1


def number_nodes(places: Sequence[Place]) -> tuple[int, ...]:
    """Each rank's node. Nodes are numbered from 0, in the order of their first ranks."""
    first_ranks: dict[tuple[str, str], int] = {}
    seen: Counter[Place] = Counter()
    numbers: dict[tuple[Place, int], int] = {}
    nodes = []
    for rank, place in enumerate(places):
        first = first_ranks.setdefault((place.machine, place.namespace), rank)
        if place != places[first]:
            raise InputError(
                f"{_SETTING} is {places[first].ranks_per_node or 'unset'} on rank {first} and"
                f" {place.ranks_per_node or 'unset'} on rank {rank}; the ranks of one machine must"
                " agree on it"
            )
        part = seen[place] // (place.ranks_per_node or len(places))
        seen[place] += 1
        nodes.append(numbers.setdefault((place, part), len(numbers)))
    return tuple(nodes)


def renumber(nodes: Iterable[int]) -> tuple[int, ...]:
    """From 0, in the order of their first ranks."""
    numbers: dict[int, int] = {}
    return tuple(numbers.setdefault(node, len(numbers)) for node in nodes)


def part_nodes(nodes: Sequence[int], apart: Container[tuple[int, int]]) -> tuple[int, ...]:
    """Cuts nodes so that none holds a pair of `apart`. A rank joins the first part that it can."""
    parts: list[list[int]] = []
    numbers = []

    def fits(rank: int, part: list[int]) -> bool:
        clashes = ((rank, other) in apart or (other, rank) in apart for other in part)
        return nodes[part[0]] == nodes[rank] and not any(clashes)

    for rank in range(len(nodes)):
        number = next((n for n, part in enumerate(parts) if fits(rank, part)), len(parts))
        if number == len(parts):
            parts.append([])
        parts[number].append(rank)
        numbers.append(number)
    return tuple(numbers)


def nodes_of_sizes(group: int | Sequence[int]) -> tuple[int, ...]:
    """Each rank's node, in a group that is given as its nodes' sizes."""
    if not isinstance(group, list | tuple):
        return (0,) * require_int("group", group, 1, MAX_RANKS)
    sizes = [require_int(f"group[{node}]", size, 1, MAX_RANKS) for node, size in enumerate(group)]
    if not 1 <= sum(sizes) <= MAX_RANKS:
        raise InputError(f"group has {sum(sizes)} ranks; it must have from 1 to {MAX_RANKS}")
    return tuple(node for node, size in enumerate(sizes) for _ in range(size))
