"""`ep scale`, run as a user runs it."""

import ctypes.util
import importlib.util
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support.environment import ON_GPU

import ep

SMALL = ("scale", "--model", "granite-1b", "--hidden", 64, "--tokens", 8)
ONE_NODE = ("--nodes", 1, "--only", "weak")
ROW_BYTES = 128

needs_mpi = pytest.mark.skipif(
    importlib.util.find_spec("mpi4py") is None, reason="needs mpi4py (pip install mpi4py mpich)"
)


def by_place(rows):
    return {(row["scaling"], row["nodes"], row["ranks"]): row for row in rows}


def rows_of(by_link):
    return [size / ROW_BYTES for size in by_link.values()]


def patch_the_ranks(tmp_path, monkeypatch, text=""):
    """Those of mpirun: Python runs this file at the start of every process."""
    (tmp_path / "sitecustomize.py").write_text(f"import in_ranks\nin_ranks.hasten()\n{text}")
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{Path(__file__).parent}", prepend=":")


@needs_mpi
def test_scaling_over_ranks_and_nodes_beside_mpi(command, tmp_path, monkeypatch):
    """Every token names the first expert, and the last two: those of the first and last ranks."""
    patch_the_ranks(tmp_path, monkeypatch)
    routing, chart = tmp_path / "[bold]$routing$.npz", tmp_path / "chart.svg"
    weights = np.full((1, 8), 0.3)  # so that the sums must round, and an error of 0 is suspect
    np.savez(routing, topk_idx=np.array([[0, 30, 31, *[-1] * 5]]), topk_weights=weights)
    speeds = ("--memory-speed", 1000, "--network-speed", "8Gb/s", "--node-size", 16)
    report, shown, _ = command(
        *SMALL, "--ranks", 2, 4, "--routing", routing, "--plot", chart, *speeds
    )
    assert report["right"]
    assert report["all_to_all"]["name"] == "MPI_Alltoallv"
    assert report["all_to_all"]["through_host"] == ("through host memory" in shown)
    measured = by_place(report["measurements"])
    assert list(measured) == [(s, n, r) for s in ("weak", "strong") for n in (1, 2) for r in (2, 4)]
    assert [row["tokens_per_rank"] for row in measured.values()] == [8] * 4 + [4, 2] * 2
    assert measured["weak", 1, 2]["efficiency"] == measured["strong", 1, 2]["efficiency"] == 1
    for row in measured.values():
        for side in (row["ep"], row["all_to_all"]):
            assert min(side["dispatch_microseconds"], side["combine_microseconds"]) > 0
            assert 0 < side["error"] < 1e-2
    # On two nodes, half of the tokens land on the other node's wrong rank, and go on from there.
    counts = {(1, 2): [32, 16, 0], (1, 4): [48, 48, 0], (2, 2): [48, 0, 16], (2, 4): [64, 32, 32]}
    for shape, expected in counts.items():
        counted = measured["weak", *shape]["ep"]["bytes"]
        assert rows_of(counted["dispatch"]) == rows_of(counted["combine"]) == expected
    assert rows_of(measured["weak", 2, 4]["all_to_all"]["bytes_from_routing"])[2] == 48

    projection = report["projection"]
    assert (projection["measured"], projection["assumed_speeds"]) == (False, ["node"])
    assert all(row["projected"] for row in projection["bounds"])
    largest = by_place(projection["bounds"])["weak", 10, 160]
    # Ranks 0, 30 and 31 hold the experts. Each rank of their nodes is the gateway of 9 others.
    assert rows_of(largest["bytes"])[2] == 2 * 144 * 8
    assert largest["microseconds_by_link"] == pytest.approx(
        {
            "memory": (8 + 160 * 8) * ROW_BYTES / 1e6,
            "node": 150 * 8 * ROW_BYTES / 450e3,
            "network": 9 * 8 * ROW_BYTES / 1e3,
        }
    )
    assert largest["bound_by"] == "network"
    assert largest["all_to_all_bound_microseconds"] == pytest.approx(144 * 8 * ROW_BYTES / 1e3)
    assert shown.count("PROJECTION, NOT MEASURED") == shown.count(routing.name) == 1
    assert "MPI does not know" in shown
    assert chart.read_text().count("PROJECTION, not measured") == 2


