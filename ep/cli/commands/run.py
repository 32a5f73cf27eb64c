"""Run one MoE layer on real routing, and check it against a single-process reference."""

import argparse
import functools

from ep.bench.balance import over_mean
from ep.bench.bench import Report
from ep.bench.phases import measure_phases
from ep.cli import options as common
from ep.cli import plots
from ep.cli.output import Columns, describe_run, megabytes, say, table
from ep.testing.launch import run_on_ranks


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_workload(parser, model="granite-1b", tokens="512")
    common.add_replicas(parser, "to even out the load (default: 0)")
    common.add_plot(parser)
    common.add_common(parser, "one for each of several GPUs, else 4")


def start(options: argparse.Namespace) -> int:
    device, workload = common.device_of(options), common.workload_of(options, "granite-1b", 512)
    plots.require_format(options.plot)
    measure = functools.partial(measure_phases, workload, options.replicas)
    job = common.job(options, measure, _show, plots.plot_balance)
    return run_on_ranks(job, device, options.ranks, common.default_ranks(device, 4))


def _show(report: Report) -> None:
    mean = sum(load["rows"] for load in report["load"]) / len(report["load"]) or 1
    sent = {"MB sent": "bytes_sent"}
    if report["machine"]["nodes"] > 1:
        sent = {"MB in its node": "bytes_sent", "MB to other nodes": "bytes_sent_between_nodes"}
    loads: Columns = {
        "rank": "{rank}",
        "experts": "{experts}",
        "tokens in": "{tokens_received:,}",
        "rows": "{rows:,}",
        "of mean": lambda load: f"{load['rows'] / mean:.2f}",
        **({"with replicas": "{rows_computed:,}"} if report["replicas"] else {}),
        "busiest expert": "{busiest_expert_rows:,}",
        **{header: megabytes(key) for header, key in sent.items()},
    }
    times = report["microseconds"]
    say(
        describe_run(report),
        table(times, {"phase": str, "µs": lambda phase: f"{times[phase]:,.0f}"}),
        table(report["load"], loads),
        *_balance(report["balance"]),
        f"{'OK' if report['right'] else 'WRONG'}: the worst token's relative error against a"
        f" single-process f32 reference is {report['error']:.1e} (limit {report['tolerance']:.0e})",
    )


def _balance(balance: Report) -> list[object]:
    def shares(loads: list[int]) -> str:
        return " ".join(f"{share:.2f}" for share in over_mean(loads))

    layers, replicas = balance["layers"], balance["replicas"]
    columns: Columns = {
        "layer": "{layer}",
        "each rank's rows over the mean": lambda layer: shares(layer["before"]),
        f"planned with replicas={replicas}": lambda layer: shares(layer["after"]),
        "replicas needed": "{replicas_needed}",
    }
    before, after = (
        max(max(over_mean(layer[key])) for layer in layers) for key in ("before", "after")
    )
    return [
        table(layers, columns),
        f"This routing needs replicas={balance['replicas_needed']}. In its worst layer the busiest"
        f" rank has {before:.2f} times the mean, and with replicas={replicas} it has {after:.2f}.\n"
        f"A replica stays in its expert's node, and needs {balance['least_rows']} rows or more.",
    ]
