"""Run one MoE layer on real routing, and check it against a single-process reference."""

import argparse
import functools
from pathlib import Path
from typing import Any

import ep
from ep.cli import machine, output
from ep.cli.options import add_rank_arguments, add_workload_arguments
from ep.cli.ranks import choose_device, default_ranks, gather, run_on_ranks
from ep.cli.workload import TOLERANCE, Workload, relative_error


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_workload_arguments(parser, model="granite-1b", tokens="512")
    add_rank_arguments(parser, "one for each of several GPUs, else 4")


def start(options: argparse.Namespace) -> int:
    device = choose_device(options)
    job = functools.partial(_run, Workload.from_options(options, "granite-1b", 512), options.json)
    return run_on_ranks(job, device, options.ranks, default_ranks(device, 4))


def _run(workload: Workload, json_path: Path | None, group: ep.Group) -> bool:
    if (free := machine.free_bytes(group)) < (needed := workload.layer_bytes(group.size)):
        raise ep.InputError(
            f"this {workload.name} layer needs about {needed / 1e9:.1f} GB, and {free / 1e9:.1f} GB"
            " are free; choose a smaller --model or fewer --tokens"
        )
    with workload.exchange(group) as exchange, output.progress(group) as step:
        step("making the experts")
        experts = workload.experts(exchange)
        inputs = workload.inputs(group)
        step("running the layer")
        result = experts(*inputs)
        near, far = exchange.traffic(over="node"), exchange.traffic(over="network")
        step("computing the reference")
        error = relative_error(result, workload.reference(inputs))

        step("timing the phases")
        batch = exchange.dispatch(*inputs)
        y = experts._feed_forward(batch)
        phases = {
            "dispatch": lambda _: exchange.dispatch(*inputs),
            "experts": lambda _: experts._feed_forward(batch),
            "combine": lambda _: exchange.combine(y, batch.route, weights=batch.weights),
            "whole layer": lambda _: experts(*inputs),
        }
        seconds = {name: machine.time_calls(group.device, call) for name, call in phases.items()}
        counts = batch.counts.tolist()
        load = {
            "rank": group.rank,
            "node": group._nodes[group.rank],
            "experts": len(counts),
            "tokens_received": int(batch.rank_counts.sum()),
            "rows": sum(counts),
            "busiest_expert_rows": max(counts, default=0),
            "bytes_sent": near.dispatched * workload.row_bytes,
            "bytes_sent_between_nodes": far.dispatched * workload.row_bytes,
        }
        report: dict[str, Any] = {
            "workload": workload.summary(),
            "machine": machine.summary(exchange),
            "error": max(gather(error)),
            "tolerance": TOLERANCE[workload.dtype],
            "microseconds": {name: value * 1e6 for name, value in seconds.items()},
            "load": gather(load),
        }
    report["right"] = right = bool(report["error"] <= report["tolerance"])
    if group.rank == 0:
        _show(report)
        output.write_json(json_path, report)
    return right


def _show(report: dict[str, Any]) -> None:
    console = output.console()
    console.print(output.describe_workload(report["workload"]))
    console.print(machine.describe(report["machine"]))
    times = [(name, f"{value:,.0f}") for name, value in report["microseconds"].items()]
    console.print(output.table(("phase", "µs"), times))
    mean = sum(load["rows"] for load in report["load"]) / len(report["load"]) or 1
    sent = {"bytes_sent": "MB sent"}
    if report["machine"]["nodes"] > 1:
        sent = {"bytes_sent": "MB in its node", "bytes_sent_between_nodes": "MB to other nodes"}
    headers = ("rank", "experts", "tokens in", "rows", "of mean", "busiest expert", *sent.values())
    rows = [
        (
            str(load["rank"]),
            str(load["experts"]),
            f"{load['tokens_received']:,}",
            f"{load['rows']:,}",
            f"{load['rows'] / mean:.2f}",
            f"{load['busiest_expert_rows']:,}",
            *(f"{load[key] / 1e6:,.1f}" for key in sent),
        )
        for load in report["load"]
    ]
    console.print(output.table(headers, rows))
    console.print(
        f"{'OK' if report['right'] else 'WRONG'}: the worst token's relative error against a"
        f" single-process f32 reference is {report['error']:.1e} (limit {report['tolerance']:.0e})"
    )
