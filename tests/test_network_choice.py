"""The choice of provider and interface, on made-up machines; and a machine without libfabric."""

import os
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


def plug(sysfs, place, name=None):
    """A GPU at that PCI path, or with a name an RDMA device."""
    device = sysfs / "devices" / place
    device.mkdir(parents=True)
    (device / "vendor").write_text("nic" if name else "gpu")
    links = [sysfs / "bus/pci/devices" / device.name]
    links += [sysfs / "class/infiniband" / name / "device"] if name else []
    for link in links:
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(device)


def test_tcp_takes_the_routed_interface_and_says_why(choice):
    network = choice(TCP)
    assert (network.provider, network.interface, network.host) == ("tcp", "eth0", "10.0.0.5")
    assert network.description.startswith("TCP")
    assert network.description.endswith("there is no RDMA device")


def test_tcp_names_the_device_that_libfabric_cannot_use(choice, tmp_path):
    plug(tmp_path, "root/01", "mlx5_0")
    assert "libfabric cannot use mlx5_0" in choice(TCP).description


def test_nodes_cut_from_one_machine_stay_on_loopback(choice):
    assert choice(TCP + VERBS, loopback=True).host == "127.0.0.1"


def test_rdma_comes_before_tcp(choice):
    assert choice(TCP + VERBS).offer == VERBS[0]
    efa = choice(TCP + VERBS + EFA)
    assert (efa.offer, efa.host) == (EFA[0], "10.0.0.5")


def test_each_gpu_takes_the_nic_on_its_switch(choice, tmp_path):
    plug(tmp_path, "root/left/01", "mlx5_1")
    plug(tmp_path, "root/right/03", "mlx5_0")
    plug(tmp_path, "root/left/02")
    plug(tmp_path, "root/right/04")
    assert [choice(TCP + VERBS, gpu).interface for gpu in ("02", "04")] == ["mlx5_1", "mlx5_0"]


def test_gpus_that_are_equally_near_take_a_nic_each(choice, tmp_path):
    for place, name in [("01", "rdmap0"), ("02", "rdmap1"), ("03", None), ("04", None)]:
        plug(tmp_path, f"root/{place}", name)
    assert [choice(EFA, gpu).interface for gpu in ("03", "04")] == ["rdmap0", "rdmap1"]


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
        ([Offer("tcp", "any", "0.0.0.0")], {}, "neither efa, verbs nor tcp"),
    ],
)
def test_no_usable_network_is_explained(choice, offers, wishes, text):
    with pytest.raises(ep.Error, match=text):
        choice(offers, **wishes)


def test_without_libfabric_one_node_works_and_more_say_what_to_install(tmp_path):
    (tmp_path / "libfabric.so.1").write_text("not a library")
    program = (
        "import ep, ep.comm.fabric\n"
        "ep.Exchange(ep.init('cpu'), num_experts=2, hidden=8, top_k=1)\n"
        "print('one node works')\n"
        "ep.comm.fabric.survey()"
    )
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    ended = subprocess.run(
        [sys.executable, "-c", program], env=environment, capture_output=True, text=True
    )
    assert ended.stdout == "one node works\n"
    assert "ep.Error: libfabric does not load" in ended.stderr
    assert "install libfabric1" in ended.stderr
