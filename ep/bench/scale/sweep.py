"""Goes through the shapes on the ranks of a job, and gathers the report."""

import contextlib
import datetime
import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

import ep
from ep.bench import all_to_all
from ep.bench.bench import VARIANTS, Bench, Report, Step
from ep.bench.scale import projection
from ep.bench.scale.measure import measure, round_trip
from ep.bench.scale.shapes import Shape, choose_shapes, describe
from ep.comm import fabric
from ep.comm.nodes import machine_identity
from ep.testing import gloo, machine
from ep.testing.ranks import variable
from ep.testing.workload import Workload

_CUT = "EP_RANKS_PER_NODE"
_IDLE = datetime.timedelta(days=1)  # a rank that dies meanwhile is noticed by its closed socket


@dataclass
class Sweep:
    workload: Workload
    scalings: Sequence[str]
    ranks: Sequence[int] | None
    nodes: Sequence[int] | None
    sms: int | None
    static: bool
    node_size: int
    speeds: dict[str, float]  # those that are given
    why_no_mpi: str | None

    def shapes(self, job: Sequence[int], one_machine: bool) -> tuple[list[Shape], dict[str, str]]:
        shapes, left_out = choose_shapes(job, self.ranks, self.nodes, one_machine)
        most, top_k = self.workload.max_nodes, self.workload.model.top_k
        for nodes in (*(shape.nodes for shape in shapes), *projection.clusters(self.node_size)):
            fewest = sum(sorted(map(len, self.workload.experts_by_node(nodes)))[:most])
            if fewest < top_k:
                raise ep.InputError(
                    f"--max-nodes is {most}, but with {describe(len(nodes), max(nodes) + 1)} that"
                    f" many may hold only {fewest} experts, and a token needs {top_k}; raise it,"
                    " or make the nodes larger (--node-size, --nodes)"
                )
        return shapes, left_out

    def run(self, world: ep.Group, step: Step) -> Report:
        """Collective over the whole job."""
        if "OMP_NUM_THREADS" not in os.environ:  # a launcher's ranks would each take every core
            torch.set_num_threads(max((os.cpu_count() or 1) // world._ranks_on_device, 1))
        one_machine = world._has_one_loopback
        cut = one_machine or bool(os.environ.get(_CUT))  # whether nodes are parts of machines
        shapes, skipped = self.shapes(world._nodes, one_machine)
        if max(world._nodes) == 0 and any(shape.node_count > 1 for shape in shapes):
            try:
                fabric.choose_network(world.device, loopback=True)
            except ep.Error as error:
                if self.nodes:
                    raise
                skipped["several nodes"] = str(error)
                shapes = [shape for shape in shapes if shape.node_count == 1]
        self._require_memory(world, max(len(shape.members) for shape in shapes))
        # A rank keeps its share of the device, or fewer ranks would also be stronger ones.
        with self.workload.exchange(world, num_sms=self.sms) as exchange:
            self.sms = exchange.num_sms
        baseline, everyone = self._baseline(world), dist.new_group(backend="gloo", timeout=_IDLE)
        rows: list[Report] = []
        for number, shape in enumerate(shapes, 1):
            step(f"{number} of {len(shapes)}, {describe(len(shape.members), shape.node_count)}")
            with _part(world, shape, baseline) as part:
                own = part and self._measure(shape, world.device, cut, *part)
                with gloo.among(everyone):  # unlike MPI's waits, this one leaves the cores alone
                    rows += gloo.gather(own)[shape.members[0]]
        summaries = [row.pop("machine") for row in rows]
        step("the projection")
        return {
            "workload": self.workload.summary(),
            "machine": max(summaries, key=lambda summary: (summary["ranks"], summary["nodes"])),
            "all_to_all": baseline,
            "static": self.static,
            "tolerance": self.workload.tolerance,
            "measurements": self._with_efficiency(rows),
            "projection": self._project(world),
            "notes": list(_notes(world, shapes, baseline, cut)),
            "skipped": skipped | ({"MPI_Alltoallv": self.why_no_mpi} if self.why_no_mpi else {}),
            "right": all(row["right"] for row in rows),
        }

    def _require_memory(self, world: ep.Group, ranks: int) -> None:
        workload = self.workload
        tokens = workload.tokens * (ranks if "weak" in self.scalings else 1)
        # Each variant's rows for both sides, and the all-to-all's copies on the way, some in f32.
        needed = tokens * workload.model.top_k * workload.row_bytes * (2 * VARIANTS + 6)
        if text := machine.shortage(world, needed):
            raise ep.InputError(f"with {tokens:,} tokens {text}; choose fewer --tokens or --ranks")

    def _baseline(self, world: ep.Group) -> Report:
        on_gpu = world.device.type == "cuda"
        if self.why_no_mpi:
            backend = all_to_all.torch_backend(world)
            name, library, direct = f"torch ({backend})", None, backend == "nccl"
        else:
            mpi = sys.modules["mpi4py.MPI"]
            name, (vendor, version) = "MPI_Alltoallv", mpi.get_vendor()
            library = f"{vendor} {'.'.join(map(str, version))}"
            direct = on_gpu and all(gloo.gather(all_to_all.mpi_is_gpu_aware(str(mpi.__file__))))
        return {"name": name, "library": library, "through_host": on_gpu and not direct}

    def _measure(
        self, shape: Shape, device: torch.device, cut: bool, comm: Any, theirs: all_to_all.AllToAll
    ) -> list[Report]:
        with variable(_CUT, str(max(map(shape.nodes.count, shape.nodes))) if cut else None):
            group = ep.Group(comm, device)
        found, rows = {}, []
        for scaling in self.scalings:
            workload = projection.scaled(self.workload, scaling, group.size)
            if (tokens := workload.tokens) not in found:
                most = tokens if self.static else None
                with workload.exchange(group, num_sms=self.sms, max_tokens=most) as exchange:
                    found[tokens] = measure(Bench(workload, exchange, print, self.static), theirs)
                torch.cuda.empty_cache()  # other ranks may share the device
            rows.append({"scaling": scaling, **found[tokens]})
        return rows

    def _with_efficiency(self, rows: list[Report]) -> list[Report]:
        """That is ep's tokens a second and rank, as a part of those in a scaling's first row."""

        def rate(row: Report) -> float:
            return float(row["tokens_per_rank"]) / round_trip(row["ep"])

        series = ([row for row in rows if row["scaling"] == scaling] for scaling in self.scalings)
        return [row | {"efficiency": rate(row) / rate(own[0])} for own in series for row in own]

    def _project(self, world: ep.Group) -> Report:
        speeds, bounds = projection.DEFAULT_SPEEDS | self.speeds, []
        for scaling in self.scalings:
            for nodes in projection.clusters(self.node_size):
                workload = projection.scaled(self.workload, scaling, len(nodes))
                bounds.append(
                    {"scaling": scaling} | projection.project(workload, nodes, speeds, world)
                )
        return {
            "measured": False,
            "node_size": self.node_size,
            "bytes_per_second": speeds,
            "assumed_speeds": [link for link in speeds if link not in self.speeds],
            "bounds": bounds,
        }


@contextlib.contextmanager
def _part(world: ep.Group, shape: Shape, baseline: Report) -> Iterator[Any]:
    """Gives a shape's ranks their communicator and all-to-all, and the other ranks None."""
    members, inside = list(shape.members), world.rank in shape.members
    subgroup: Any = dist.new_group(members, backend="gloo")
    with gloo.among(subgroup):
        if baseline["library"]:
            comm = sys.modules["mpi4py.MPI"].COMM_WORLD.Split(int(inside), world.rank)
            theirs = partial(all_to_all.through_mpi, comm, baseline["through_host"])
            yield (comm, theirs) if inside else None
            comm.Free()
        else:
            own = dist.new_group(members, backend="nccl" if "nccl" in baseline["name"] else "gloo")
            yield (subgroup, partial(all_to_all.through_torch, own)) if inside else None
            dist.destroy_process_group(own)
    dist.destroy_process_group(subgroup)


def _notes(world: ep.Group, shapes: list[Shape], baseline: Report, cut: bool) -> Iterator[str]:
    """What a reader must know before trusting the times."""
    several = any(shape.node_count > 1 for shape in shapes)
    places = gloo.gather((machine_identity(), os.sched_getaffinity(0)))
    used = [places[rank] for rank in {rank for shape in shapes for rank in shape.members}]
    by_machine = [[cores for other, cores in used if other == name] for name in dict(used)]
    if baseline["through_host"]:
        yield f"{baseline['name']} is not GPU-aware here: its rows go through host memory."
    if len(machine.first_ranks_of_devices(world)) < world.size and world.device.type == "cuda":
        yield "Ranks share a GPU, with no link between them: this is no forecast."
    if several and cut:
        blind = ", which MPI does not know: it may use shared memory between them"
        yield f"The nodes are parts of a machine{blind if baseline['library'] else ''}."
    if any(len(cores) > len(set().union(*cores)) for cores in by_machine):
        yield "There are more ranks than cores, so they wait for each other's turns."
    if several and any(len(cores) == 1 for _, cores in used):
        yield (
            "A rank is pinned to one core, where its proxy thread starves; give mpirun"
            " --bind-to none, or srun --cpu-bind=none."
        )
