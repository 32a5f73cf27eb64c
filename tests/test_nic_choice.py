"""Which NICs each GPU of a server gets."""

from unittest import mock

import pytest
import torch
from support import servers
from support.servers import DGX_COMPUTE_NICS

import ep
from ep.comm import fabric
from ep.comm.networks import choose


def networks(server, **wishes):
    return [choose(server.machine(), gpu=gpu, loopback=False, **wishes) for gpu in server.gpus]


def nics(server, **wishes):
    return [network.interface for network in networks(server, **wishes)]


@pytest.mark.parametrize("with_ip", [(), DGX_COMPUTE_NICS[:1]], ids=["no IPoIB", "IPoIB on one"])
def test_a_dgx_uses_infiniband_ports_that_have_no_ip_address(tmp_path, with_ip):
    chosen = networks(servers.dgx_h100(tmp_path, with_ip=with_ip))
    assert [each.offers for each in chosen] == [
        (("verbs;ofi_rxm", name, ""),) for name in DGX_COMPUTE_NICS
    ]
    assert {each.host for each in chosen} == {"10.0.0.5"}
    assert chosen[1].description == "libfabric's verbs;ofi_rxm provider on mlx5_3"


def second_gpu_of(server, failure=None, provider=""):
    """Also gives the NICs that were probed."""
    with (
        mock.patch.object(fabric, "survey", server.machine),
        mock.patch.object(fabric, "pci_address", return_value=server.gpus[1]),
        mock.patch.object(fabric, "load_fabric") as load,
    ):
        load().probe.side_effect = failure
        network = fabric._choose_network.__wrapped__(torch.device("cuda"), False, provider, "")
    return network, [call.args[0].domain for call in load().probe.call_args_list]


@pytest.mark.parametrize(("with_ip", "probed"), [((), ["mlx5_3"]), (DGX_COMPUTE_NICS, [])])
def test_only_a_port_without_an_ip_address_is_probed(tmp_path, with_ip, probed):
    network, found = second_gpu_of(servers.dgx_h100(tmp_path, with_ip=with_ip))
    assert (network.interface, found) == ("mlx5_3", probed)


def test_a_failed_probe_gives_the_next_best_network_and_says_why(tmp_path):
    server, failure = servers.dgx_h100(tmp_path), RuntimeError("no route")
    cause = "libfabric cannot write through mlx5_3 without an IP address (no route)"
    network, _ = second_gpu_of(server, failure)
    assert network.interface == "mlx5_1" and cause in network.description
    server.offers = [offer for offer in server.offers if not offer.address]
    network, _ = second_gpu_of(server, failure)
    assert network.provider == "tcp" and network.description.count(cause) == 1
    with pytest.raises(ep.InputError, match=r"FI_PROVIDER is 'verbs'.*\(no route\)"):
        second_gpu_of(server, failure, provider="verbs")


def test_a_dgx_with_ipoib_on_all_ports_connects_by_it(tmp_path):
    chosen = networks(servers.dgx_h100(tmp_path, with_ip=DGX_COMPUTE_NICS))
    assert [each.interface for each in chosen] == DGX_COMPUTE_NICS
    assert [each.offers[0].address for each in chosen] == [f"10.1.{n}.5" for n in range(8)]


def test_a_gpu_whose_port_is_down_takes_those_of_its_socket_and_none_for_storage(tmp_path):
    expected = [*DGX_COMPUTE_NICS[:5], "mlx5_6,mlx5_10,mlx5_11", *DGX_COMPUTE_NICS[6:]]
    assert nics(servers.dgx_h100(tmp_path, down=["mlx5_9"])) == expected


def test_named_nics_are_shared_by_distance(tmp_path):
    server = servers.dgx_h100(tmp_path)
    chosen = networks(server, interface="mlx5_1,mlx5_2,mlx5_7")
    assert [each.interface for each in chosen] == 2 * ["mlx5_1"] + 2 * ["mlx5_2"] + 4 * ["mlx5_7"]
    assert chosen[0].offers[0].address == "10.2.0.5"


def test_an_interface_beside_verbs_is_for_the_control_sockets(tmp_path):
    server = servers.dgx_h100(tmp_path)
    server.interfaces["10.9.0.5"] = "eth1"
    chosen = networks(server, provider="verbs", interface="eth1")
    assert [(each.interface, each.host) for each in chosen] == [
        (name, "10.9.0.5") for name in DGX_COMPUTE_NICS
    ]


@pytest.mark.parametrize(
    ("switches", "gpus_each", "nics_each", "first_two"),
    [
        (8, 1, 4, [(75, 76, 77, 78), (92, 93, 94, 95)]),
        (4, 2, 4, [(75, 76), (77, 78)]),
        (4, 2, 1, [(75,), (75,)]),
    ],
    ids=["p5", "p5en", "p4d"],
)
def test_aws_gpus_share_out_the_nics_of_their_switch(
    tmp_path, switches, gpus_each, nics_each, first_two
):
    server = servers.aws(tmp_path, switches=switches, gpus_each=gpus_each, nics_each=nics_each)
    assert nics(server)[:2] == [",".join(f"rdmap{bus}s0" for bus in own) for own in first_two]
    used = [offer for network in networks(server) for offer in network.offers]
    assert list(dict.fromkeys(used)) == server.offers
    assert len(used) == max(len(server.offers), len(server.gpus))


def test_an_mi300x_takes_the_nic_on_its_switch_and_not_a_nearer_slow_one(tmp_path):
    assert nics(servers.mi300x(tmp_path)) == [f"bnxt_re{n}" for n in (2, 0, 3, 1, 6, 4, 7, 5)]


def test_slingshot_goes_by_numa_node_once_it_is_named(tmp_path):
    server = servers.slingshot(tmp_path)
    assert nics(server, provider="cxi") == ["cxi3", "cxi2", "cxi1", "cxi0"]
    assert nics(server) == 4 * ["eth0"]
    assert "only with FI_PROVIDER=cxi" in networks(server)[0].description


def test_a_rank_on_the_cpu_takes_one_nic_or_those_named(tmp_path):
    machine = servers.dgx_h100(tmp_path, down=["mlx5_0"]).machine()
    assert choose(machine, gpu=None, loopback=False).interface == "mlx5_10"
    named = choose(machine, gpu=None, loopback=False, interface="mlx5_5,mlx5_3")
    assert named.interface == "mlx5_5,mlx5_3"


def test_a_gpu_that_sysfs_lacks_takes_one_nic(tmp_path):
    machine = servers.aws(tmp_path, switches=8, gpus_each=1, nics_each=4).machine()
    assert len(choose(machine, gpu="0001:00:00.0", loopback=False).offers) == 1


def test_tcp_beside_rdma_devices_says_what_is_missing(tmp_path):
    server = servers.Server(tmp_path)
    server.verbs("mlx5_0", [0, 1], 0, link="Ethernet")
    assert (
        "on RoCE must have an IP address"
        in choose(server.machine(), gpu=None, loopback=False).description
    )
    server.offers.clear()
    machine = server.machine(libfabric_problem="libfabric does not load")
    assert choose(machine, gpu=None, loopback=False).description == (
        "TCP on eth0 (10.0.0.5): mlx5_0 cannot be used, since libfabric does not load"
    )


def test_infiniband_and_roce_are_never_mixed(tmp_path):
    server = servers.Server(tmp_path)
    server.gpu([0, 1], 0)
    server.verbs("mlx5_0", [0, 2], 0, link="Ethernet", ip="10.1.0.5")
    server.verbs("mlx5_1", [0, 3], 0)
    assert nics(server) == ["mlx5_1"]
