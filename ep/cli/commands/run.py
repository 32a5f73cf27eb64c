"""Run one MoE layer on real routing, and check it against a single-process reference."""

import argparse
import functools

from ep.bench.bench import Report
from ep.bench.phases import measure_phases
from ep.cli import options as common
from ep.cli.output import Columns, describe_run, megabytes, say, table
from ep.testing.launch import run_on_ranks


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_workload(parser, model="granite-1b", tokens="512")
    common.add_common(parser, "one for each of several GPUs, else 4")


def start(options: argparse.Namespace) -> int:
    device, workload = common.device_of(options), common.workload_of(options, "granite-1b", 512)
    job = common.job(options, functools.partial(measure_phases, workload), _show)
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
        "busiest expert": "{busiest_expert_rows:,}",
        **{header: megabytes(key) for header, key in sent.items()},
    }
    times = report["microseconds"]
    say(
        describe_run(report),
        table(times, {"phase": str, "µs": lambda phase: f"{times[phase]:,.0f}"}),
        table(report["load"], loads),
        f"{'OK' if report['right'] else 'WRONG'}: the worst token's relative error against a"
        f" single-process f32 reference is {report['error']:.1e} (limit {report['tolerance']:.0e})",
    )
