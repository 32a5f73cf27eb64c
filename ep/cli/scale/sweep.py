"""Goes through the shapes on the ranks of a job, and gathers the report."""

import argparse
import dataclasses
import datetime
import functools
import math
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

import ep
from ep.cli import gloo, machine, output
from ep.cli.bench.bench import VARIANTS, Bench
from ep.cli.scale import projection, shapes
from ep.cli.scale.baseline import Baseline, Part
from ep.cli.scale.measure import make_group, measure
from ep.cli.scale.shapes import Shape, describe
from ep.cli.scale.workload import ClusterWorkload
from ep.cli.workload import TOLERANCE
from ep.comm import fabric
from ep.comm.nodes import machine_identity
from ep.exchange.settings import choose_blocks
from ep.nn.parallel.process_group import has_one_loopback

_IDLE = datetime.timedelta(days=1)  # a rank that dies meanwhile is noticed by its closed socket
_Step = Callable[[str], None]


def choose_shapes(
    options: argparse.Namespace, nodes: Sequence[int], *, one_machine: bool
) -> tuple[list[Shape], dict[str, str]]:
    """For a job whose ranks are on these nodes. Also what is left out, and why."""
    counts = sorted(set(options.ranks or [len(nodes)]))
    if counts[-1] > len(nodes):
        raise ep.InputError(f"--ranks has {counts[-1]}, but the launcher started {len(nodes)}")
    counts = shapes.doublings(counts[0]) if len(counts) == 1 else counts
    if options.nodes is None and max(nodes) > 0:
        return shapes.filling(counts, nodes), {}
    node_counts = sorted(set(options.nodes or (1, 2)))
    found, left_out = shapes.spread(counts, node_counts, nodes, can_cut=one_machine)
    if options.nodes is None:
        return found, {}
    sizes = [len(members) for members in shapes.node_members(nodes)]
    have = "this machine" if one_machine else f"this job, whose nodes have {sizes} ranks"
    shapes.require_every_node_count(node_counts, counts, found, have)
    return found, left_out


