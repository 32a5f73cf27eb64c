"""The choice of provider and interface, on made-up machines; and a machine without libfabric."""

import os
import re
import subprocess
import sys

import pytest

import ep
from ep.comm.networks import Machine, Offer, choose

INTERFACES = {
    "127.0.0.1": "lo",
    "172.17.0.1": "docker0",
    "10.0.0.5": "eth0",
    "fe80::1": "eth0",
    "10.1.0.5": "ib0",
    "10.1.1.5": "ib1",
}
TCP = [Offer("tcp", name, address) for address, name in INTERFACES.items()]
VERBS = [Offer("verbs;ofi_rxm", f"mlx5_{n}", f"10.1.{n}.5") for n in range(2)]
EFA = [Offer("efa", f"rdmap{n}-rdm", "") for n in range(2)]


@pytest.fixture
def choice(tmp_path):
    def choose_among(offers, gpu=None, loopback=False, **wishes):
        machine = Machine(
            offers, ["tcp", "verbs", "efa", "ofi_rxm"], INTERFACES, ["eth0"], tmp_path
        )
        return choose(machine, gpu=gpu, loopback=loopback, **wishes)

    return choose_among


def test_tcp_takes_the_routed_interface_and_says_why(choice):
    network = choice(TCP)
    assert (network.provider, network.interface, network.host) == ("tcp", "eth0", "10.0.0.5")
    assert network.description.startswith("TCP")
    assert network.description.endswith("there is no RDMA device")


def test_tcp_takes_all_the_interfaces_named_in_their_order(choice):
    network = choice(TCP, interface="ib1, eth0")
    assert [offer.address for offer in network.offers] == ["10.1.1.5", "10.0.0.5"]
    assert network.description.startswith("TCP on ib1 (10.1.1.5), eth0 (10.0.0.5): EP_INTERFACE")


def test_libfabrics_tcp_is_used_only_by_its_full_name(choice):
    offers = [Offer("tcp;ofi_rxm", "eth0", "10.0.0.5"), *TCP]
    chosen = [choice(offers, provider=name).provider for name in ("", "tcp", "tcp;ofi_rxm")]
    assert chosen == ["tcp", "tcp", "tcp;ofi_rxm"]


def test_nodes_cut_from_one_machine_stay_on_loopback(choice):
    assert choice(TCP + VERBS, loopback=True).host == "127.0.0.1"


def test_rdma_comes_before_tcp(choice):
    assert choice(TCP + VERBS).offers == (VERBS[0],)
    efa = choice(TCP + VERBS + EFA)
    assert (efa.offers, efa.host) == ((EFA[0],), "10.0.0.5")


@pytest.mark.parametrize(
    ("wishes", "provider", "host"),
    [
        ({"provider": "tcp"}, "tcp", "10.0.0.5"),
        ({"provider": " TCP "}, "tcp", "10.0.0.5"),
        ({"provider": "^verbs"}, "tcp", "10.0.0.5"),
        ({"provider": "verbs"}, "verbs;ofi_rxm", "10.1.0.5"),
        ({"interface": "eth0"}, "tcp", "10.0.0.5"),
        ({"interface": "ib1"}, "verbs;ofi_rxm", "10.1.1.5"),
        ({"interface": "mlx5_1"}, "verbs;ofi_rxm", "10.1.1.5"),
        ({"interface": "nothing, 10.1.1.5"}, "verbs;ofi_rxm", "10.1.1.5"),
        ({"provider": "tcp", "interface": "ib1"}, "tcp", "10.1.1.5"),
    ],
)
def test_settings_override_the_choice(choice, wishes, provider, host):
    network = choice(TCP + VERBS, **wishes)
    assert (network.provider, network.host) == (provider, host)


@pytest.mark.parametrize(
    ("offers", "wishes", "text"),
    [
        (TCP, {"provider": "efa"}, "FI_PROVIDER is 'efa'.* has tcp, verbs, efa;"),
        (TCP, {"interface": "eth9"}, r"EP_INTERFACE is 'eth9'.*eth0 \(10.0.0.5\)"),
        (TCP[:1], {}, "no network interface .* other than loopback"),
        ([Offer("tcp", "any", "0.0.0.0")], {}, "no network interface that is up"),
    ],
)
def test_no_usable_network_is_explained(choice, offers, wishes, text):
    with pytest.raises(ep.Error, match=text):
        choice(offers, **wishes)


def test_without_libfabric_nodes_are_joined_and_rdma_says_what_to_install(tmp_path):
    (tmp_path / "libfabric.so.1").write_text("not a library")

    def run(**settings):
        settings |= {"LD_LIBRARY_PATH": str(tmp_path), "EP_RANKS_PER_NODE": "1"}
        command = [sys.executable, "-m", "ep", "run", "--ranks=2", "--tokens=2", "--device=cpu"]
        return subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)

    joined, refused = run(), run(FI_PROVIDER="verbs")
    assert joined.returncode == 0 and "ep: TCP on lo (127.0.0.1)" in joined.stderr, joined.stderr
    assert refused.returncode == 2
    assert re.search("FI_PROVIDER is 'verbs'.*(install libfabric1|libfabric-dev)", refused.stderr)
