"""Arranges the data-parallel ranks as a table: a row for each exchange, a column for each set of
copies of the same experts."""

import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from ep._base.errors import InputError
from ep._base.torch_private import hold_groups_weakly
from ep.comm.collectives import HostCollectives

_Groups = dict[tuple[int, ...], dist.ProcessGroup]
# By default process group. A communicator takes device memory, so models share them.
_made: "weakref.WeakKeyDictionary[Any, _Groups]" = weakref.WeakKeyDictionary()


class Meshes:
    """All parameters lie on `model`. FSDP works on the others."""

    def __init__(self, given: DeviceMesh | None, device: torch.device) -> None:
        world = list(range(dist.get_world_size()))
        self.device = device
        self.ranks: list[int] = world if given is None else sorted(given.mesh.flatten().tolist())
        if dist.get_rank() not in self.ranks:
            raise InputError(f"mesh has the ranks {self.ranks}; it must include this one")
        self._is_world = self.ranks == world
        self._groups = _made.setdefault(dist.group.WORLD, {})
        self._given = {
            tuple(dist.get_process_group_ranks(group)): group
            for group in (dist.group.WORLD, *(given.get_all_groups() if given else ()))
            if group is not None
        }
        self.group = self._group([self.ranks])
        self.host = HostCollectives.of_process_groups([self.group])

    def arrange(self, row: list[int]) -> None:
        """`row` has the ranks of this one's exchange. Collective."""
        rows = sorted({tuple(each) for each in self.host.gather(row)})
        columns = list(zip(*rows, strict=False))
        if (
            sorted(rank for each in rows for rank in each) != self.ranks
            or len({len(each) for each in rows}) > 1
            or any(list(line) != sorted(line) for line in (*rows, *columns))
        ):
            raise InputError(
                f"the exchanges have the ranks {[list(each) for each in rows]}, and the mesh has"
                f" {self.ranks}; they must divide it into equal parts, in the order of its ranks"
            )
        self.table = torch.tensor(rows, device="cpu")
        self.copies, self.expert_ranks = len(rows), len(row)
        row_group, self.copies_group = self._group(rows), self._group(columns)
        self.experts = self._mesh(row_group, None, ("ep",))
        self.model = self.experts
        if self.copies > 1:
            self.model = self._mesh([self.copies_group, row_group], self.table, ("ep_copies", "ep"))

    def sharding(self, group: dist.ProcessGroup) -> DeviceMesh:
        return self._mesh(group, None, ("shard",))

    def replicating(self, group: dist.ProcessGroup) -> DeviceMesh:
        """With one shard, FSDP only averages the gradients."""
        ranks = torch.tensor(dist.get_process_group_ranks(group), device="cpu")[:, None]
        return self._mesh([group, self._group([[dist.get_rank()]])], ranks, ("replicate", "shard"))

    def _mesh(self, groups: Any, ranks: torch.Tensor | None, names: tuple[str, ...]) -> DeviceMesh:
        mesh = DeviceMesh.from_group(groups, self.device.type, ranks, mesh_dim_names=names)
        # DTensor's caches keep a mesh for good. If that kept a destroyed group's sockets open, the
        # survivors of a death would wait for each other until gloo's timeout.
        hold_groups_weakly(mesh)
        return mesh

    def _group(self, parts: Any) -> dist.ProcessGroup:
        """Of the part that has this rank."""
        own = next(tuple(part) for part in parts if dist.get_rank() in part)
        if found := self._given.get(own) or self._groups.get(own):
            return found
        if self._is_world and len(own) > 1:
            group, _ = dist.new_subgroups_by_enumeration([list(part) for part in parts])
        else:  # the other ranks, such as other pipeline stages, are not here
            group = dist.new_group(list(own), use_local_synchronization=True)
        self._groups[own] = group
        return self._groups[own]
