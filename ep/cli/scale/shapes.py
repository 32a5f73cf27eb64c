"""Which ranks take part in each measurement, and in which nodes."""

from collections.abc import Sequence
from typing import NamedTuple

import ep


class Shape(NamedTuple):
    members: tuple[int, ...]  # ranks of the whole job, rising
    nodes: tuple[int, ...]  # each member's, numbered from 0

    @property
    def node_count(self) -> int:
        return max(self.nodes) + 1


def describe(ranks: int, nodes: int) -> str:
    return f"{ranks} rank{'s' * (ranks > 1)} on {nodes} node{'s' * (nodes > 1)}"


def doublings(most: int) -> list[int]:
    return [1 << power for power in range((most - 1).bit_length())] + [most]


def node_members(nodes: Sequence[int]) -> list[list[int]]:
    members: dict[int, list[int]] = {}
    for rank, node in enumerate(nodes):
        members.setdefault(node, []).append(rank)
    return list(members.values())


def cut_into_nodes(ranks: int, per_node: int) -> tuple[int, ...]:
    return tuple(rank // per_node for rank in range(ranks))


def filling(rank_counts: Sequence[int], nodes: Sequence[int]) -> list[Shape]:
    """The ranks fill one node after another, as those of a growing job would."""
    order = [rank for members in node_members(nodes) for rank in members]
    return [_shape(order[:count], nodes) for count in rank_counts]


def spread(
    rank_counts: Sequence[int], node_counts: Sequence[int], nodes: Sequence[int], *, can_cut: bool
) -> tuple[list[Shape], dict[str, str]]:
    """Each rank count in equal parts on each node count; also those left out, and why."""
    members, shapes, left_out = node_members(nodes), [], {}
    for count in node_counts:
        for ranks in (ranks for ranks in rank_counts if ranks >= count):
            each, name = ranks // count, describe(ranks, count)
            roomy = [own[:each] for own in members if len(own) >= each]
            if ranks % count:
                left_out[name] = "they cannot be shared equally"
            elif can_cut:
                shapes.append(Shape(tuple(range(ranks)), cut_into_nodes(ranks, each)))
            elif len(roomy) < count:
                left_out[name] = f"the job's nodes have {[len(own) for own in members]} ranks"
            else:
                shapes.append(_shape([rank for own in roomy[:count] for rank in own], nodes))
    return shapes, left_out


def require_every_node_count(
    node_counts: Sequence[int], rank_counts: Sequence[int], shapes: Sequence[Shape], have: str
) -> None:
    for count in node_counts:
        if all(shape.node_count != count for shape in shapes):
            raise ep.InputError(
                f"--nodes has {count}, but none of the rank counts {list(rank_counts)} can be"
                f" shared equally among {count} nodes of {have}; change --nodes or --ranks"
            )


def _shape(members: Sequence[int], nodes: Sequence[int]) -> Shape:
    numbers: dict[int, int] = {}
    rising = tuple(sorted(members))
    return Shape(rising, tuple(numbers.setdefault(nodes[rank], len(numbers)) for rank in rising))
