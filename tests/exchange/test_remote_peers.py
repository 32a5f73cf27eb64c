"""Peers on other nodes that are late, gone or in another call. As a program, this is a rank."""

import os
import socket
import subprocess
import sys
import time
from unittest import mock

import pytest
import test_construction
import test_lifetime
import test_peer_errors
import torch
from support import job
from support.pool import nodes_pool
from support.trips import Trip, check_both_layouts, make_case, make_exchange

import ep
from ep.comm import fabric
from ep.comm.listener import SILENCE_SECONDS


@pytest.fixture(scope="module")
def nodes():
    """Ranks 1 and 2 are on one node, and 0 and 3 on the other."""
    with nodes_pool("0,1,1,0") as pool:
        yield pool


def test_a_busy_remote_peer_is_not_taken_for_lost(nodes):
    nodes.run(4, test_peer_errors.wait_for_a_late_peer, SILENCE_SECONDS + 2)


def test_nodes_that_disagree_all_raise(nodes):
    nodes.run(4, test_construction.test_ranks_that_disagree_all_raise)


def test_ctrl_c_ends_a_wait_for_another_node(nodes):
    nodes.run(2, test_peer_errors.test_ctrl_c_ends_a_wait, 2)


@pytest.mark.parametrize("phase", ["dispatch", "combine"])
def test_a_remote_peer_later_than_the_timeout(nodes, phase):
    nodes.run(2, test_peer_errors.test_a_peer_later_than_the_timeout, phase)


@pytest.mark.parametrize("phase", ["dispatch", "combine"])
def test_a_static_call_whose_remote_peer_has_left(nodes, phase):
    nodes.run(3, test_peer_errors.test_a_static_call_whose_peer_has_left_gives_no_result, phase)


@pytest.mark.parametrize(("mistake", "text"), [("call", "dispatch"), ("route", r"route \d+")])
def test_a_remote_peer_in_another_call(nodes, mistake, text):
    nodes.run(3, test_peer_errors.test_a_peer_in_another_call, mistake, text)


@pytest.mark.parametrize("phase", ["set-up", "dispatch", "combine"])
def test_a_remote_peer_that_has_died(nodes, phase):
    nodes.run(4, test_peer_errors.lose_the_last_rank, phase)


@pytest.mark.parametrize("ending", ["close", "drop"])
def test_cycles_leave_nothing_behind(nodes, ending):
    nodes.run(3, test_lifetime.run_cycles, ending, 8)


def close_straight_after_the_last_call(group):
    for number in range(8):
        exchange = make_exchange(group, hidden=2048, max_tokens=200)
        trip = Trip(exchange, make_case(exchange, [0, 200, 0, 0]), static=number % 2 == 0)
        result = trip.combine(trip.dispatch())
        exchange.close()
        trip.check_result(result)


def test_closing_does_not_cut_off_the_last_rows(nodes):
    nodes.run(4, close_straight_after_the_last_call)


def fail_to_start_a_proxy(group, step):
    broken = mock.patch.object(fabric.Proxy, step, side_effect=ep.Error("no room"))
    with pytest.raises(ep.Error, match=r"^making the exchange failed on rank 2: no room$"):
        if group.rank == 2:
            with broken:
                make_exchange(group)
        make_exchange(group)
    job.barrier()
    exchange = make_exchange(group)
    check_both_layouts(exchange, make_case(exchange))


@pytest.mark.parametrize("step", ["__init__", "connect"])
def test_a_proxy_that_fails_on_one_rank_raises_on_all(nodes, step):
    nodes.run(4, fail_to_start_a_proxy, step)


def test_ranks_that_fork_and_then_exit_without_closing():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = str(server.getsockname()[1])
    common = os.environ | {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    common |= {"EP_RANKS_PER_NODE": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    ranks = [
        subprocess.Popen(
            [sys.executable, __file__],
            env=common | {"RANK": rank, "OMP_NUM_THREADS": "1"},
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in "01"
    ]
    try:
        errors = [rank.communicate(timeout=180)[1] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [0, 0], errors
    assert "Traceback" not in "".join(errors), errors
    line = f"ep: {fabric.choose_network(torch.device('cpu'), loopback=True).description}\n"
    assert [text.count(line) for text in errors] == [1, 0], errors


def main():
    """Rank 0 only serves its expert, and is gone while rank 1 still waits for the rows."""
    ep.init("cpu")
    group = ep.init("cpu")
    exchange = ep.Exchange(group, num_experts=2, hidden=4096, top_k=1, timeout=60)
    if (child := os.fork()) == 0:
        sys.exit()
    assert os.waitpid(child, 0)[1] == 0
    x = torch.randn(4000 * group.rank, 4096).bfloat16()
    with torch.no_grad():
        batch = exchange.dispatch(x, torch.zeros(len(x), 1, dtype=torch.int32))
        time.sleep(0.2 * group.rank)
        assert torch.equal(exchange.combine(batch.x, batch.route, weights=None), x)
    return exchange


if __name__ == "__main__":
    still_open = main()