class Sweep:
    """Making it and `run` are collective over the whole job."""

    def __init__(
        self, workload: ClusterWorkload, options: argparse.Namespace, world: ep.Group
    ) -> None:
        self._workload, self._options, self._world = workload, options, world
        one_machine = has_one_loopback(world)
        self._cut = one_machine or bool(os.environ.get("EP_RANKS_PER_NODE"))
        self._shapes, self._skipped = choose_shapes(options, world._nodes, one_machine=one_machine)
        if max(world._nodes) == 0 and any(shape.node_count > 1 for shape in self._shapes):
            self._look_for_a_network()
        for shape in self._shapes:
            workload.require_enough_experts(shape.nodes)
        self._require_room()
        # A rank keeps its share of the device, or fewer ranks would also be stronger ones.
        self._sms = choose_blocks(options.sms, world.device, world._ranks_on_device)
        self._baseline = Baseline(world)
        self._everyone = dist.new_group(backend="gloo", timeout=_IDLE)

    def _look_for_a_network(self) -> None:
        try:
            fabric.choose_network(self._world.device, loopback=True)
        except ep.Error as error:
            if self._options.nodes is not None:
                raise
            self._skipped["several nodes"] = str(error)
            self._shapes = [shape for shape in self._shapes if shape.node_count == 1]

    def _require_room(self) -> None:
        workload = self._workload
        ranks = max(len(shape.members) for shape in self._shapes)
        tokens = workload.tokens * (ranks if "weak" in self._options.only else 1)
        # Each variant's rows for both sides, and the all-to-all's copies on the way, some in f32.
        needed = tokens * workload.model.top_k * workload.row_bytes * (2 * VARIANTS + 6)
        if (free := machine.free_bytes(self._world)) < needed:
            raise ep.InputError(
                f"{tokens:,} tokens of {workload.name} need about {needed / 1e9:.1f} GB, and"
                f" {free / 1e9:.1f} GB are free; choose fewer --tokens or --ranks"
            )

    def run(self, speeds: projection.Speeds) -> dict[str, Any]:
        options, world = self._options, self._world
        rows: list[dict[str, Any]] = []
        with output.progress(world) as step:
            for number, shape in enumerate(self._shapes, 1):
                size = describe(len(shape.members), shape.node_count)
                name = f"{number} of {len(self._shapes)}, {size}"
                rows += self._run_shape(shape, functools.partial(_announce, step, name))
            step("the projection")
            projected = [
                projection.project(self._workload, scaling, nodes, speeds, world)
                for scaling in options.only
                for nodes in projection.clusters(options.node_size)
            ]
        summaries = [row.pop("machine") for row in rows]
        return {
            "workload": self._workload.summary(),
            "machine": max(summaries, key=lambda summary: (summary["ranks"], summary["nodes"])),
            "all_to_all": self._baseline.summary(),
            "static": options.static,
            "tolerance": TOLERANCE[self._workload.dtype],
            "measurements": _with_efficiency(rows, options.only),
            "projection": {
                "measured": False,
                "node_size": options.node_size,
                "bytes_per_second": speeds._asdict(),
                "assumed_speeds": [
                    link for link in speeds._fields if getattr(options, f"{link}_speed") is None
                ],
                "bounds": projected,
            },
            "notes": self._notes(),
            "skipped": self._skipped,
            "right": all(row["right"] for row in rows),
        }

    def _run_shape(self, shape: Shape, step: _Step) -> list[dict[str, Any]]:
        rows = None
        if self._world.rank not in shape.members:
            step("measuring on other ranks")
        with self._baseline.part(shape) as part:
            if part is not None:
                with gloo.among(part.gloo):
                    rows = self._measure(shape, part, step)
            with gloo.among(self._everyone):  # unlike MPI's waits, this one leaves the cores alone
                rows = gloo.gather(rows)[shape.members[0]]
        return list(rows)

    def _measure(self, shape: Shape, part: Part, step: _Step) -> list[dict[str, Any]]:
        group = make_group(part.comm, shape, self._world.device, cut=self._cut)
        static, found, rows = self._options.static, {}, []
        for scaling in self._options.only:
            tokens = projection.tokens_per_rank(scaling, self._workload.tokens, group.size)
            workload = dataclasses.replace(self._workload, tokens=tokens)
            if tokens not in found:
                most = tokens if static else None
                with workload.exchange(group, num_sms=self._sms, max_tokens=most) as exchange:
                    announce = functools.partial(_announce, step, f"{tokens:,} tokens a rank")
                    bench = Bench(workload, exchange, math.nan, announce, static)  # needs no floors
                    found[tokens] = measure(bench, part.all_to_all, self._baseline.name)
                    found[tokens]["machine"] = machine.summary(exchange)
                del bench
                torch.cuda.empty_cache()  # other ranks may share the device
            rows.append({"scaling": scaling, **found[tokens]})
        return rows

    def _notes(self) -> list[str]:
        """What a reader must know before trusting the times."""
        world, baseline, notes = self._world, self._baseline, []
        several = any(shape.node_count > 1 for shape in self._shapes)
        places = gloo.gather((machine_identity(), os.sched_getaffinity(0)))
        used = [places[rank] for rank in {r for shape in self._shapes for r in shape.members}]
        devices = len(machine.first_ranks_of_devices(world))
        if baseline.through_host:
            notes.append(f"{baseline.name} is not GPU-aware here: its rows go through host memory.")
        if world.device.type == "cuda" and devices < world.size:
            notes.append("Ranks share a GPU, with no link between them: this is no forecast.")
        if several and self._cut:
            blind = ", which MPI does not know: it may use shared memory between them"
            notes.append(f"The nodes are parts of a machine{blind if baseline.is_mpi else ''}.")
        for name in {name for name, _ in used}:
            cores = [own for other, own in used if other == name]
            if len(cores) > len(set().union(*cores)):
                notes.append(
                    "There are more ranks than cores, so they wait for each other's turns."
                )
                break
        if several and any(len(cores) == 1 for _, cores in used):
            notes.append(
                "A rank is pinned to one core, where its proxy thread starves; give mpirun"
                " --bind-to none, or srun --cpu-bind=none."
            )
        return notes


def _announce(step: _Step, prefix: str, text: str) -> None:
    step(f"{prefix}: {text}")


def _with_efficiency(rows: list[dict[str, Any]], scalings: list[str]) -> list[dict[str, Any]]:
    """Efficiency is ep's tokens a second and rank, as a part of those in a scaling's first row."""

    def rate(row: dict[str, Any]) -> float:
        time = row["ep"]["dispatch_microseconds"] + row["ep"]["combine_microseconds"]
        return float(row["tokens_per_rank"] / time)

    series = ([row for row in rows if row["scaling"] == scaling] for scaling in scalings)
    return [row | {"efficiency": rate(row) / rate(own[0])} for own in series for row in own]
