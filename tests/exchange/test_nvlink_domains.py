"""Machines of one NVLink domain. Namespaces play them, and a path in /proc a fabric handle."""

import contextlib
import ctypes
import io
import os
import struct
from unittest import mock

import pytest
import torch
from support import job
from support.chains import check_every_kind_of_trip
from support.layers import assert_near_overall
from support.masks import ServedLayer
from support.namespaces import INTERFACE, two_hosts
from support.pool import Pool
from support.trips import check_both_layouts, make_case, make_exchange

import ep
from ep import _core
from ep.comm import group as groups
from ep.comm import nodes, nvlink

MACHINES = (0, 1, 1, 0)


@pytest.mark.parametrize(
    ("machines", "before", "domains", "most", "after"),
    [
        ("aabb", "0011", "xxxx", None, "0000"),
        ("abcdabcd", "01230123", "xyxyxyxy", None, "01010101"),
        ("aabbcc", "001122", "--xxxx", None, "001111"),
        ("abc", "012", "---", None, "012"),
        ("aabb", "0011", "xxxy", None, "0011"),
        ("aabbcc", "001122", "xxxxxx", 5, "000011"),
        ("aabb", "0011", "xxxx", 2, "0011"),
        ("aaabbb", "001223", "xxxxxx", 2, "001223"),
        ("aabc", "0123", "xxxx", None, "0122"),
    ],
)
def test_which_machines_are_joined(machines, before, domains, most, after):
    places = [nodes.Place(machine, "net:[1]", most) for machine in machines]
    named = [None if domain == "-" else domain for domain in domains]
    assert "".join(map(str, nvlink.join_nodes([*map(int, before)], places, named))) == after


@pytest.mark.parametrize(
    ("cluster", "status", "state", "expected"),
    [
        (b"\7" * 16, 0, 3, "07" * 16 + "/32766"),
        (bytes(16), 0, 3, None),
        (b"\7" * 16, 0, 2, None),
        (b"\7" * 16, 999, 3, None),
    ],
)
def test_what_nvml_says(cluster, status, state, expected):
    def query(gpu, info):
        assert ctypes.string_at(info, 4) == struct.pack("I", 0x2000024)  # nvmlGpuFabricInfo_v2
        ctypes.memmove(info, struct.pack("I16siIBI", 0, cluster, status, 32766, state, 0), 36)
        return 0

    nvml = mock.Mock(nvmlDeviceGetGpuFabricInfoV=query)
    nvml.nvmlInit_v2.return_value = nvml.nvmlDeviceGetHandleByPciBusId_v2.return_value = 0
    with (
        mock.patch.object(ctypes, "CDLL", return_value=nvml),
        mock.patch.object(nvlink, "pci_address", return_value="0008:01:00.0"),
        mock.patch.object(torch.version, "hip", None),
    ):
        assert nvlink.domain_of(torch.device("cuda", 0)) == expected
    nvml.nvmlShutdown.assert_called_once()


@pytest.fixture(scope="module")
def rack():
    environment = dict.fromkeys(("EP_TEST_NODES", "EP_RANKS_PER_NODE", "EP_INTERFACE"), "")
    environment["GLOO_SOCKET_IFNAME"] = INTERFACE
    with two_hosts() as hosts:
        wrappers = [hosts[machine].enter for machine in MACHINES]
        with contextlib.closing(Pool(4, "cpu", environment, wrappers=wrappers)) as pool:
            yield pool


def in_a_domain(group, refusal=None, may_import=True):
    """Gives the new group, and what this rank has printed."""
    share, open_segment, enabled = _core.Segment.share, _core.Backend.open_segment, []

    def share_both(segment):
        handle = share(segment)
        if not enabled:
            return handle
        job.cleanup.callback(os.close, kept := os.dup(handle.descriptor))
        path = f"/proc/{os.getpid()}/fd/{kept}".encode()
        return _core.SegmentHandle(handle.size, handle.descriptor, path)

    def open_either(backend, device, handle):
        if handle.descriptor >= 0:
            return open_segment(backend, device, handle)
        if not may_import:
            raise RuntimeError("not permitted")
        with open(handle.token, "r+b") as file:
            return open_segment(backend, 0, _core.SegmentHandle(handle.size, file.fileno(), b""))

    for owner, name, double in (
        (_core.Segment, "share", share_both),
        (_core.Backend, "open_segment", open_either),
        (_core.Backend, "use_fabric_handles", lambda *_: refusal or enabled.append(True)),
        (nvlink, "domain_of", lambda device: "rack"),
    ):
        job.cleanup.enter_context(mock.patch.object(owner, name, double))
    groups._announce.cache_clear()
    with contextlib.redirect_stderr(io.StringIO()) as printed:
        return ep.Group(job.subgroups[group.size], "cpu"), printed.getvalue()


