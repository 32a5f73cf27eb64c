"""Which ranks form a node, and groups that span several."""

import os
import re
from unittest import mock

import pytest
from support import job, topology
from support.pool import on_ranks
from support.trips import check_both_layouts, make_case, make_exchange

import ep
from ep.comm import fabric, nodes


def new_group(group, **environment):
    with (
        mock.patch.dict(os.environ, environment),
        mock.patch.object(nodes, "number_nodes", topology.number_nodes),
    ):
        return ep.Group(job.subgroups[group.size], group.device)


@pytest.mark.parametrize(
    ("machines", "ranks_per_node", "expected"),
    [
        ("aaaa", None, "0000"),
        ("aaaa", 9, "0000"),
        ("aaaaa", 2, "00112"),
        ("babba", None, "01001"),
        ("abababa", 2, "0101232"),
    ],
)
def test_nodes_are_numbered_by_their_first_ranks(machines, ranks_per_node, expected):
    # The first network namespace has the same number on every machine.
    places = [nodes.Place(machine, "net:[1]", ranks_per_node) for machine in machines]
    assert "".join(map(str, nodes.number_nodes(places))) == expected
    assert nodes.share_a_namespace(places) == (len(set(machines)) == 1)


@on_ranks(5)
def test_a_machine_is_cut_into_nodes_that_still_share_its_device(group):
    cut = new_group(group, EP_RANKS_PER_NODE="2")
    assert cut._nodes == (0, 0, 1, 1, 2)
    assert cut._ranks_on_device == group._ranks_on_device
    exchange = make_exchange(cut)
    check_both_layouts(exchange, make_case(exchange))
    assert sum(exchange.traffic("network")) > 0
    with pytest.raises(ep.InputError, match="over is 'nic'; it must be 'all', 'node' or"):
        exchange.traffic("nic")


@on_ranks(3)
def test_the_processors_of_two_machines_are_two_devices(group):
    choose = fabric.choose_network
    with (
        mock.patch.object(nodes, "machine_identity", return_value=str(group.rank % 2)),
        mock.patch.object(fabric, "choose_network", lambda d, loopback: choose(d, loopback=True)),
        mock.patch.object(nodes, "number_nodes", topology.number_nodes),
    ):
        apart = ep.Group(job.subgroups[3], "cpu")
    assert apart._nodes == (0, 1, 0)
    assert apart._ranks_on_device == [2, 1, 2][group.rank]


@on_ranks(3)
def test_a_bad_setting_on_one_rank_raises_on_all(group):
    for text in ("0", "-2", "two", "1.5"):
        message = f"on rank 1: the environment variable EP_RANKS_PER_NODE is {text!r}; it must be"
        with pytest.raises(ep.InputError, match=re.escape(message)):
            new_group(group, EP_RANKS_PER_NODE=text if group.rank == 1 else "1")
    with pytest.raises(ep.InputError, match="EP_RANKS_PER_NODE is 2 on rank 0 and unset on rank 2"):
        new_group(group, EP_RANKS_PER_NODE="" if group.rank == 2 else "2")
    assert new_group(group, EP_RANKS_PER_NODE=" 2\r")._nodes == (0, 0, 1)


@on_ranks(3)
def test_a_bad_interface_on_one_rank_raises_on_all(group):
    own = {"EP_INTERFACE": "nowhere0"} if group.rank == 2 else {}
    with pytest.raises(ep.Error, match=r"between the nodes failed on rank 2: .*nowhere0"):
        new_group(group, EP_RANKS_PER_NODE="2", **own)


@on_ranks(2)
def test_one_node_needs_no_network(group):
    with mock.patch.object(fabric, "choose_network", side_effect=ep.Error("no libfabric")):
        exchange = make_exchange(new_group(group, EP_RANKS_PER_NODE="2"))
        with pytest.raises(ep.Error, match="on ranks 0, 1: no libfabric"):
            new_group(group, EP_RANKS_PER_NODE="1")
    check_both_layouts(exchange, make_case(exchange))
    assert exchange.traffic("network") == (0, 0)
    assert exchange.traffic("node") == exchange.traffic() != (0, 0)


@on_ranks(2)
def test_ranks_whose_providers_differ(group):
    network = mock.Mock(provider=["verbs", "tcp"][group.rank])
    with (
        mock.patch.object(fabric, "choose_network", return_value=network),
        pytest.raises(ep.Error, match=r"provider verbs, but rank 1 another \(tcp\); set FI_PROV"),
    ):
        new_group(group, EP_RANKS_PER_NODE="1")


def needed(group):
    return ep.Exchange.memory_needed(group, num_experts=64, hidden=1024, top_k=4, max_tokens=128)


@on_ranks(3)
def test_memory_needed_by_node_sizes(group):
    by_rank = job.gather(needed(new_group(group, EP_RANKS_PER_NODE="2")))
    assert by_rank[2] > by_rank[1]  # it is the gateway of both others
    if group.device.type == "cpu":
        assert needed([2, 1]) == needed((1, 2)) == max(by_rank)
    assert needed([3]) == needed(3)


@pytest.mark.parametrize(
    ("sizes", "text"),
    [([], "group has 0 ranks"), ([8] * 33, "group has 264 ranks"), ([2, 0], r"group\[1\] is 0")],
)
def test_wrong_node_sizes(sizes, text):
    with pytest.raises(ep.InputError, match=text):
        needed(sizes)
