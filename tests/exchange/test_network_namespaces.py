"""Two nodes of two ranks, with only virtual cables between them."""

import os
import subprocess
import time
from pathlib import Path
from unittest import mock

import pytest
from support import job
from support.chains import check_every_kind_of_trip
from support.namespaces import INTERFACE, SECOND_INTERFACE, two_hosts
from support.pool import Pool
from support.providers import require_provider
from support.trips import Trip, make_case, make_exchange

import ep
from ep.comm.listener import SILENCE_SECONDS

NODES = (0, 1, 1, 0)


@pytest.fixture(scope="module")
def hosts():
    with two_hosts(second_cable=True) as hosts:
        yield hosts


@pytest.fixture(scope="module")
def apart(hosts):
    environment = dict.fromkeys(("EP_TEST_NODES", "EP_RANKS_PER_NODE", "EP_INTERFACE"), "")
    environment["GLOO_SOCKET_IFNAME"] = INTERFACE
    pool = Pool(len(NODES), "cpu", environment, wrappers=[hosts[node].enter for node in NODES])
    yield pool
    pool.close()


def shared_files():
    lines = [line.split() for line in Path("/proc/self/maps").read_text().splitlines()]
    return {(line[3], line[4]) for line in lines if line[1].startswith("rw") and "s" in line[1]}


def bytes_sent(interface=INTERFACE):
    lines = Path("/proc/self/net/dev").read_text().splitlines()
    return next(int(line.split(":")[1].split()[8]) for line in lines if interface in line)


def exchange_rows(group):
    assert group._nodes == NODES
    assert group._network.interface == INTERFACE
    assert group._ranks_on_device == group.size  # it is still one machine
    exchange = make_exchange(group, hidden=1024, max_tokens=200)
    before = bytes_sent()
    job.barrier()
    check_every_kind_of_trip(exchange, make_case(exchange, [200, 0, 31, 150]))

    rows = job.gather(sum(exchange.traffic("network")))
    neighbours = [node == NODES[group.rank] for node in NODES]
    own_rows = sum(count for count, near in zip(rows, neighbours, strict=True) if near)
    assert bytes_sent() - before > own_rows * 2 * exchange.hidden > 0
    assert [bool(files & shared_files()) for files in job.gather(shared_files())] == neighbours


def test_rows_cross_the_cable_and_no_memory_is_shared(apart):
    apart.run(len(NODES), exchange_rows)


def stripe_rows(group, provider):
    cables = (INTERFACE, SECOND_INTERFACE)
    with mock.patch.dict(os.environ, EP_INTERFACE=",".join(cables), FI_PROVIDER=provider):
        group = ep.Group(job.subgroups[group.size], "cpu")
    exchange = make_exchange(group, hidden=4096)
    before = [bytes_sent(cable) for cable in cables]
    job.barrier()
    Trip(exchange, make_case(exchange, 300)).run()
    rows = job.gather(sum(exchange.traffic("network")))
    own = sum(count for count, node in zip(rows, NODES, strict=True) if node == NODES[group.rank])
    for cable, earlier in zip(cables, before, strict=True):
        assert bytes_sent(cable) - earlier > 0.45 * own * 2 * exchange.hidden > 1e6


@pytest.mark.parametrize("provider", ["tcp", "tcp;ofi_rxm"])
def test_two_cables_each_carry_half_the_rows(apart, provider):
    require_provider(provider)
    apart.run(len(NODES), stripe_rows, provider)


def choose_the_loopback_interface(group):
    with (
        mock.patch.dict(os.environ, EP_INTERFACE="lo"),
        pytest.raises(ep.Error, match=r"on ranks 1, 2: cannot reach rank 0 at .* EP_INTERFACE"),
    ):
        ep.Group(job.subgroups[group.size], "cpu")


def test_an_interface_that_does_not_join_the_nodes(apart):
    apart.run(len(NODES), choose_the_loopback_interface)


def lose_the_cable(group):
    timeout = 10 * SILENCE_SECONDS
    exchange = make_exchange(group, hidden=1024, timeout=timeout)
    trip = Trip(exchange, make_case(exchange, 200))
    trip.run()
    if group.rank == 0:  # in the midst of the calls
        command = f"sleep 0.3; PATH=$PATH:/usr/sbin:/sbin ip link set {INTERFACE} down"
        job.cleanup.enter_context(subprocess.Popen(["sh", "-c", command]))
    deadline = time.monotonic() + timeout
    with pytest.raises(ep.PeerError, match="exited, closed or gave up") as caught:
        while time.monotonic() < deadline:
            trip.check_result(trip.combine(trip.dispatch()))
    exchange.close()
    assert "cannot be reached" in str(caught.value)
    assert all(NODES[rank] != NODES[group.rank] for rank in caught.value.ranks)

    # Neither half can know that the other is gone, and only one may go on.
    if NODES[group.rank] == NODES[0]:
        group = group.shrink(timeout)
        assert group.old_ranks == (0, 3)
        exchange = make_exchange(group)
        Trip(exchange, make_case(exchange)).run()
    else:
        with pytest.raises(ep.Error, match=r"^ranks 1, 2 cannot reach ranks 0, 3, which may be"):
            group.shrink(timeout)


def test_a_cut_cable_is_a_peer_error_and_one_side_goes_on(apart):
    apart.run(len(NODES), lose_the_cable)
