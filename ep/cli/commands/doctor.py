"""Show what is built and which devices and peers are seen, and test that they work."""

import argparse
import time
from collections.abc import Iterator
from pathlib import Path

import torch

import ep
from ep._base import backends
from ep.bench.bench import Report, Step
from ep.cli import options as common
from ep.cli.commands import self_test
from ep.cli.output import say, table, write_json
from ep.testing import facts
from ep.testing.gloo import gather
from ep.testing.launch import EXIT_ERROR, run_on_ranks
from ep.testing.layers import relative_error
from ep.testing.models import Model
from ep.testing.workload import Workload

# One shape of the switch table, one outside it, and one whose rows are not whole vectors.
_LAYERS = (
    Workload(Model(2048, 64, 16, 4), 100, torch.bfloat16),
    Workload(Model(200, 48, 10, 3), 100, torch.float16),
    Workload(Model(67, 33, 7, 2), 100, torch.float32),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_common(parser, "one for each of several GPUs, else 2")
    parser.add_argument(
        "--self-test",
        action="store_true",
        help="run all the correctness cases and a short benchmark, and write a report for a bug"
        " (to --json, or else to a new file in this folder)",
    )


def start(options: argparse.Namespace) -> int:
    default = common.default_ranks(device := common.device_of(options), 2)
    if options.self_test:
        path = options.json or Path(time.strftime("ep-self-test-%Y%m%d-%H%M%S.json"))
        return self_test.run(device, options.ranks, default, path)
    try:
        if device == "cuda" and not facts.vendors():
            raise ep.Error("--device is cuda, but this machine has no GPU")
        backends.load_backend(backends.platform_of(torch.device(device)))
    except ep.Error as error:
        _show(report := _installed(torch.device("cpu")) | {"verdict": [f"FAILED: {error}"]})
        write_json(options.json, report)
        return EXIT_ERROR
    return run_on_ranks(common.job(options, _examine, _show), device, options.ranks, default)


def _installed(device: torch.device) -> Report:
    software = facts.software() | {"between nodes": facts.network(device)}
    return {"software": software, "libraries": facts.libraries()}


def _try_layer(group: ep.Group, workload: Workload) -> Report:
    name = "a layer of hidden {hidden}, {dtype}".format_map(workload.summary())
    try:
        with workload.exchange(group) as exchange:
            inputs = workload.inputs(group)
            own = relative_error(workload.experts(exchange)(*inputs), workload.reference(*inputs))
    except ep.Error as failure:
        return {"test": name, "right": False, "detail": str(failure)}
    error = max(gather(own))
    return {"test": name, "right": error <= workload.tolerance, "detail": f"error {error:.0e}"}


def _examine(group: ep.Group, step: Step) -> Report:
    ranks, tests = gather(facts.rank(group)), [_try_layer(group, layer) for layer in _LAYERS]
    report = {"ranks": ranks, "self_test": tests, "right": all(test["right"] for test in tests)}
    if group.rank == 0:
        report = _installed(group.device) | report
        report["verdict"] = list(_verdict(report, group))
    return report


def _verdict(report: Report, group: ep.Group) -> Iterator[str]:
    """What limits this machine, and last whether ep works."""
    if group.device.type == "cpu" and facts.vendors() and not torch.cuda.device_count():
        yield f"torch cannot use this machine's {facts.vendors()[0]} GPUs; check its build."
    if any("no MPS" in rank["peers"] for rank in report["ranks"]):
        yield "Ranks that share a GPU take turns, which is slow; start MPS."
    place = "the CPU" if group.device.type == "cpu" else report["ranks"][0]["name"]
    ranks = f"{group.size} rank{'s' * (group.size > 1)} on {place}"
    remedy = "`ep doctor --self-test` writes a report for a bug"
    yield f"OK: ep works with {ranks}." if report["right"] else f"FAILED with {ranks}; {remedy}."


def _show(report: Report) -> None:
    for header, key in (("software", "software"), ("library", "libraries")):
        say(table(report[key], {header: str, "": report[key].get}, 2))
    if "ranks" in report:
        say(table(report["ranks"], {key: f"{{{key}}}" for key in report["ranks"][0]}, 5))
        result = {"result": lambda test: "OK" if test["right"] else "FAILED"}
        say(table(report["self_test"], {"test": "{test}", **result, "": "{detail}"}, 3))
    say(*report["verdict"])
