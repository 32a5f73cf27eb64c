"""The self-test's check of every pair of ranks, on two hosts that share only two cables."""

import json
import os
import sys
from pathlib import Path

import pytest
from support.environment import cpu_only
from support.namespaces import INTERFACE, SECOND_INTERFACE, torchrun_on, two_hosts

import ep
from ep.cli.main import main
from ep.testing.self_test import pairs
from ep.testing.self_test.cases import CASES, PAIRS

BOTH = {"EP_INTERFACE": f"{INTERFACE},{SECOND_INTERFACE}"}


@pytest.fixture
def hosts():
    with two_hosts(second_cable=True) as hosts:
        yield hosts


@pytest.fixture
def self_test(hosts, tmp_path):
    def run(ranks=1, settings=(BOTH, BOTH)):
        path, tests = tmp_path / "report.json", {"PYTHONPATH": str(Path(__file__).parents[1])}
        command = [__file__, "doctor", "--self-test", "--device", "cpu", "--json", path]
        statuses, said = torchrun_on(hosts, command, ranks, [own | tests for own in settings])
        report = json.loads(path.read_text())
        assert (statuses == [0, 0]) == report["right"], said
        assert "10.77." not in path.read_text()
        return report, said

    return run


@cpu_only
def test_each_direct_path_is_named_and_timed(self_test):
    report, said = self_test(ranks=2)
    assert report["right"] and "12 pairs, over tcp; between nodes" in said
    paths = report["self_test"][0]["figures"]["paths"]
    cables = "tcp from link0,link1 to link0,link1"
    assert {(each["from"], each["to"]): each["path"] for each in paths} == {
        **dict.fromkeys([(0, 1), (1, 0), (2, 3), (3, 2)], "shared memory"),
        **dict.fromkeys([(0, 2), (2, 0), (1, 3), (3, 1)], cables),
    }
    assert all(each["GB/s"] > 0 for each in paths)
    assert [node["settings"]["EP_INTERFACE"] for node in report["nodes"]] == 2 * ["link0,link1"]


@cpu_only
def test_a_second_cable_that_leads_nowhere_is_named(hosts, self_test):
    hosts[0].ip("route add unreachable 10.77.1.2/32")
    report, said = self_test()
    first, later = report["self_test"]
    assert (first["status"], later["status"]) == ("ERROR", "NOT RUN")
    assert "on link1: No route to host" in "".join(first["notes"])
    assert "FAILED" in said


@cpu_only
def test_damaged_rows_name_their_pair(self_test):
    report, _ = self_test(settings=({}, {"DAMAGE": "1"}))
    first = report["self_test"][0]
    assert first["status"] == "WRONG"
    assert "what rank 0 dispatched to rank 1 differs in 1 of" in first["notes"][0]


@cpu_only
def test_ranks_that_cannot_join_still_leave_a_report(self_test):
    report, said = self_test(settings=({}, {"EP_INTERFACE": "nowhere0"}))
    assert "failed on rank 1: EP_INTERFACE is 'nowhere0'" in report["set_up"][0]["notes"][0]
    assert report["between_nodes"].startswith("TCP on link0")
    assert "The report is" in said


def test_the_direct_paths_of_uneven_nodes():
    turns = list(pairs.direct_paths((0, 1, 1, 0, 1)))
    within = [(0, 3), (3, 0), (1, 2), (1, 4), (2, 1), (2, 4), (4, 1), (4, 2)]
    to_gateways = [(0, 1), (3, 2), (1, 0), (2, 3), (4, 0)]
    assert sorted(pair for turn in turns for pair in turn) == sorted(within + to_gateways)
    assert set(to_gateways) < set(turns[0])


def test_slow_paths_are_named_among_their_kind():
    rates = {(0, 1): 300.0, (1, 0): 290.0, (0, 2): 24.0, (2, 0): 23.0, (1, 3): 2.5, (3, 1): 3.0}
    assert list(pairs.summarize(rates, (0, 0, 1, 1))) == [
        "between nodes 2.5 to 24 GB/s",
        "SLOW: rank 1 to 3, 3 to 1",
        "within a node 290 to 300 GB/s",
    ]


def out_of_time():
    pairs.TIMING_SECONDS = 0


def test_paths_that_there_was_no_time_for_are_counted(command, monkeypatch):
    for module in ("ep.testing.self_test.runner", "ep.cli.commands.self_test"):
        monkeypatch.setattr(f"{module}.CASES", {PAIRS: CASES[PAIRS]})
    report, shown, _ = command("doctor", "--self-test", "--ranks", 3, patch=out_of_time)
    assert "6 pairs; there was time to measure 3 of 6 direct paths" in shown
    assert [each["GB/s"] for each in report["self_test"][0]["figures"]["paths"]].count(None) == 3


def damage_dispatches():
    dispatch = ep.Exchange.dispatch

    def damaged(self, *arguments, **options):
        batch = dispatch(self, *arguments, **options)
        batch.x[:1, :1] += 1
        return batch

    ep.Exchange.dispatch = damaged


if __name__ == "__main__":
    for name in set(CASES) - {PAIRS, "idle ranks"}:
        del CASES[name]
    if "DAMAGE" in os.environ:
        damage_dispatches()
    sys.exit(main())
