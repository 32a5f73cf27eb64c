"""Verify, time and tune the experts' GEMMs."""

import argparse
import contextlib
import functools
import itertools
import sys
import warnings

import torch

import ep
from ep.bench.bench import Report, Step
from ep.bench.gemm import sparse
from ep.bench.gemm.contest import Contest, title
from ep.cli import options as common
from ep.cli.commands import gemm_flags
from ep.cli.output import Columns, describe_layer, say, table
from ep.comm.launchers import find_launcher
from ep.gemm import plans
from ep.gemm.code_object import CodeObject
from ep.gemm.code_object_engine import CodeObjectEngine
from ep.testing import machine
from ep.testing.gloo import gather
from ep.testing.launch import run_on_ranks
from ep.testing.ranks import variable

add_arguments = gemm_flags.add_arguments


def start(options: argparse.Namespace) -> int:
    gemm_flags.require_consistent(options)
    device = common.device_of(options)
    if options.sparse:
        sparse.require_library(torch.device(device))
    job = common.job(options, functools.partial(_measure, options), _show)
    # A model's ranks exchange nothing here, so one process can stand for them all.
    if find_launcher() is None and (options.model or options.ranks in (None, 1)):
        return job(ep.init(device))
    return run_on_ranks(job, device, options.ranks, 1)


def _measure(options: argparse.Namespace, group: ep.Group, step: Step) -> Report:
    path, tuned = gemm_flags.plan_file(options), None
    ranks = (
        group.size
        if find_launcher()
        else options.ranks or common.default_ranks(group.device.type, 1)
    )
    work = gemm_flags.layer(options, ranks) if options.model else gemm_flags.single(options)
    with contextlib.ExitStack() as stack:
        if options.plans is not None:  # so each plan is saved as soon as it is found
            stack.callback(plans.clear)
            stack.enter_context(variable("EP_GEMM_PLANS", options.plans))
            plans.clear()
        if options.tune:
            stack.enter_context(plans.tuning())
        stack.enter_context(warnings.catch_warnings())
        warnings.showwarning = lambda message, *_, **__: print(message, file=sys.stderr)
        contest = _contest(options, group.device, step)
        if options.tune and path is not None:
            plans.save_plans(path)  # an unusable file shows before the long work
        try:
            rows = contest.run(work, group)
        except torch.OutOfMemoryError as error:
            raise ep.Error(f"the GPU's memory ran out; choose smaller sizes. {error}") from error
        if options.tune:
            tuned = sum(gather(plans.statistics().tuned))
            if path is not None:
                plans.save_plans(path)
    return {
        "workload": work.summary(),
        "machine": machine.summary(group),
        "graph": options.graph and group.device.type == "cuda",
        "measurements": rows,
        "plan_file": path and str(path),
        "newly_tuned": tuned,
        "right": all(row["right"] for row in rows) if options.verify else None,
    }


def _contest(options: argparse.Namespace, device: torch.device, step: Step) -> Contest:
    names = dict.fromkeys(options.engine or ())
    engines: list[str | None] = [plans.require_engine_name(name, "--engine") for name in names]
    if options.kernel:
        file, symbol = options.kernel
        given = {name: getattr(options, name) for name in gemm_flags.OF_A_KERNEL}
        launch = {name: value for name, value in given.items() if value is not None}
        engine = CodeObjectEngine(CodeObject(file, device).kernel(symbol), **launch)
        plans.register_engine(symbol, engine)
        engines.append(symbol)
    if not engines and not options.sparse:
        engines.append(None)
    method = options.verify, options.warmup, options.repeats, options.graph
    return Contest(engines, options.sparse, gemm_flags.traits(options), *method, step)


def _traits(row: Report) -> str:
    return " ".join(
        f"{name}={'x'.join(map(str, value)) if isinstance(value, tuple) else value}"
        for name, value in row["traits"].items()
    )


def _rate(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _describe_call(row: Report) -> str:
    text = "{tokens:,} tokens a rank, {pass}: {rows:,} rows on {experts} experts".format_map(row)
    return f"{text}, static" if row["static"] else text


def _show(report: Report) -> None:
    rows, workload, ranks = report["measurements"], report["workload"], report["machine"]["ranks"]
    method = report["machine"]["device_name"] + "; cold caches" + "; from a graph" * report["graph"]
    columns: Columns = {
        "engine": lambda row: row["engine"] + " (tuned)" * row["tuned"],
        "traits": _traits,
        "µs": "{microseconds:,.1f}",
        "TFLOP/s": lambda row: _rate(row["teraflops"]),
        "GB/s": lambda row: _rate(row["gigabytes_per_second"]),
        **({} if report["right"] is None else {"error": "{error:.1e}", "limit": "{tolerance:.1e}"}),
    }
    if "model" in workload:
        say(f"{describe_layer(workload)}, {workload['types']}; ranks: {workload['ranks']}", method)
        for call, own in itertools.groupby(rows, _describe_call):
            say(call, table(own, {"GEMM": title, "n x k": "{n} x {k}", **columns}, 4))
    else:
        first, counts = rows[0], sorted({min(workload["counts"]), max(workload["counts"])})
        say(
            f"{title(first)}: {first['experts']} x {' to '.join(f'{n:,}' for n in counts)} rows,"
            f" n {first['n']}, k {first['k']}, {workload['types']}; {workload['init']} values,"
            f" counts on the {'device' if first['static'] else 'host'}",
            method + f"; the slowest of {ranks} ranks" * (ranks > 1),
            table(rows, columns, 2),
            "The weights are pruned to 2:4. TFLOP/s count the zeros too." * workload["sparse"],
        )
    if report["newly_tuned"] is not None:
        file = report["plan_file"]
        kept = f"all are in {file}" if file else "give --plans to keep them"
        say(f"New tuned plans: {report['newly_tuned']}; {kept}")
    stray = "{engine} wrote {stray_writes:,} values outside its result"
    say(*(stray.format_map(row) for row in rows if row["stray_writes"]))
    if wrong := dict.fromkeys(row["engine"] for row in rows if row["right"] is False):
        say(f"WRONG: the results of {', '.join(wrong)}")
    else:
        say("OK: all results agree with f64" if report["right"] else "Not verified")
