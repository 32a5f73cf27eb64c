"""Time the exchange and the layer beside their floors and their peers."""

import argparse
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch

import ep
from ep.cli import machine, output
from ep.cli.bench import ceilings, ffn, host, layer, ours
from ep.cli.bench.all_to_all import measure_all_to_all
from ep.cli.bench.backward import measure_backward
from ep.cli.bench.bench import DECODE_TOKENS, Bench
from ep.cli.bench.deepep import measure_deepep
from ep.cli.bench.overlap import measure_overlap
from ep.cli.bench.plot import check_plot_file, plot
from ep.cli.options import add_rank_arguments, add_workload_arguments, output_file, whole_number
from ep.cli.ranks import choose_device, default_ranks, gather, run_on_ranks
from ep.cli.workload import Workload

_PARTS: dict[str, Callable[..., None]] = {
    "rank": functools.partial(ours.measure_exchange, layout="rank"),
    "expert": functools.partial(ours.measure_exchange, layout="expert"),
    "exact": functools.partial(ours.measure_exchange, layout="expert"),
    "fp8": ours.measure_fp8,
    "backward": measure_backward,
    "host": lambda bench: None,
    "overlap": measure_overlap,
    "ffn": ffn.measure_ffn,
    "layer": layer.measure_layer,
    "training": layer.measure_training,
    "deepep": measure_deepep,
    "torch": measure_all_to_all,
}
_SLOW_ON_CPU = ("host", "ffn", "training")
_SPEEDS = {
    "speed_over_torch": "ep is {:.2f} times as fast as torch._grouped_mm",
    "speed_over_all_to_all": "ep is {:.2f} times as fast as torch's all-to-all",
    "speed_over_deepep": "the drop-in is {:.2f} times as fast as DeepEP",
    "round_trip_speed_over_deepep": "{:.2f} times in a round trip",
    "speed_with_fp8": "FP8 weights make it {:.2f} times as fast",
    "speed_with_int4": "int4 weights make it {:.2f} times as fast",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_workload_arguments(
        parser, model="deepseek-v3 on a GPU, else qwen3-30b", tokens="4096 on a GPU, else 2048"
    )
    add_rank_arguments(parser, "one for each of several GPUs, 8 on one GPU, 2 on the CPU")
    for size in ("--hidden", "--experts"):
        parser.add_argument(size, type=whole_number, help="in place of the model's")
    parser.add_argument("--sms", type=whole_number, help="multiprocessors (CPU: threads) a rank")
    parser.add_argument(
        "--only",
        nargs="+",
        choices=_PARTS,
        metavar="PART",
        help=f"{', '.join(_PARTS)} (default: all, but on the CPU not {', '.join(_SLOW_ON_CPU)})",
    )
    parser.add_argument(
        "--local-experts",
        type=whole_number,
        help=f"for ffn (default: those of one of {ffn.RANKS} ranks)",
    )
    parser.add_argument(
        "--rows",
        type=whole_number,
        help=f"for ffn, an expert's mean (default: what --tokens on {ffn.RANKS} ranks give)",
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
    left_out = _SLOW_ON_CPU if device == "cpu" and options.only is None else ()
    options.only = options.only or [part for part in _PARTS if part not in left_out]
    if (options.local_experts or options.rows) and "ffn" not in options.only:
        raise ep.InputError("--local-experts and --rows are for the part ffn; add --only ffn")
    if options.plot:
        check_plot_file(options.plot)
    job = functools.partial(_bench, workload, options, left_out)
    return run_on_ranks(job, device, options.ranks, default_ranks(device, ranks))


def _bench(
    workload: Workload, options: argparse.Namespace, left_out: tuple[str, ...], group: ep.Group
) -> bool:
    measurements: list[dict[str, Any]] = []
    skipped = {part: f"on the CPU it is slow; ask for it with --only {part}" for part in left_out}
    arguments = {"ffn": (options.local_experts, options.rows, options.static)}
    findings: dict[str, dict[str, Any]] = {}
    scratch_bytes = 0
    static = workload.tokens <= DECODE_TOKENS if options.static is None else options.static
    with output.progress(group) as step, torch.no_grad():
        step("the copy rate")
        copy_rate = ceilings.copy_rate(group)
        for part in (part for part in _PARTS if part in options.only):
            torch.cuda.empty_cache()  # with a new exchange, each part has the whole device
            max_tokens = workload.tokens if static else None
            with workload.exchange(
                group, num_sms=options.sms, max_tokens=max_tokens, exact=part == "exact"
            ) as exchange:
                bench = Bench(workload, exchange, copy_rate, step, static)
                _PARTS[part](bench, *arguments.get(part, ()))
                summary = machine.summary(exchange)
                scratch_bytes = max(scratch_bytes, *gather(exchange._link.arena.scratch.size))
            measurements += map(dataclasses.asdict, bench.measurements)
            skipped |= bench.skipped
            findings |= bench.findings
        if "host" in options.only:
            findings["host"] = host.measure_host(group, workload.dtype, options.sms, step)
    checked = [*measurements, *([findings["host"]] if "host" in findings else [])]
    report = {
        "workload": workload.summary(),
        "machine": summary,
        "copy_bytes_per_second": copy_rate,
        "measurements": measurements,
        "static": static,
        "scratch_bytes": scratch_bytes,
        **findings,
        **_round_trips(measurements),
        "skipped": skipped,
        "right": all(row["error"] <= row["tolerance"] for row in checked),
    }
    if group.rank == 0:
        _show(report)
        output.write_json(options.json, report)
        if options.plot and measurements:
            plot(report, options.plot)
    return bool(report["right"])


def _round_trips(measurements: list[dict[str, Any]]) -> dict[str, dict[str, float]]:
    times = {
        row["library"].split()[0]: row["microseconds"]
        for row in measurements
        if (row["layout"], row["call"]) == ("expert", "round trip")
    }
    if times.keys() != {"ep", "torch"}:
        return {}
    return {"round_trip": {"speed_over_all_to_all": times["torch"] / times["ep"]}}


def _speeds(findings: dict[str, float]) -> str:
    return "; ".join(text.format(findings[key]) for key, text in _SPEEDS.items() if key in findings)


def _show(report: dict[str, Any]) -> None:
    console, hardware = output.console(), report["machine"]
    console.print(output.describe_workload(report["workload"]))
    console.print(machine.describe(hardware))
    console.print(
        f"copy rate: {report['copy_bytes_per_second'] / 1e9:,.1f} GB/s, read plus written"
    )
    crossing = {"bytes_across_ranks": "MB across"}
    if hardware["nodes"] > 1:
        crossing = {"bytes_across_ranks": "MB in nodes", "bytes_between_nodes": "MB between"}
    headers = ("library", "layout", "call", "µs", "floor", "x floor", *crossing.values(), "error")
    rows = [
        (
            row["library"],
            row["layout"],
            row["call"],
            f"{row['microseconds']:,.0f}",
            f"{row['floor_microseconds']:,.0f}",
            f"{row['microseconds'] / row['floor_microseconds']:.2f}",
            *(f"{row[key] / 1e6:,.1f}" for key in crossing),
            f"{row['error']:.0e}",
        )
        for row in report["measurements"]
    ]
    if rows:
        console.print(output.table(headers, rows, text_columns=3))
    if scratch := report["scratch_bytes"]:
        console.print(f"The most scratch memory on a rank: {scratch / 2**20:,.0f} MiB")
    if report["static"] and any(not row[2].startswith(("FFN", layer.TRAINING)) for row in rows):
        console.print("ep's forward calls are static; on a GPU they run from a graph.")
    if round_trip := report.get("round_trip"):
        console.print(f"Round trip in expert layout: {_speeds(round_trip)}")
    if drop_in := report.get("drop_in"):
        console.print(f"Dispatch plus combine through deep_ep: {_speeds(drop_in)}")
    if alone := report.get("ffn"):
        setting = "FFN of one rank alone, {local_experts} experts x {mean_rows:,} rows".format(
            **alone
        )
        console.print(f"{setting}{', from graphs' if alone['graphs'] else ''}: {_speeds(alone)}")
    if training := report.get("training"):
        console.print(f"Forward and backward, on the same exchange: {_speeds(training)}")
    if eager := report.get("host"):
        times, units = eager["microseconds"], eager["units"]
        lines = [(name, f"{times[name]:,.1f}", f"{units[name]:.2f}") for name in times]
        console.print(output.table(("eager call of 8 tokens", "µs", "units"), lines))
        for batch, time in eager.get("router_microseconds", {}).items():
            console.print(f"Router of qwen3-30b on the device, {batch}: {time:,.1f} µs")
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
        console.print(
            "Ranks share a GPU, with no link between them: this is no forecast for several."
        )
    if hardware["nodes"] > 1:
        console.print("The floors are those of memory alone, and leave out the network.")
    console.print("OK: all results are right" if report["right"] else "WRONG: see the error column")
