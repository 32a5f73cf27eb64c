"""Machines with several GPUs, described by stand-ins, and ranks that cannot share memory."""

import contextlib
import io
import os
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from support import job, resources, topology
from support.pool import on_ranks
from support.trips import check_both_layouts, make_case, make_exchange

import ep
from ep._base import backends
from ep.comm import devices, fabric, nodes, peers
from ep.comm.connection import Message


@contextlib.contextmanager
def seeing(*gpus, architecture=None, access=True, uuid=None):
    """torch as it is in a process that sees those of the machine's GPUs, in that order."""

    def properties(device):
        number = gpus[device.index]
        place = {"pci_domain_id": 0, "pci_bus_id": number, "pci_device_id": 0}
        return SimpleNamespace(uuid=uuid or number, gcnArchName=f"{architecture}:xnack-", **place)

    with (
        mock.patch.multiple(
            torch.cuda,
            is_available=lambda: True,
            is_initialized=lambda: False,
            device_count=lambda: len(gpus),
            get_device_properties=properties,
            can_device_access_peer=lambda first, second: access,
        ),
        mock.patch.object(torch.version, "hip", architecture and "7.1"),
        mock.patch.object(backends, "load_backend"),
    ):
        yield


def cuda(index):
    return torch.device("cuda", index)


def identity_of(gpu):
    with seeing(gpu):
        return devices.device_identity(cuda(0))


@pytest.mark.parametrize("variable", ["LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID"])
@pytest.mark.parametrize(("gpus", "chosen"), [((0, 1, 2, 3), 3), ((3,), 3), ((6, 7), 7)])
def test_the_gpu_of_local_rank_3(variable, gpus, chosen):
    with mock.patch.dict(os.environ, {variable: "3"}, clear=True), seeing(*gpus):
        identity = devices.device_identity(devices.choose_device(None, 0, keep_current=True))
    assert identity == identity_of(chosen)


def test_a_hidden_gpu_is_refused_with_the_vendors_variable():
    for architecture, variable in ((None, "CUDA"), ("gfx942", "HIP")):
        with (
            seeing(3, architecture=architecture),
            pytest.raises(ep.InputError, match=f"sees 1 GPUs; .* {variable}_VISIBLE_DEVICES"),
        ):
            devices.choose_device(3, 0, keep_current=False)


def test_gpus_without_a_serial_number_differ():
    with seeing(0, 1, architecture="gfx90a", uuid="XX"):
        first, second = (devices.device_identity(cuda(index)) for index in range(2))
        with mock.patch.object(nodes, "machine_identity", return_value="another"):
            assert len({first, second, devices.device_identity(cuda(0))}) == 3


def test_gpus_whose_fp8_formats_differ_are_of_different_kinds():
    kinds = []
    for architecture in (None, "gfx942", "gfx950"):
        with seeing(0, architecture=architecture):
            kinds.append(devices.device_kind(cuda(0)))
    assert kinds == ["cuda", "gfx942", "gfx950"]


@pytest.mark.parametrize(
    ("machine", "hives", "apart"),
    [
        ({}, "0000", []),
        ({"access": False}, "0000", [1, 2]),  # GPU 3 is hidden, so only mapping can tell
        ({"architecture": "gfx942"}, "0000", []),
        ({"architecture": "gfx90a"}, "7777", []),
        ({"architecture": "gfx90a"}, "7788", [2, 3]),
        ({"architecture": "gfx90a"}, "0000", [1, 2, 3]),
    ],
)
def test_what_is_known_before_mapping(tmp_path, monkeypatch, machine, hives, apart):
    monkeypatch.setattr(peers, "_PCI_DEVICES", tmp_path)
    offers = {}
    for gpu, hive in enumerate(hives):
        folder = tmp_path / f"0000:{gpu:02x}:00.0" / "xgmi_hive_info"
        folder.mkdir(parents=True)
        (folder / "xgmi_hive_id").write_text(f"{hive}\n")
        with seeing(gpu):
            offers[gpu] = Message({"device": identity_of(gpu), "hive": peers.hive_of(cuda(0))})
    with seeing(2, 0, 1, **machine):
        assert list(peers._known_obstacles(cuda(1), offers)) == apart


@pytest.mark.parametrize(
    ("before", "apart", "after"),
    [
        ("0000", [], "0000"),
        ("0000", [(0, 2), (0, 3), (1, 2), (1, 3)], "0011"),
        ("0000", [(3, 1)], "0001"),
        ("000", [(0, 1), (0, 2), (1, 2)], "012"),
        ("0101", [(0, 2)], "0121"),
    ],
)
def test_parting_nodes(before, apart, after):
    assert "".join(map(str, nodes.part_nodes(list(map(int, before)), set(apart)))) == after


def group_with(group, backend):
    """A new group on one machine, with what it says."""
    with (
        mock.patch.object(backends, "load_backend", return_value=backend),
        mock.patch.object(nodes, "number_nodes", topology.number_nodes),
        mock.patch.dict(os.environ, EP_RANKS_PER_NODE=""),
        contextlib.redirect_stderr(io.StringIO()) as said,
    ):
        return ep.Group(job.subgroups[group.size], group.device), said.getvalue()


def refusing(group, ranks):
    """The back end, except that it cannot map the memory of those ranks."""
    real = backends.load_backend(backends.platform_of(group.device))
    owners = (rank for rank in range(group.size) if rank != group.rank)

    def open_segment(device, handle):
        if next(owners) in ranks:
            raise RuntimeError("importing failed: no way")
        return real.open_segment(device, handle)

    return SimpleNamespace(create_segment=real.create_segment, open_segment=open_segment)


@on_ranks(4)
def test_ranks_that_cannot_map_each_other_become_nodes(group):
    parted, said = group_with(group, refusing(group, (2, 3) if group.rank < 2 else ()))
    assert parted._nodes == (0, 0, 1, 1)
    line = (
        "ep: ranks 0 and 2 cannot share memory (importing failed: no way), nor can 3 more pairs,"
        " so the ranks form 2 nodes"
    )
    assert said.count(line) == (group.rank == 0)
    exchange = make_exchange(parted)
    check_both_layouts(exchange, make_case(exchange))
    assert sum(exchange.traffic("network")) > 0 and sum(exchange.traffic("node")) > 0


@on_ranks(3)
def test_a_rank_that_cannot_export_is_a_node(group):
    backend = refusing(group, ())
    if group.rank == 1:
        segment = mock.Mock(**{"share.side_effect": RuntimeError("exporting failed")})
        backend.create_segment = lambda *_: segment
    assert group_with(group, backend)[0]._nodes == (0, 1, 0)


@on_ranks(2)
def test_they_are_refused_where_there_is_no_network(group):
    with (
        mock.patch.object(fabric, "choose_network", side_effect=ep.Error("no libfabric")),
        pytest.raises(ep.Error, match=r"0 and 1 cannot share .* need a network, .* no libfabric"),
    ):
        group_with(group, refusing(group, (1,)))


@on_ranks(2)
def test_a_lack_of_memory_parts_no_nodes(group):
    backend = refusing(group, ())
    if group.rank == 1:
        backend.create_segment = mock.Mock(side_effect=MemoryError)
    with pytest.raises(ep.Error, match="peers' memory failed on rank 1: MemoryError"):
        group_with(group, backend)


@on_ranks(3)
def test_the_trial_leaves_nothing_behind(group):
    before = resources.held()
    assert peers.find_obstacles(group._channel, group.device) == {}
    after = resources.held()
    # An earlier test's group may still have been closing its connections.
    assert after["bytes"] == before["bytes"] and after["descriptors"] <= before["descriptors"]
