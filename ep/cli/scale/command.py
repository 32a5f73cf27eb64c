"""Measure strong and weak scaling beside MPI_Alltoallv, and project bounds for clusters."""

import argparse
import functools
import os
import sys
import traceback

import torch

import ep
from ep import _core
from ep._base import backends
from ep._base.errors import require_int
from ep.cli import output
from ep.cli.bench.plot import check_plot_file
from ep.cli.options import add_device_arguments, add_workload_arguments, output_file, whole_number
from ep.cli.ranks import EXIT_ERROR, choose_device, default_ranks, print_error, run_on_ranks
from ep.cli.scale import mpirun, projection
from ep.cli.scale.plot import plot
from ep.cli.scale.report import show
from ep.cli.scale.sweep import Sweep, choose_shapes
from ep.cli.scale.workload import ClusterWorkload
from ep.cli.workload import Workload
from ep.comm import launchers, nodes

_SCALINGS = ("weak", "strong")
_LINKS = {
    "memory": "a rank's memory, read plus written",
    "node": "a rank's link to the others of its node, each way",
    "network": "a rank's share of the network, each way",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_workload_arguments(
        parser,
        model="deepseek-v3 on a GPU, else qwen3-30b",
        tokens="4096 on a GPU, else 512; in strong scaling all ranks share that many",
    )
    parser.add_argument(
        "--ranks",
        type=whole_number,
        nargs="+",
        metavar="N",
        help="rank counts; one N stands for 1, 2, 4 and so on up to N (default: the launcher's,"
        " else one for each of several GPUs, 8 on one GPU, 4 on the CPU)",
    )
    parser.add_argument(
        "--nodes",
        type=whole_number,
        nargs="+",
        metavar="N",
        help="node counts to spread each rank count over; one machine is cut into that many"
        " (default: the ranks fill the job's nodes in turn; if it has only one, 1 and 2)",
    )
    add_device_arguments(parser)
    parser.add_argument("--plot", type=output_file, metavar="FILE", help="also draw a chart")
    parser.add_argument("--only", nargs="+", choices=_SCALINGS, help="default: both")
    for size in ("--hidden", "--experts"):
        parser.add_argument(size, type=whole_number, help="in place of the model's")
    parser.add_argument("--sms", type=whole_number, help="multiprocessors (CPU: threads) a rank")
    parser.add_argument("--static", action="store_true", help="static calls, in a graph on a GPU")
    parser.add_argument(
        "--max-nodes",
        type=whole_number,
        metavar="N",
        help="routes each token to at most N nodes; DeepSeek-V3 has 4 (default: no limit)",
    )
    cluster = parser.add_argument_group(
        "projection", "Speeds are in GB/s, or have a unit, as in 400Gb/s."
    )
    cluster.add_argument(
        "--node-size", type=whole_number, default=8, metavar="N", help="ranks a node (default: 8)"
    )
    for link, default in projection.DEFAULT_SPEEDS._asdict().items():
        cluster.add_argument(
            f"--{link}-speed",
            type=projection.speed,
            metavar="SPEED",
            help=f"{_LINKS[link]} (default: {default / 1e9:g})",
        )


def start(options: argparse.Namespace) -> int:
    device, launcher = choose_device(options), launchers.find_launcher()
    workload = _workload(options, device)
    options.only = [scaling for scaling in _SCALINGS if scaling in (options.only or _SCALINGS)]
    require_int("--node-size", options.node_size, 1, projection.MOST_RANKS)
    for cluster in projection.clusters(options.node_size):
        workload.require_enough_experts(cluster)
    if options.plot:
        check_plot_file(options.plot)
    if launcher is not None:
        no_mpi = None if launcher == "mpirun" else f"the ranks are {launcher}'s, not mpirun's"
        return run_on_ranks(functools.partial(_scale, workload, options, no_mpi), device, None, 1)

    default = default_ranks(device, 8 if device == "cuda" else 4)
    if options.nodes and not options.ranks and default % max(options.nodes):
        default = max(options.nodes)
    ranks = require_int("--ranks", max(options.ranks or [default]), 1, _core.MAX_RANKS)
    # What every rank would refuse is refused once, and at once.
    backends.library_path(backends.platform_of(torch.device(device)))
    job_nodes = nodes.number_nodes([nodes.own_place()] * ranks)
    for shape in choose_shapes(options, job_nodes, one_machine=True)[0]:
        workload.require_enough_experts(shape.nodes)
    if no_mpi := mpirun.obstacle():
        job = functools.partial(_scale, workload, options, no_mpi)
        return run_on_ranks(job, device, ranks, ranks)
    return mpirun.run_under_mpirun(options.argv, device, ranks)


def _workload(options: argparse.Namespace, device: str) -> ClusterWorkload:
    if options.max_nodes:
        if options.routing not in (None, "uniform"):
            raise ep.InputError(
                f"--routing is {options.routing!r}, a recording that --max-nodes cannot change;"
                " leave one of them out"
            )
        options.routing = "uniform"
    model, tokens = ("deepseek-v3", 4096) if device == "cuda" else ("qwen3-30b", 512)
    plain = Workload.from_options(options, model, tokens)
    return ClusterWorkload(**vars(plain), max_nodes=options.max_nodes)


def _scale(
    workload: ClusterWorkload, options: argparse.Namespace, no_mpi: str | None, world: ep.Group
) -> bool:
    if "OMP_NUM_THREADS" not in os.environ:  # a launcher's ranks would each take every core
        torch.set_num_threads(max((os.cpu_count() or 1) // world._ranks_on_device, 1))
    given = {link: getattr(options, f"{link}_speed") for link in _LINKS}
    speeds = projection.DEFAULT_SPEEDS._replace(**{k: v for k, v in given.items() if v})
    sweep = Sweep(workload, options, world)
    try:
        report = sweep.run(speeds)
    except Exception as error:
        if no_mpi is None:
            _abort(error)
        raise
    if no_mpi:
        report["skipped"]["MPI_Alltoallv"] = no_mpi
    if world.rank == 0:
        show(report)
        output.write_json(options.json, report)
        if options.plot:
            plot(report, options.plot)
    return bool(report["right"])


def _abort(error: Exception) -> None:
    """A rank that merely exits would wait in MPI_Finalize, and its peers in their collectives."""
    from mpi4py import MPI

    if isinstance(error, ep.Error | torch.OutOfMemoryError):
        print_error(error)
    else:
        traceback.print_exception(error)
    sys.stderr.flush()
    MPI.COMM_WORLD.Abort(EXIT_ERROR)
