"""Cuts a pool's ranks into nodes, in ways that EP_RANKS_PER_NODE cannot."""

import functools
import re
from unittest import mock

import pytest

import ep.comm.nodes
from ep import _core
from support import job

number_nodes = ep.comm.nodes.number_nodes  # the library's own, for the tests of it


def ranks_of(topology):
    """`topology` is nodes x ranks, such as "2x4", or each rank's node, such as "0,1,0"."""
    if match := re.fullmatch(r"([1-9]\d*)x([1-9]\d*)", topology):
        return int(match[1]) * int(match[2])
    if re.fullmatch(r"\d+(,\d+)*", topology):
        return topology.count(",") + 1
    raise pytest.UsageError(f"EP_TEST_NODES is {topology!r}; it must be like 2x4 or 0,1,1,0")


def nodes_of(topology, ranks):
    """A smaller group is spread over the same nodes, so that it still crosses them."""
    if "x" in topology:
        count = min(int(topology.split("x")[0]), ranks)
        return tuple(rank * count // ranks for rank in range(ranks))
    names = topology.split(",")
    return ep.comm.nodes.renumber(int(names[rank % len(names)]) for rank in range(ranks))


def staging_of(text):
    if not (match := re.fullmatch(r"([1-9]\d*)x([1-9]\d*)", text)):
        raise pytest.UsageError(f"EP_TEST_STAGING is {text!r}; it must be count x bytes: 2x1024")
    return {"staging_buffers": int(match[1]), "staging_buffer_bytes": int(match[2])}


def impose(topology):
    """On every group that this process makes."""
    if topology:
        ep.comm.nodes.number_nodes = lambda places: nodes_of(topology, len(places))


def regroup(group, topology):
    """The same ranks in other nodes. Collective."""
    with mock.patch.object(
        ep.comm.nodes, "number_nodes", return_value=nodes_of(topology, group.size)
    ):
        return ep.Group(job.subgroups[group.size], group.device)


def staging(text):
    """For the exchanges that are made inside it."""
    config = functools.partial(_core.EndpointConfig, **staging_of(text) if text else {})
    return mock.patch.object(_core, "EndpointConfig", config)