def system_open_mpi():
    mpirun, library = shutil.which("mpirun.openmpi"), ctypes.util.find_library("mpi")
    if not (mpirun and library and library.startswith("libmpi.so.4")):
        pytest.skip("needs the system's Open MPI")
    assert "Open" in subprocess.check_output([mpirun, "--version"], text=True)
    return {"MPIRUN": mpirun, "MPI4PY_LIBMPI": library}


@needs_mpi
def test_static_calls_with_a_node_limit_under_open_mpi(command, monkeypatch):
    for name, value in system_open_mpi().items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("EP_RANKS_PER_NODE", "1")
    arguments = ("--ranks", 3, "--only", "weak", "--static", "--max-nodes", 1)
    report, shown, _ = command(*SMALL, *arguments)
    assert report["right"]
    assert report["all_to_all"]["library"].startswith("Open MPI")
    assert list(by_place(report["measurements"])) == [("weak", n, n) for n in (1, 2, 3)]
    assert 0 < rows_of(report["measurements"][-1]["ep"]["bytes"]["dispatch"])[2] <= 3 * 8
    assert 0 < rows_of(report["projection"]["bounds"][-1]["bytes"])[2] <= 160 * 8
    assert "\x1b" not in shown


def test_without_mpi4py_it_compares_with_torch_and_says_so(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    report, shown, _ = command(*SMALL, "--ranks", 2, "--nodes", 1, "--only", "strong")
    assert report["right"]
    assert report["all_to_all"]["name"].startswith("torch")
    assert "MPI_Alltoallv, because mpi4py is not installed (pip install" in shown
    assert [row["tokens_per_rank"] for row in report["measurements"]] == [8, 4]


def a_wrong_count():
    right = ep.Exchange.traffic
    ep.Exchange.traffic = lambda self, over: right(self, over)._replace(combined=0)


def a_wrong_sum():
    right = ep.Exchange.combine
    ep.Exchange.combine = lambda *given, weights: right(*given, weights=None)


@pytest.mark.parametrize("fault", [a_wrong_count, a_wrong_sum])
def test_a_wrong_result_fails_the_command(command, monkeypatch, fault):
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    shown = command(*SMALL, "--ranks", 2, *ONE_NODE, patch=fault, status=1).out
    assert "WRONG" in shown
    assert ("but the routing implies" in shown) == (fault is a_wrong_count)


@needs_mpi
def test_so_do_wrong_rows_from_mpi(command, tmp_path, monkeypatch):
    text = (
        "import ep.bench.all_to_all as theirs\n"
        "right = theirs.through_mpi\n"
        "theirs.through_mpi = lambda *given: right(*given) * given[2].dim()\n"
    )
    patch_the_ranks(tmp_path, monkeypatch, text)
    assert "WRONG" in command(*SMALL, "--ranks", 1, *ONE_NODE, status=1).out


@needs_mpi
@pytest.mark.skipif(ON_GPU, reason="ends ranks whose kernels may be running")
def test_an_error_on_one_rank_ends_them_all(command, tmp_path, monkeypatch):
    text = (
        "import ep, ep.bench.all_to_all as theirs\n"
        "right = theirs.HandWritten.combine\n"
        "def combine(self, variant):\n"
        "    if self._bench.group.rank == 1:\n"
        "        raise ep.Error('no memory on this rank')\n"
        "    return right(self, variant)\n"
        "theirs.HandWritten.combine = combine\n"
    )
    patch_the_ranks(tmp_path, monkeypatch, text)
    errors = command(*SMALL, "--ranks", 2, *ONE_NODE, status=2).err
    assert "ep: error: no memory on this rank" in errors
