"""The commands on nodes that are cut from this machine, and on hosts that share only a link."""

import json

import numpy as np
import pytest
from support.environment import cpu_only
from support.namespaces import torchrun_on, two_hosts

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
    path = tmp_path / "report.json"
    command = ["-m", "ep", "scale", "--model", "granite-1b", "--tokens", "4", "--only", "weak"]
    command += ["--device", "cpu", "--routing", routing, "--json", path]
    with two_hosts() as hosts:
        statuses, said = torchrun_on(hosts, command)
    assert statuses == [0, 0], said
    report = json.loads(path.read_text())
    assert report["right"]
    assert [(row["nodes"], row["ranks"]) for row in report["measurements"]] == [(1, 1), (2, 2)]
    assert report["measurements"][1]["ep"]["bytes"]["combine"]["between_nodes"] == 8 * ROW_BYTES
    assert "not mpirun's" in report["skipped"]["MPI_Alltoallv"]
