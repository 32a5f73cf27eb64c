"""Time the exchange and the layer beside their floors and their peers."""

import argparse
import dataclasses
from collections.abc import Iterator

import ep
from ep.bench import ffn, host, scale_model, training_step
from ep.bench.bench import DECODE_TOKENS, Report
from ep.bench.layer import TRAINING
from ep.bench.suite import PARTS, SLOW_ON_CPU, Suite
from ep.cli import options as common
from ep.cli import plots
from ep.cli.options import whole_number
from ep.cli.output import Columns, describe_run, megabytes, not_measured, say, table
from ep.testing.launch import run_on_ranks

_LAYER_PARTS = ("layer", "training")
_HEADLINES = {
    "round trip": "A round trip (dispatch and combine) in {layout} layout",
    "layer": "The layer's forward pass",
    TRAINING: "The layer's forward and backward passes",
    "FFN": "One rank's experts alone",
}
_FINDINGS = {
    ("round_trip", "speed_over_all_to_all"): (
        "A round trip in expert layout is {:.2f} times as fast as with torch's all-to-all."
    ),
    ("drop_in", "round_trip_speed_over_deepep"): (
        "The drop-in's round trip is {:.2f} times as fast as DeepEP's."
    ),
    ("drop_in", "speed_over_deepep"): "With the two calls timed apart, it is {:.2f} times as fast.",
    (
        "ffn",
        "speed_over_torch",
    ): "The experts alone are {:.2f} times as fast as torch's grouped_mm.",
    ("ffn", "speed_with_fp8"): "FP8 weights make them {:.2f} times as fast.",
    ("ffn", "speed_in_fp8"): "With precision='fp8' they are {:.2f} times as fast.",
    ("ffn", "speed_of_training_in_fp8"): "With the backward pass, {:.2f} times.",
    ("ffn", "speed_over_deep_gemm"): "They are {:.2f} times as fast as DeepGEMM's two GEMMs.",
    ("ffn", "speed_over_deep_gemm_in_fp8"): "In FP8, {:.2f} times.",
    ("ffn", "speed_with_int4"): "int4 weights make them {:.2f} times as fast.",
    (
        "training",
        "speed_over_torch",
    ): "Training is {:.2f} times as fast as with torch's grouped_mm.",
    ("layer", "kept_megabytes"): "A rank keeps {:,.0f} MB of it for the backward pass.",
    ("masks", "rank"): "With masks, a round trip in rank layout takes {:.2f} times as long.",
    ("masks", "expert"): "In expert layout, {:.2f} times.",
    ("overlap", "hidden"): "With async_op, {:.0%} of a dispatch hides behind a GEMM.",
}
_MODEL_ANSWER = (
    "In the scale model the layer's forward pass takes {forward:,.0f} µs, and its experts alone"
    " {forward_alone:,.0f}; with the backward pass, {backward:,.0f} and {backward_alone:,.0f}."
)
_MODEL_LEGEND = """\
This is a model of a node, not a node. The most SMs (on the CPU, threads) of a rank: {}.
A rank's rows cross at no more than {:g} GB/s; "link" is the highest rate of a transfer alone.
Times are in µs. "Busiest" is that rank's rows over the mean. "MB kept" is the most that a rank
keeps for the backward pass, and the next two columns are both passes with recompute_dispatch."""
_HOOK_LEGEND = """\
Those are the drop-in's low-latency dispatches of {} tokens in the scale model, which is no node.
Times are in µs. "Link" is the time of a rank's rows at {:g} GB/s. The next two columns are a
dispatch alone, and "GB/s" is the rate of that with a hook. The GEMM has a rank's {} SMs when it is
alone, and in "both" those that the dispatch leaves. "Hidden" is one minus what the dispatch adds to
the GEMM, over the longer of "link" and "no hook"; "of its own" is the same over "with hook"."""
_LEGEND = """\
A floor is the least time that this machine needs for the work: for a dispatch or a combine, to
move its bytes at the copy rate, {:,.1f} GB/s read plus written; for experts, to multiply at the
rate of one large GEMM or to read their weights. "x floor" is the time over the floor.
A layout is the order of the rows that a rank receives. Rank layout has each token once, as DeepEP
does. Expert layout has a row for each token and local expert, grouped by expert for the GEMMs.
"From empty()" means that the experts wrote into exchange.empty(), which peers read in place.
"MB" are those that leave their rank, and the error is the worst token's, relative to its norm."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_benchmark(parser, tokens="4096 on a GPU, else 2048")
    common.add_common(parser, "one for each of several GPUs, 8 on one GPU, 2 on the CPU")
    add, share = parser.add_argument, f"(default: as on one of {ffn.RANKS} ranks)"
    text = f"{', '.join(PARTS)} (default: all, but on the CPU not {', '.join(SLOW_ON_CPU)})"
    choice = parser.add_mutually_exclusive_group().add_argument
    choice("--only", nargs="+", choices=PARTS, metavar="PART", help=text)
    text = "the layer with few SMs and a slow link for each rank (default --model: qwen3-30b)"
    choice("--scale-model", action="store_true", help=text)
    add("--precision", choices=("fp8",), help=f"for --scale-model, {' and '.join(_LAYER_PARTS)}")
    common.add_replicas(parser, "for a second table of --scale-model")
    add("--local-experts", type=whole_number, help=f"for ffn {share}")
    add("--rows", type=whole_number, help=f"for ffn, an expert's mean {share}")
    text = f"calls without a host sync, in a graph on a GPU (default: up to {DECODE_TOKENS} tokens)"
    add("--static", action=argparse.BooleanOptionalAction, help=text)


def start(options: argparse.Namespace) -> int:
    device, sizes = common.device_of(options), (options.local_experts, options.rows)
    model, tokens, ranks = ("deepseek-v3", 4096, 8) if device == "cuda" else ("qwen3-30b", 2048, 2)
    sms, static, parts = options.sms, options.static, PARTS if device == "cuda" else ()
    if options.scale_model:
        if static:
            raise ep.InputError("--scale-model times eager calls; leave --static out")
        model, static, parts = "qwen3-30b", False, ()
        sms = sms or (scale_model.SMS if device == "cuda" else None)
    if any(sizes) and "ffn" not in (options.only or parts):
        raise ep.InputError("--local-experts and --rows are for the part ffn; add --only ffn")
    if options.scale_model and options.plot:
        raise ep.InputError("--scale-model has no chart; leave --plot out")
    if options.replicas and not options.scale_model:
        raise ep.InputError("--replicas needs --scale-model")
    if options.precision and not (
        options.scale_model or set(options.only or PARTS) <= {*_LAYER_PARTS}
    ):
        raise ep.InputError("--precision needs --scale-model, or --only with layer or training")
    plots.require_format(options.plot)
    workload = common.workload_of(options, model, tokens)
    workload = dataclasses.replace(workload, precision=options.precision)
    suite = Suite(
        workload, options.only, sms, static, *sizes, options.scale_model, options.replicas
    )
    job = common.job(options, suite.run, _show, plots.plot_bench)
    return run_on_ranks(job, device, options.ranks, common.default_ranks(device, ranks))


def _over_floor(row: Report) -> str:
    return f"{row['microseconds'] / row['floor_microseconds']:.2f}"


def _answers(report: Report) -> Iterator[str]:
    ours = [row for row in report["measurements"] if row["library"] in ("ep", "drop-in")]
    for row in [row for row in ours if row["call"] in _HEADLINES] or report["measurements"][:1]:
        what = _HEADLINES.get(row["call"], "{call}, in {layout} layout").format_map(row)
        what += f", with {row['library']}" * (row["library"] != "ep")
        yield f"{what}: {row['microseconds']:,.0f} µs, {_over_floor(row)} times the floor."
    for (part, key), text in _FINDINGS.items():
        if key in report.get(part, ()):
            yield text.format(report[part][key])
    if model := report.get("scale_model"):
        yield _MODEL_ANSWER.format_map(model["routings"][0]["microseconds"])
    for row in report.get("hook", {}).get("rows", ()):
        yield "The receive hook hides {hidden:.0%} of a dispatch of {rows} rows.".format_map(row)
    for row in report.get("training_step", {}).get("contenders", ()):
        peak = f", and {row['peak_bytes'] / 1e9:,.1f} GB at most" if row["peak_bytes"] else ""
        yield (
            f"Training {training_step.BLOCKS} blocks through transformers, with the experts of"
            f" {row['experts']}: {row['tokens_per_second']:,.0f} tokens a second{peak}."
        )
    if eager := report.get("host"):
        yield (
            f"An eager MoE call with almost no work: {eager['microseconds']['MoE']:,.0f} µs,"
            f" {eager['units']['MoE']:.1f} times as long as {host.UNIT}."
        )
    yield "OK: all results are right." if report["right"] else "WRONG: an error is over its limit."


def _show(report: Report) -> None:
    say(*_answers(report), "\n" + describe_run(report))
    if report["measurements"]:
        _show_measurements(report)
    if modelled := report.get("scale_model"):
        _show_scale_model(modelled)
    if hook := report.get("hook"):
        _show_hook(hook)
        if report["machine"]["device"] == "cpu":
            say("The CPU has no streams, so there a hook hides nothing.")
    if eager := report.get("host"):
        times, units, model = eager["microseconds"], eager["units"], host.WORKLOAD.model
        columns: Columns = {
            "eager call": str,
            "µs": lambda name: f"{times[name]:,.1f}",
            "units": lambda name: f"{units[name]:.2f}",
        }
        say(
            table(times, columns),
            f"That is wall time, {host.CALLS} calls back to back, with {host.WORKLOAD.tokens}"
            f" tokens, hidden {model.hidden}, intermediate {model.intermediate} and"
            f" top-{model.top_k} of {model.experts}.\nA unit is the time of {host.UNIT}, for the"
            f" last row with its backward pass. The worst error is {eager['error']:.0e}.",
        )
        for batch, time in eager["router_microseconds"].items():
            say(f"The router of {host.ROUTER_MODEL} on the device, {batch}: {time:,.1f} µs")
    say(*not_measured(report))


def _show_scale_model(model: Report) -> None:
    columns: Columns = {
        "routing": "{routing}",
        "busiest": "{busiest_over_mean:.2f}",
        "forward": "{microseconds[forward]:,.0f}",
        "experts alone": "{microseconds[forward_alone]:,.0f}",
        "with backward": "{microseconds[backward]:,.0f}",
        "alone": "{microseconds[backward_alone]:,.0f}",
        "MB kept": lambda row: f"{row['kept_bytes']['kept'] / 1e6:,.0f}",
        "sending again": "{microseconds[recomputing]:,.0f}",
        "MB": lambda row: f"{row['kept_bytes']['recomputing'] / 1e6:,.0f}",
        "link, GB/s": lambda row: f"{row['bytes_per_second'] / 1e9:.1f}",
        "error": "{error:.0e}",
    }
    limits = model["sms"], model["link_bytes_per_second"] / 1e9
    say(table(model["routings"], columns), _MODEL_LEGEND.format(*limits))
    if model["with_replicas"]:
        columns = {
            f"with replicas={model['replicas']}": "{routing}",
            "busiest": columns["busiest"],
            "forward": columns["forward"],
            "ratio": "{over_first_routing[forward]:.2f}",
            "with backward": columns["with backward"],
            "its ratio": "{over_first_routing[backward]:.2f}",
            "error": columns["error"],
        }
        say(
            table(model["with_replicas"], columns),
            "The ratios are to the first row without replicas. A moving skew is on another rank's"
            " experts in each call.",
        )


def _show_hook(hook: Report) -> None:
    columns: Columns = {
        "rows": "{rows}",
        "link": "{microseconds[link]:,.1f}",
        "no hook": "{microseconds[without_hook]:,.1f}",
        "with hook": "{microseconds[with_hook]:,.1f}",
        "SMs": "{sms}",
        "GB/s": lambda row: f"{row['bytes_per_second'] / 1e9:.1f}",
        "GEMM": "{microseconds[gemm]:,.1f}",
        "both": "{microseconds[together]:,.1f}",
        "hidden": "{hidden:.0%}",
        "of its own": "{hidden_of_call_with_hook:.0%}",
        "error": "{error:.0e}",
    }
    limits = hook["tokens"], hook["link_bytes_per_second"] / 1e9, scale_model.SMS
    say(table(hook["rows"], columns), _HOOK_LEGEND.format(*limits))


def _show_measurements(report: Report) -> None:
    rows, machine = report["measurements"], report["machine"]
    crossing = {"MB across": "bytes_across_ranks"}
    if machine["nodes"] > 1:
        crossing = {"MB in nodes": "bytes_across_ranks", "MB between": "bytes_between_nodes"}
    columns: Columns = {
        **{name: f"{{{name}}}" for name in ("library", "layout", "call")},
        "µs": "{microseconds:,.1f}",
        "floor": "{floor_microseconds:,.1f}",
        "x floor": _over_floor,
        **{header: megabytes(key) for header, key in crossing.items()},
        "error": "{error:.0e}",
    }
    say(table(rows, columns, 3), _LEGEND.format(report["copy_bytes_per_second"] / 1e9))
    calls = [row["call"] for row in rows if row["library"] == "ep"]
    if report["static"] and any(not call.startswith(("FFN", TRAINING)) for call in calls):
        say("ep's forward calls are static: they have no host sync, and a GPU replays a graph.")
    if alone := report.get("ffn"):
        text = "The FFN is one rank's alone: {local_experts} x {mean_rows:,} rows on average"
        say(text.format_map(alone) + (", from graphs." if alone["graphs"] else "."))
    if overlap := report.get("overlap"):
        say(
            "A dispatch takes {dispatch:,.0f} µs and the GEMM {gemm:,.0f}: {in_turn:,.0f} in turn,"
            " and {together:,.0f} together.".format_map(overlap)
        )
    say(f"The most scratch memory on a rank is {report['scratch_bytes'] / 2**20:,.0f} MiB.")
    if machine["device"] == "cuda" and machine["devices"] < machine["ranks"]:
        say("Ranks share a GPU, with no link between them: this is no forecast for several.")
    if machine["nodes"] > 1:
        say("The floors are those of memory alone, and leave out the network.")
