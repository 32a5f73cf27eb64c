"""Which ranks take part in each measurement, and in which nodes."""

from collections.abc import Sequence
from typing import NamedTuple

import ep
from ep.comm.nodes import renumber
from ep.testing.workload import group_by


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


def cut_into_nodes(ranks: int, per_node: int) -> tuple[int, ...]:
    return tuple(rank // per_node for rank in range(ranks))


def choose_shapes(
    job: Sequence[int], ranks: Sequence[int] | None, nodes: Sequence[int] | None, one_machine: bool
) -> tuple[list[Shape], dict[str, str]]:
    """For --ranks and --nodes. `job` has each rank's node. Also what is left out, and why."""
    counts, members = sorted(set(ranks or [len(job)])), group_by(job)
    if counts[-1] > len(job):
        raise ep.InputError(f"--ranks has {counts[-1]}, but the launcher started {len(job)}")
    counts = doublings(counts[0]) if len(counts) == 1 else counts
    if nodes is None and len(members) > 1:  # they fill one node after another, as a job grows
        order = [rank for own in members for rank in own]
        return [_shape(order[:count], job) for count in counts], {}

    shapes, left_out, sizes = [], {}, f"have {[len(own) for own in members]} ranks"
    for parts in sorted(set(nodes or (1, 2))):
        for count in (count for count in counts if count >= parts):
            roomy = [own[: count // parts] for own in members if len(own) >= count // parts]
            if count % parts:
                left_out[describe(count, parts)] = "they cannot be shared equally"
            elif one_machine:
                shapes.append(Shape(tuple(range(count)), cut_into_nodes(count, count // parts)))
            elif len(roomy) < parts:
                left_out[describe(count, parts)] = f"the job's nodes {sizes}"
            else:
                shapes.append(_shape([rank for own in roomy[:parts] for rank in own], job))
        if nodes and all(shape.node_count != parts for shape in shapes):
            have = "this machine" if one_machine else f"this job, whose nodes {sizes}"
            raise ep.InputError(
                f"--nodes has {parts}, but none of the rank counts {counts} can be shared equally"
                f" among {parts} nodes of {have}; change --nodes or --ranks"
            )
    return shapes, left_out if nodes else {}


def _shape(members: Sequence[int], job: Sequence[int]) -> Shape:
    rising = tuple(sorted(members))
    return Shape(rising, renumber(job[rank] for rank in rising))
