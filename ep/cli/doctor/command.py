"""Show what is built and which devices and peers are seen, and test that they work."""

import argparse
import functools
import time
from pathlib import Path
from typing import Any

import torch

import ep
from ep._base import backends
from ep.cli import output
from ep.cli.doctor import facts, self_test
from ep.cli.models import Model
from ep.cli.options import add_rank_arguments
from ep.cli.ranks import choose_device, default_ranks, gather, run_on_ranks
from ep.cli.workload import TOLERANCE, Workload, relative_error

# One shape of the switch table, one outside it, and one whose rows are not whole vectors.
_LAYERS = (
    (Model(2048, 64, 16, 4), torch.bfloat16),
    (Model(200, 48, 10, 3), torch.float16),
    (Model(67, 33, 7, 2), torch.float32),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_rank_arguments(parser, "one for each of several GPUs, else 2")
    parser.add_argument(
        "--self-test",
        action="store_true",
        help="run all the correctness cases and a short benchmark, and write a report for a bug"
        " (to --json, or else to a new file in this folder)",
    )


def start(options: argparse.Namespace) -> int:
    device = choose_device(options)
    if options.self_test:
        path = options.json or Path(time.strftime("ep-self-test-%Y%m%d-%H%M%S.json"))
        return self_test.run(device, options.ranks, default_ranks(device, 2), path)
    try:
        backends.load_backend(backends.platform_of(torch.device(device)))
    except ep.Error:
        _show(
            {"software": _software(torch.device("cpu")), "libraries": facts.libraries()},
            options.json,
        )
        raise
    job = functools.partial(_examine, options.json)
    return run_on_ranks(job, device, options.ranks, default_ranks(device, 2))


def _software(device: torch.device) -> dict[str, str]:
    return facts.software() | {"between nodes": facts.network(device)}


def _try_layer(group: ep.Group, model: Model, dtype: torch.dtype) -> dict[str, Any]:
    workload = Workload("self-test", model, 100, dtype, "uniform", None)
    name = f"a layer of hidden {model.hidden}, {workload.summary()['dtype']}"
    try:
        with workload.exchange(group) as exchange:
            inputs = workload.inputs(group)
            error = relative_error(workload.experts(exchange)(*inputs), workload.reference(inputs))
    except ep.Error as failure:
        return {"test": name, "right": False, "detail": str(failure)}
    error = max(gather(error))
    return {"test": name, "right": error <= TOLERANCE[dtype], "detail": f"error {error:.0e}"}


def _examine(json_path: Path | None, group: ep.Group) -> bool:
    ranks = gather(facts.rank(group))
    tests = [_try_layer(group, model, dtype) for model, dtype in _LAYERS]
    if group.rank == 0:
        report = {
            "software": _software(group.device),
            "libraries": facts.libraries(),
            "ranks": ranks,
        }
        _show({**report, "self_test": tests}, json_path)
    return all(test["right"] for test in tests)


def _show(report: dict[str, Any], json_path: Path | None) -> None:
    console = output.console()
    console.print(output.table(("software", ""), report["software"].items(), text_columns=2))
    console.print(output.table(("library", ""), report["libraries"].items(), text_columns=2))
    if "ranks" in report:
        ranks = [list(rank.values()) for rank in report["ranks"]]
        console.print(output.table(list(report["ranks"][0]), ranks, text_columns=5))
        tests = [
            (t["test"], "OK" if t["right"] else "FAILED", t["detail"]) for t in report["self_test"]
        ]
        console.print(output.table(("self-test", "", ""), tests, text_columns=3))
    output.write_json(json_path, report)
