"""Verify, time and tune the experts' matrix products."""

import argparse
import contextlib
import functools
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

import ep
from ep.cli import machine, output
from ep.cli.gemm import arguments, report, sparse
from ep.cli.gemm.measure import Contest, Row
from ep.cli.gemm.model import Layer
from ep.cli.gemm.single import Single
from ep.cli.gemm.timing import Method
from ep.cli.ranks import EXIT_WRONG, choose_device, default_ranks, gather, run_on_ranks
from ep.comm import launchers
from ep.comm.devices import device_identity
from ep.gemm import plans
from ep.gemm.code_object import CodeObject
from ep.gemm.code_object_engine import CodeObjectEngine

add_arguments = arguments.add_arguments
_Step = Callable[[str], None]


def start(options: argparse.Namespace) -> int:
    arguments.require_consistent(options)
    device = choose_device(options)
    if options.sparse:
        sparse.require_library(torch.device(device))
    job = functools.partial(_job, options)
    # A model's ranks exchange nothing here, so one process can stand for them all.
    if launchers.find_launcher() is None and (options.model or options.ranks in (None, 1)):
        return 0 if job(ep.init(device)) else EXIT_WRONG
    return run_on_ranks(job, device, options.ranks, 1)


def _job(options: argparse.Namespace, group: ep.Group) -> bool:
    workload: Single | Layer
    if not options.model:
        workload = Single.from_options(options)
    elif launchers.find_launcher() is None:
        workload = Layer.from_options(options, options.ranks or default_ranks(group.device.type, 1))
    else:
        workload = Layer.from_options(options, group.size)
    path = arguments.plan_file(options)
    with _planning(options), output.progress(group) as step:
        contest = _contest(options, group.device)
        if options.tune and path is not None:
            plans.save_plans(path)  # an unusable file shows before the long work
        try:
            if isinstance(workload, Layer):
                rows = _run_layer(workload, contest, group, step)
            else:
                rows = _run_single(workload, contest, group, step)
        except torch.OutOfMemoryError as error:
            raise ep.Error(f"the GPU's memory ran out; choose smaller sizes. {error}") from error
        if options.tune and path is not None:
            plans.save_plans(path)
        tuned = sum(_gather(group, plans.statistics().tuned)) if options.tune else None

    for row in rows:
        row["teraflops"] = row["flops"] / row["microseconds"] / 1e6
        row["gigabytes_per_second"] = row["bytes"] / row["microseconds"] / 1e3
    results = {
        "workload": workload.summary(),
        "machine": _machine(group),
        "graph": options.graph and group.device.type == "cuda",
        "measurements": rows,
        "plan_file": None if path is None else str(path),
        "newly_tuned": tuned,
        "right": all(row["right"] for row in rows) if options.verify else None,
    }
    if group.rank == 0:
        report.show(results)
        output.write_json(options.json, results)
    return results["right"] is not False


@contextlib.contextmanager
def _planning(options: argparse.Namespace) -> Iterator[None]:
    """--plans stands in for EP_GEMM_PLANS, so each plan is saved as soon as it is found."""
    with contextlib.ExitStack() as stack:
        if options.plans is not None:
            stack.callback(_name_plan_file, os.environ.get("EP_GEMM_PLANS"))
            _name_plan_file(options.plans)
        if options.tune:
            stack.enter_context(plans.tuning())
        stack.enter_context(warnings.catch_warnings())
        warnings.showwarning = lambda message, *_, **__: print(message, file=sys.stderr)
        yield


def _name_plan_file(name: str | None) -> None:
    os.environ.pop("EP_GEMM_PLANS", None)
    if name is not None:
        os.environ["EP_GEMM_PLANS"] = name
    plans.clear()


def _contest(options: argparse.Namespace, device: torch.device) -> Contest:
    engines: list[str | None] = [
        plans.require_engine_name(name, "--engine") for name in dict.fromkeys(options.engine or ())
    ]
    if options.kernel:
        file, symbol = options.kernel
        given = {name: getattr(options, name) for name in ("grid", "block", "shared_bytes")}
        launch = {name: value for name, value in given.items() if value is not None}
        kernel = CodeObject(file, device).kernel(symbol)
        plans.register_engine(symbol, CodeObjectEngine(kernel, **launch))
        engines.append(symbol)
    if not engines and not options.sparse:
        engines.append(None)
    method = Method(options.warmup, options.repeats, options.graph)
    return Contest(engines, options.sparse, arguments.wishes(options), options.verify, method)


def _run_single(single: Single, contest: Contest, group: ep.Group, step: _Step) -> list[Row]:
    step("making the operands")
    product = single.make(group.device)
    _gather(group, None)
    return [_worst(each) for each in zip(*_gather(group, contest.run(product, step)), strict=True)]


def _worst(rows: tuple[Row, ...]) -> Row:
    slowest = max(rows, key=lambda row: row["microseconds"])
    if slowest["right"] is None:
        return slowest
    worst = {name: max(row[name] for row in rows) for name in ("error", "stray_writes")}
    return slowest | worst | {"right": all(row["right"] for row in rows)}


def _run_layer(layer: Layer, contest: Contest, group: ep.Group, step: _Step) -> list[Row]:
    """Devices of one kind share the calls. One rank works on each, or their times would mix."""
    layer.require_room(group.device)
    calls, device = layer.calls(), group.device
    devices = _gather(group, (device_identity(device), machine.device_name(device)))
    firsts = [rank for rank, own in enumerate(devices) if devices.index(own) == rank]
    alike = [rank for rank in firsts if devices[rank][1] == devices[group.rank][1]]
    own = calls[alike.index(group.rank) :: len(alike)] if group.rank in alike else []
    rows: list[Row] = []
    for turn in range(len(calls)):
        found: list[Row] = []
        for call in own[turn : turn + 1]:
            name = {"tokens": call.tokens, "pass": "training" if call.training else "inference"}
            announce = functools.partial(_announce, step, f"call {turn + 1} of {len(own)}")
            for product in layer.products(call, device):
                found += (name | row for row in contest.run(product, announce))
            del product  # before the next call's operands are made
        rows += (row for part in _gather(group, found) for row in part)
    return rows


def _announce(step: _Step, prefix: str, text: str) -> None:
    step(f"{prefix}: {text}")


def _machine(group: ep.Group) -> dict[str, Any]:
    return {
        "ranks": group.size,
        "device": group.device.type,
        "device_name": machine.device_name(group.device),
        "ep": ep.__version__,
        "torch": str(torch.__version__),
    }


def _gather(group: ep.Group, value: Any) -> list[Any]:
    return [value] if group.size == 1 else gather(value)
