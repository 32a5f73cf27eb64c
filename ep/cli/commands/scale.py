"""Measure strong and weak scaling beside MPI_Alltoallv, and project bounds for clusters."""

import argparse
import math
import re
from collections.abc import Callable

from ep import _core
from ep._base.errors import require_int
from ep.bench.bench import Report
from ep.bench.scale import projection
from ep.bench.scale.measure import round_trip
from ep.bench.scale.shapes import describe
from ep.bench.scale.sweep import Sweep
from ep.bench.traffic import ByLink
from ep.cli import options as common
from ep.cli import plots
from ep.cli.options import whole_number
from ep.cli.output import Columns, describe_cluster, describe_run, not_measured, say, table
from ep.comm import launchers, nodes
from ep.testing import launch

_SCALINGS = ("weak", "strong")
_LINKS = {
    "memory": "a rank's memory, read plus written",
    "node": "a rank's link to the others of its node, each way",
    "network": "a rank's share of the network, each way",
}
_UNITS = {"": 1e9, "GB/s": 1e9, "TB/s": 1e12, "Gb/s": 1e9 / 8, "Gbit/s": 1e9 / 8, "Gbps": 1e9 / 8}
_PLACE = {
    "scaling": "{scaling}",
    "nodes": "{nodes}",
    "ranks": "{ranks}",
    "tokens\na rank": "{tokens_per_rank:,}",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_benchmark(parser, "4096 on a GPU, else 512; in strong scaling all ranks share them")
    common.add_common(parser, None)
    add = parser.add_argument
    counts = {
        "--ranks": "rank counts; one N stands for 1, 2, 4 and so on up to N (default: the"
        " launcher's, else one for each of several GPUs, 8 on one GPU, 4 on the CPU)",
        "--nodes": "node counts to spread each rank count over; one machine is cut into that many"
        " (default: the ranks fill the job's nodes in turn; if it has only one, 1 and 2)",
    }
    for flag, text in counts.items():
        add(flag, type=whole_number, nargs="+", metavar="N", help=text)
    add("--only", nargs="+", choices=_SCALINGS, help="default: both")
    add("--static", action="store_true", help="calls without a host sync, in a graph on a GPU")
    text = "routes each token to at most N nodes; DeepSeek-V3 has 4 (default: no limit)"
    add("--max-nodes", type=whole_number, metavar="N", help=text)
    text = "Speeds are in GB/s, or have a unit, as in 400Gb/s."
    add = parser.add_argument_group("projection", text).add_argument
    add("--node-size", type=whole_number, default=8, metavar="N", help="ranks a node (default: 8)")
    for link, default in projection.DEFAULT_SPEEDS.items():
        text = f"{_LINKS[link]} (default: {default / 1e9:g})"
        add(f"--{link}-speed", type=speed, metavar="SPEED", help=text)


def speed(text: str) -> float:
    number, unit = re.split(r"(?=[GT])|$", text.strip(), maxsplit=1)
    try:
        value = float(number) * _UNITS[unit]
    except (ValueError, KeyError):
        value = math.nan
    if not 1 <= value < math.inf:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a speed above 0, such as 50 (in GB/s), 3.35TB/s or 400Gb/s"
        )
    return value


def start(options: argparse.Namespace) -> int:
    device, launcher = common.device_of(options), launchers.find_launcher()
    model, tokens, size = ("deepseek-v3", 4096, 8) if device == "cuda" else ("qwen3-30b", 512, 4)
    plots.require_format(options.plot)
    others = None if launcher == "mpirun" else f"the ranks are {launcher}'s, not mpirun's"
    sweep = Sweep(
        workload=common.workload_of(options, model, tokens),
        scalings=[scaling for scaling in _SCALINGS if scaling in (options.only or _SCALINGS)],
        ranks=options.ranks,
        nodes=options.nodes,
        sms=options.sms,
        static=options.static,
        node_size=require_int("--node-size", options.node_size, 1, projection.MOST_RANKS),
        speeds={link: rate for link in _LINKS if (rate := getattr(options, f"{link}_speed"))},
        why_no_mpi=others if launcher else launch.why_no_mpirun(),
    )
    if launcher is None:
        size = common.default_ranks(device, size)
        if options.nodes and size % max(options.nodes):
            size = max(options.nodes)
        size = require_int("--ranks", max(options.ranks or [size]), 1, _core.MAX_RANKS)
        # What every rank would refuse is refused once, and at once.
        sweep.shapes(nodes.number_nodes([nodes.own_place()] * size), one_machine=True)
        if not sweep.why_no_mpi:
            return launch.run_under_mpirun(options.argv, device, size)
    job = common.job(options, sweep.run, _show, plots.plot_scaling)
    return launch.run_on_ranks(job, device, None, size)


def _megabytes(bytes_of: Callable[[Report], Report]) -> Columns:
    def column(link: str) -> Callable[[Report], str]:
        return lambda row: f"{bytes_of(row)[link] / 1e6:,.1f}"

    return {"MB " + link.replace("_", "\n"): column(link) for link in ByLink._fields}


def _show(report: Report) -> None:
    rows, theirs, projected = report["measurements"], report["all_to_all"], report["projection"]
    short, library = ("MPI", f" of {theirs['library']}") if theirs["library"] else ("torch", "")
    times: Columns = {
        f"{name}\n{call}": f"{{{side}[{call}_microseconds]:,.0f}}"
        for name, side in (("ep", "ep"), (short, "all_to_all"))
        for call in ("dispatch", "combine")
    } | {
        f"{short}\n/ ep": lambda row: (
            f"{round_trip(row['all_to_all']) / round_trip(row['ep']):.2f}"
        ),
        "ep's\nefficiency": "{efficiency:.0%}",
    }
    checks: Columns = {
        **_megabytes(lambda row: row["ep"]["bytes"]["dispatch"]),
        "counts fit\nrouting": lambda row: "yes" if row["ep"]["counts_agree"] else "NO",
        "ep's\nerror": "{ep[error]:.0e}",
        f"{short}'s\nerror": "{all_to_all[error]:.0e}",
    }
    bounds: Columns = {
        **_megabytes(lambda row: row["bytes"]),
        "ep's\nbound": "{bound_microseconds:,.1f}",
        "set by": "{bound_by}",
        "all-to-all's\nbound": "{all_to_all_bound_microseconds:,.1f}",
    }
    static, experts = "; ep's calls are static" * report["static"], report["workload"]["experts"]
    say(
        describe_run(report, tokens="").replace("\n", "\nAt the most, ", 1),
        f"\nMEASURED: µs a call, beside {theirs['name']}{library}{static}",
        table(rows, {**_PLACE, **times}),
        "MEASURED: a dispatch's bytes over all ranks, as ep counted them, and the checks",
        table(rows, {**_PLACE, **checks}),
        *(
            f"With {describe(row['ranks'], row['nodes'])} ({row['scaling']}), ep counted"
            f" {row['ep']['bytes']}, but the routing implies {row['ep']['bytes_from_routing']}"
            for row in rows
            if not row["ep"]["counts_agree"]
        ),
        *report["notes"],
        *not_measured(report),
        "\nPROJECTION, NOT MEASURED: the fewest µs that a dispatch or a combine can take",
        describe_cluster(projected),
        table(projected["bounds"], {**_PLACE, **bounds}),
        "Latency and contention in switches are left out, and decide small batches.",
        f"Ranks beyond the first {experts} hold no expert."
        * (experts < projected["bounds"][-1]["ranks"]),
        "OK: all results and counts are right"
        if report["right"]
        else f"WRONG: see the checks (the limit for an error is {report['tolerance']:.0e})",
    )
