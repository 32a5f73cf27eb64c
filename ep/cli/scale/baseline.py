"""The all-to-all that ep is compared with: MPI's under mpirun, else torch's."""

import contextlib
import ctypes
import math
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

import ep
from ep.cli import machine
from ep.cli.bench.all_to_all import AllToAll, through_torch, torch_backend
from ep.cli.gloo import gather
from ep.cli.scale.shapes import Shape
from ep.comm import launchers


class Part(NamedTuple):
    """What the ranks of one shape have."""

    comm: Any  # for `ep.Group`
    gloo: dist.ProcessGroup
    all_to_all: AllToAll


class Baseline:
    """Making it is collective, as is `part`."""

    def __init__(self, world: ep.Group) -> None:
        self._rank, on_gpu = world.rank, world.device.type == "cuda"
        self._world = None
        self.library = None
        if launchers.find_launcher() == "mpirun":
            from mpi4py import MPI

            self._world, self.name = MPI.COMM_WORLD, "MPI_Alltoallv"
            vendor, version = MPI.get_vendor()
            self.library = f"{vendor} {'.'.join(map(str, version))}"
            self.through_host = on_gpu and not all(gather(_mpi_is_gpu_aware(MPI.__file__)))
        else:
            self._backend = torch_backend(world)
            self.name = f"torch ({self._backend})"
            self.through_host = on_gpu and self._backend == "gloo"

    @property
    def is_mpi(self) -> bool:
        return self._world is not None

    def summary(self) -> dict[str, Any]:
        return {"name": self.name, "library": self.library, "through_host": self.through_host}

    @contextlib.contextmanager
    def part(self, shape: Shape) -> Iterator[Part | None]:
        """None for the ranks outside it."""
        members, inside = list(shape.members), self._rank in shape.members
        gloo = dist.new_group(members, backend="gloo")
        if self._world is not None:
            comm = self._world.Split(int(inside), self._rank)
            yield Part(comm, gloo, _Alltoallv(comm, self.through_host)) if inside else None
            comm.Free()
        else:
            own = dist.new_group(members, backend=self._backend)
            yield Part(gloo, gloo, through_torch(own)) if inside else None
            dist.destroy_process_group(own)
        dist.destroy_process_group(gloo)


class _Alltoallv:
    def __init__(self, comm: Any, through_host: bool) -> None:
        self._comm, self._through_host = comm, through_host

    def __call__(self, values: torch.Tensor, sent: list[int], received: list[int]) -> torch.Tensor:
        from mpi4py import MPI

        def empty(rows: int) -> torch.Tensor:
            shape = (rows, *values.shape[1:])
            if self._through_host:  # torch keeps pinned blocks for reuse
                return torch.empty(shape, dtype=values.dtype, pin_memory=True)
            return values.new_empty(shape)

        source = empty(len(values)).copy_(values) if self._through_host else values.contiguous()
        result = empty(sum(received))
        machine.synchronize(source.device)  # MPI knows no streams
        # Counted in rows, since MPI's counts have 32 bits.
        row = MPI.BYTE.Create_contiguous(math.prod(values.shape[1:]) * values.itemsize).Commit()
        # mpi4py 4 has renamed this class.
        at = (MPI.buffer if hasattr(MPI, "buffer") else MPI.memory).fromaddress  # type: ignore[attr-defined,unused-ignore]
        self._comm.Alltoallv(
            [at(source.data_ptr(), source.nbytes), sent, row],
            [at(result.data_ptr(), result.nbytes), received, row],
        )
        row.Free()
        return result.to(values.device)


def _mpi_is_gpu_aware(extension: str) -> bool:
    if os.environ.get("MPICH_GPU_SUPPORT_ENABLED") == "1":  # Cray's MPICH
        return True
    library = ctypes.CDLL(extension)  # its symbols include those of the MPI that it is linked to
    kinds = ("rocm", "hip") if torch.version.hip else ("cuda",)
    queries = (getattr(library, f"MPIX_Query_{kind}_support", None) for kind in kinds)
    return any(query is not None and query() == 1 for query in queries)
