"""Show what is built and which devices and peers are seen, and run a self-test."""

import argparse
import functools
import importlib.metadata
import platform
import shutil
from pathlib import Path
from typing import Any

import torch

import ep
from ep import backends, fabric
from ep.cli import machine, output
from ep.cli.models import Model
from ep.cli.options import add_rank_arguments
from ep.cli.ranks import choose_device, default_ranks, gather, run_on_ranks
from ep.cli.workload import TOLERANCE, Workload, relative_error
from ep.exchange.switch import switch_table
from ep.launchers import find_launcher

# One shape of the switch table, one outside it, and one whose rows are not whole vectors.
_SELF_TESTS = (
    (Model(2048, 64, 16, 4), torch.bfloat16),
    (Model(200, 48, 10, 3), torch.float16),
    (Model(67, 33, 7, 2), torch.float32),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_rank_arguments(parser, "one for each of several GPUs, else 2")


def start(options: argparse.Namespace) -> int:
    device = choose_device(options)
    try:
        backends.load_backend(backends.platform_of(torch.device(device)))
    except ep.Error:
        _show({"software": _software(torch.device("cpu")), "libraries": _libraries()}, options.json)
        raise
    job = functools.partial(_examine, options.json)
    return run_on_ranks(job, device, options.ranks, default_ranks(device, 2))


def _software(device: torch.device) -> dict[str, str]:
    try:
        mpi4py = importlib.metadata.version("mpi4py")
    except importlib.metadata.PackageNotFoundError:
        mpi4py = "not installed (needed under mpirun)"
    return {
        "ep": ep.__version__,
        "torch": str(torch.__version__),
        "python": platform.python_version(),
        "mpi4py": mpi4py,
        "mpirun": shutil.which("mpirun") or "not on PATH",
        "launcher": find_launcher() or "none",
        "between nodes": _network(device),
    }


def _network(device: torch.device) -> str:
    """What this rank would use to reach other machines."""
    try:
        return fabric.choose_network(device, loopback=False).description
    except ep.Error as error:
        return str(error)


def _libraries() -> dict[str, str]:
    def status(name: str) -> str:
        try:
            if name.endswith("_lt"):
                backends.load_gemm_engine(name.removesuffix("_lt"))
                return "built"
            if name == "cuda_wgmma":
                backends.load_wgmma_engine()
                return "built"
            architectures = backends.load_backend(name).architectures()
            return f"built ({architectures}), {len(switch_table(name))} kernel sets"
        except ep.Error as error:
            return str(error)

    return {name: status(name) for name in backends.LIBRARIES}


def _describe_rank(group: ep.Group) -> dict[str, str]:
    device, peers = group.device, "shared memory"
    if device.type == "cuda":
        others = (index for index in range(torch.cuda.device_count()) if index != device.index)
        reachable = [i for i in others if torch.cuda.can_device_access_peer(device.index, i)]
        backend = backends.load_backend(backends.platform_of(device))
        peers = f"access to GPUs {reachable}" if reachable else "access to no other GPU"
        if group._ranks_on_device > 1:
            together = backend.overlaps_processes(device.index)
            peers += "; shared, kernels overlap" if together else "; shared, taking turns (no MPS)"
    if (network := group._network) is not None:
        peers += f"; other nodes by {network.provider} on {network.interface}"
    place = {"rank": str(group.rank), "node": str(group._nodes[group.rank])}
    return place | {"device": str(device), "name": machine.device_name(device), "peers": peers}


def _self_test(group: ep.Group, model: Model, dtype: torch.dtype) -> dict[str, Any]:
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
    ranks = gather(_describe_rank(group))
    tests = [_self_test(group, model, dtype) for model, dtype in _SELF_TESTS]
    if group.rank == 0:
        report = {"software": _software(group.device), "libraries": _libraries(), "ranks": ranks}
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
