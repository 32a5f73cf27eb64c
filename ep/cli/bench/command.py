"""Time the exchange and the layer beside their floors and their peers."""

import argparse
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch

import ep
from ep.cli import machine, output
from ep.cli.bench import ceilings, host, ours
from ep.cli.bench.all_to_all import measure_all_to_all
from ep.cli.bench.backward import measure_backward
from ep.cli.bench.bench import DECODE_TOKENS, Bench
from ep.cli.bench.deepep import measure_deepep
from ep.cli.bench.overlap import measure_overlap
from ep.cli.bench.plot import check_plot_file, plot
from ep.cli.options import add_rank_arguments, add_workload_arguments, output_file, whole_number
from ep.cli.ranks import choose_device, default_ranks, run_on_ranks
from ep.cli.workload import Workload

_PARTS: dict[str, Callable[[Bench], None]] = {
    "rank": functools.partial(ours.measure_exchange, layout="rank"),
    "expert": functools.partial(ours.measure_exchange, layout="expert"),
    "exact": functools.partial(ours.measure_exchange, layout="expert"),
    "fp8": ours.measure_fp8,
    "backward": measure_backward,
    "host": host.measure_host_time,
    "overlap": measure_overlap,
    "layer": ours.measure_layer,
    "deepep": measure_deepep,
    "torch": measure_all_to_all,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_workload_arguments(
        parser, model="deepseek-v3 on a GPU, else qwen3-30b", tokens="4096 on a GPU, else 2048"
    )
    add_rank_arguments(parser, "one for each of several GPUs, 8 on one GPU, 2 on the CPU")
    parser.add_argument("--hidden", type=whole_number, help="in place of the model's")
    parser.add_argument("--sms", type=whole_number, help="multiprocessors (CPU: threads) a rank")
    parser.add_argument(
        "--only",
        nargs="+",
        choices=_PARTS,
        default=list(_PARTS),
        metavar="PART",
        help=f"{', '.join(_PARTS)} (default: all)",
    )
    parser.add_argument(
        "--static",
        action=argparse.BooleanOptionalAction,
        help=f"static calls, in a graph on a GPU (default: up to {DECODE_TOKENS} tokens)",
    )
    parser.add_argument("--plot", type=output_file, metavar="FILE", help="also draw a chart")


def start(options: argparse.Namespace) -> int:
    device = choose_device(options)
    model, tokens, ranks = ("deepseek-v3", 4096, 8) if device == "cuda" else ("qwen3-30b", 2048, 2)
    workload = Workload.from_options(options, model, tokens)
    if options.hidden:
        workload = dataclasses.replace(
            workload, model=workload.model._replace(hidden=options.hidden)
        )
    if options.plot:
        check_plot_file(options.plot)
    job = functools.partial(_bench, workload, options)
    return run_on_ranks(job, device, options.ranks, default_ranks(device, ranks))


def _bench(workload: Workload, options: argparse.Namespace, group: ep.Group) -> bool:
    measurements: list[dict[str, Any]] = []
    skipped: dict[str, str] = {}
    findings: dict[str, dict[str, float]] = {}
    static = workload.tokens <= DECODE_TOKENS if options.static is None else options.static
    with output.progress(group) as step, torch.no_grad():
        step("the copy rate")
        copy_rate = ceilings.copy_rate(group)
        for part in (part for part in _PARTS if part in options.only):
            torch.cuda.empty_cache()  # with a new exchange, each part has the whole device
            max_tokens = workload.tokens if static or part == "host" else None
            with workload.exchange(
                group, num_sms=options.sms, max_tokens=max_tokens, exact=part == "exact"
            ) as exchange:
                bench = Bench(workload, exchange, copy_rate, step, static)
                _PARTS[part](bench)
                summary = machine.summary(exchange)
            measurements += map(dataclasses.asdict, bench.measurements)
            skipped |= bench.skipped
            findings |= bench.findings
    report = {
        "workload": workload.summary(),
        "machine": summary,
        "copy_bytes_per_second": copy_rate,
        "measurements": measurements,
        "static": static,
        **findings,
        "skipped": skipped,
        "right": all(row["error"] <= row["tolerance"] for row in measurements),
    }
    if group.rank == 0:
        _show(report)
        output.write_json(options.json, report)
        if options.plot and measurements:
            plot(report, options.plot)
    return bool(report["right"])


def _show(report: dict[str, Any]) -> None:
    console, hardware = output.console(), report["machine"]
    console.print(output.describe_workload(report["workload"]))
    console.print(machine.describe(hardware))
    console.print(
        f"copy rate: {report['copy_bytes_per_second'] / 1e9:,.1f} GB/s, read plus written"
    )
    headers = ("library", "layout", "call", "µs", "floor", "x floor", "MB across", "error")
    rows = [
        (
            row["library"],
            row["layout"],
            row["call"],
            f"{row['microseconds']:,.0f}",
            f"{row['floor_microseconds']:,.0f}",
            f"{row['microseconds'] / row['floor_microseconds']:.2f}",
            f"{row['bytes_across_ranks'] / 1e6:,.1f}",
            f"{row['error']:.0e}",
        )
        for row in report["measurements"]
    ]
    if rows:
        console.print(output.table(headers, rows, text_columns=3))
    if rows and report["static"]:
        console.print("ep's forward calls are static; on a GPU they run from a graph.")
    if times := report.get("host_microseconds"):
        listed = ", ".join(f"{call} {time:.0f}" for call, time in times.items())
        console.print(f"Host time of an eager static call, in µs: {listed}")
    if overlap := report.get("overlap"):
        console.print(
            "Dispatch takes {dispatch:,.0f} µs and a GEMM {gemm:,.0f}; in turn {in_turn:,.0f}, and"
            " with async_op {together:,.0f}: {hidden:.0%} of the dispatch is hidden".format(
                **overlap
            )
        )
    for name, reason in report["skipped"].items():
        console.print(f"Not measured: {name}, because {reason}.")
    if hardware["device"] == "cuda" and hardware["devices"] < hardware["ranks"]:
        console.print("Ranks share a GPU, so no link was crossed: this is no forecast for several.")
    console.print("OK: all results are right" if report["right"] else "WRONG: see the error column")