def form_one_node(group):
    group, printed = in_a_domain(group)
    assert group._nodes == (0, 0, 0, 0)
    assert printed == "ep: NVLink joins 2 machines into 1 node\n" * (group.rank == 0)
    # Host memory is not shared, though the double would share it.
    with mock.patch("ep.exchange.memory.sharing.share_host_memory", side_effect=AssertionError):
        exchange = make_exchange(group, hidden=256, max_tokens=200)
    trip = check_every_kind_of_trip(exchange, make_case(exchange, [200, 0, 31, 150]))
    exchange.sleep()
    exchange.wake()
    trip.run()
    assert exchange.traffic("network") == (0, 0) and not exchange._communicator.has_proxy


def test_two_machines_form_one_node(rack):
    rack.run(4, form_one_node)


def train_a_layer(group):
    def step(group):
        torch.manual_seed(0)
        moe = ep.MoE(exchange := make_exchange(group, hidden=128, dtype=torch.float32), 64)
        x = make_case(exchange).x[group.rank].requires_grad_()
        (out := moe(x)).sum().backward()
        with pytest.raises(ep.InputError, match="on rank 1"):
            moe.experts(x[:, : -1 if group.rank == 1 else None], *routing(x))
        return out, x.grad

    def routing(x):
        return torch.zeros(len(x), 4, dtype=torch.int64), torch.ones(len(x), 4)

    for apart, joined in zip(step(group), step(in_a_domain(group)[0]), strict=True):
        assert_near_overall(joined, apart.double(), torch.float32)


def test_a_layer_needs_no_flags_between_the_hosts(rack):
    rack.run(4, train_a_layer)


def stay_apart(group, fault, cause):
    group, printed = in_a_domain(group, **fault if group.rank == 1 else {})
    assert group._nodes == MACHINES
    line = f"ep: machines of one NVLink domain stay separate nodes, since {cause}"
    assert printed.startswith(line) == (group.rank == 0)
    exchange = make_exchange(group)
    check_both_layouts(exchange, make_case(exchange))
    assert sum(exchange.traffic("network")) > 0


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"refusal": "there is no channel"}, "on rank 1 there is no channel"),
        ({"may_import": False}, "ranks 1 and 0 cannot share memory (not permitted)"),
    ],
)
def test_they_stay_apart_and_say_why(rack, fault, cause):
    rack.run(4, stay_apart, fault, cause)


def lose_ranks(group):
    group = in_a_domain(group)[0]
    for leaving, machines in ((3, (0, 1, 1)), (0, (0, 0))):
        exchange = make_exchange(group)
        check_both_layouts(exchange, case := make_case(exchange))
        if group.rank == leaving:
            return group._channel.plane.close()
        with pytest.raises(ep.PeerError) as caught:
            check_both_layouts(exchange, case)
        assert [*caught.value.ranks] == [leaving]
        group = group.shrink()
        assert not any(group._nodes) and group._machines == machines
    exchange = make_exchange(group)
    check_both_layouts(exchange, make_case(exchange))


def test_a_lost_rank_is_named_and_the_rest_stay_one_node(rack):
    rack.run(4, lose_ranks)


def replace_a_rank(group):
    layer = ServedLayer(in_a_domain(group)[0])
    assert sum(layer.exchange.traffic("network")) > 0
    layer.replace(1)
    ep.rebalance(layer.moe)  # with no new load, so the new rank needs the others' last
    layer.check()


def test_masks_keep_to_the_network(rack):
    rack.run(4, replace_a_rank)
