"""The commands on nodes that are cut from this machine, and on hosts that share only a link."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support.environment import cpu_only
from support.namespaces import two_hosts

ROOT = Path(__file__).parents[2]
ROW_BYTES = 2048


@pytest.fixture
def routing(tmp_path):
    """Every token names the first expert and the last two."""
    path = tmp_path / "routing.npz"
    np.savez(path, topk_idx=np.array([[0, 30, 31, *[-1] * 5]]))
    return path


def test_run_counts_the_bytes_in_and_between_nodes(command, monkeypatch, routing):
    monkeypatch.setenv("EP_RANKS_PER_NODE", "2")
    report, shown, _ = command("run", "--ranks", 3, "--tokens", 2, "--routing", routing)
    assert report["right"]
    assert (report["machine"]["nodes"], report["machine"]["machines"]) == (2, 1)
    assert [load["node"] for load in report["load"]] == [0, 0, 1]
    assert [load["bytes_sent"] / ROW_BYTES for load in report["load"]] == [0, 2, 0]
    assert [load["bytes_sent_between_nodes"] / ROW_BYTES for load in report["load"]] == [2, 2, 2]
    assert "MB to other nodes" in shown


def test_bench_between_nodes(command, monkeypatch, routing):
    monkeypatch.setenv("EP_RANKS_PER_NODE", "1")
    arguments = ("--model", "granite-1b", "--tokens", 4, "--ranks", 2, "--routing", routing)
    report, shown, _ = command("bench", *arguments, "--only", "expert", "torch")
    assert report["right"]
    assert not any(row["bytes_across_ranks"] for row in report["measurements"])
    ours, theirs = (row for row in report["measurements"] if row["call"] == "round trip")
    assert ours["bytes_between_nodes"] / ROW_BYTES == 2 * (4 + 4)
    assert theirs["bytes_between_nodes"] / ROW_BYTES == 2 * (8 + 4)
    speed = theirs["microseconds"] / ours["microseconds"]
    assert report["round_trip"]["speed_over_all_to_all"] == pytest.approx(speed)
    assert "2 nodes of one machine" in shown


@cpu_only
def test_scale_under_torchrun_on_two_hosts(tmp_path, routing):
    """Neither loopback nor a temporary folder joins them."""
    path, log = tmp_path / "report.json", tmp_path / "log"
    command = ["-m", "ep", "scale", "--model", "granite-1b", "--tokens", "4", "--only", "weak"]
    command += ["--device", "cpu", "--routing", routing, "--json", path]
    settings = os.environ | {"PYTHON": sys.executable, "OMP_NUM_THREADS": "1"}
    settings.pop("GLOO_SOCKET_IFNAME", None)
    with two_hosts() as hosts, log.open("a") as output:
        agents = []
        try:
            for node, host in enumerate(hosts):
                script = [ROOT / "launch/torchrun-nodes.sh", "10.77.0.1", "2", str(node), "1"]
                own = settings | {"TMPDIR": "/dev/shm"}  # each host has its own
                agents.append(
                    subprocess.Popen(
                        [*host.enter, *script, *command], env=own, stdout=output, stderr=output
                    )
                )
            statuses = [agent.wait(300) for agent in agents]
        finally:
            for agent in agents:
                agent.terminate()
                agent.wait(60)
    assert statuses == [0, 0], log.read_text()
    report = json.loads(path.read_text())
    assert report["right"]
    assert [(row["nodes"], row["ranks"]) for row in report["measurements"]] == [(1, 1), (2, 2)]
    assert report["measurements"][1]["ep"]["bytes"]["combine"]["between_nodes"] == 8 * ROW_BYTES
    assert "not mpirun's" in report["skipped"]["MPI_Alltoallv"]
