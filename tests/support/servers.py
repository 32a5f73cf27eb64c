"""Made-up sysfs trees, shaped like those of the servers that people have."""

from dataclasses import dataclass, field
from pathlib import Path

from ep.comm.networks import Machine, Offer

NVIDIA, AMD = "0x10de", "0x1002"


@dataclass
class Server:
    sysfs: Path
    gpus: list[str] = field(default_factory=list)  # PCI addresses
    interfaces: dict[str, str] = field(
        default_factory=lambda: {"127.0.0.1": "lo", "10.0.0.5": "eth0"}
    )
    offers: list[Offer] = field(default_factory=list)  # libfabric's

    def machine(self, **options):
        tcp = [Offer("tcp", name, address) for address, name in self.interfaces.items()]
        providers = [offer.provider for offer in self.offers]
        return Machine(
            tcp + self.offers, providers, self.interfaces, ["eth0"], self.sysfs, **options
        )

    def gpu(self, buses, numa_node, vendor=NVIDIA):
        self.gpus.append(self._plug(buses, numa_node, vendor).name)

    def verbs(self, name, buses, numa_node, *, rate=400, link="InfiniBand", ip="", up=True):
        """libfabric lists a port's own address whatever its state, after its IP address."""
        state = "4: ACTIVE" if up else "1: DOWN"
        port = {"rate": f"{rate} Gb/sec (4X NDR)", "link_layer": link, "state": state}
        self._nic("infiniband", name, buses, numa_node, port)
        self.offers += [Offer("verbs;ofi_rxm", name, each) for each in dict.fromkeys((ip, ""))]
        self.interfaces |= {ip: f"net_{name}"} if ip else {}

    def efa(self, buses, numa_node):
        name = f"rdmap{buses[-1]}s0"
        port = {"rate": "100 Gb/sec (4X EDR)", "link_layer": "Unknown", "state": "4: ACTIVE"}
        self._nic("infiniband", name, buses, numa_node, port)
        self.offers.append(Offer("efa", f"{name}-rdm", ""))

    def cxi(self, name, buses, numa_node):
        self._nic("cxi", name, buses, numa_node, {})
        self.offers.append(Offer("cxi", name, ""))

    def _nic(self, kind, name, buses, numa_node, port):
        folder = self.sysfs / "class" / kind / name
        _link(folder / "device", self._plug(buses, numa_node, "a maker of NICs"))
        _write(folder / "ports/1", port)

    def _plug(self, buses, numa_node, vendor):
        """`buses` leads from a root complex through its bridges to the device."""
        names = [f"0000:{bus:02x}:00.0" for bus in buses]
        device = self.sysfs.joinpath("devices", f"pci0000:{buses[0]:02x}", *names)
        _write(device, {"vendor": vendor, "device": "0x1", "numa_node": numa_node})
        _link(self.sysfs / "bus/pci/devices" / device.name, device)
        return device


def _write(folder, files):
    for name, text in files.items():
        folder.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{text}\n")


def _link(link, target):
    link.parent.mkdir(parents=True, exist_ok=True)
    link.symlink_to(target)


DGX_COMPUTE_NICS = [f"mlx5_{number}" for number in (0, 3, 4, 5, 6, 9, 10, 11)]


def dgx_h100(sysfs, *, with_ip=(), down=()):
    """A switch for each GPU and its InfiniBand NIC, and two RoCE ports a socket for storage."""
    server = Server(sysfs)
    for number, name in enumerate(DGX_COMPUTE_NICS):
        root, socket = 0x10 + 0x18 * number, number // 4
        server.gpu([root, root + 1, root + 4, root + 5], socket)
        ip = f"10.1.{number}.5" * (name in with_ip)
        buses = [root, root + 1, root + 2, root + 3]
        server.verbs(name, buses, socket, ip=ip, up=name not in down)
    for number, port in enumerate((1, 2, 7, 8)):
        buses, ip = [0xE0 + 8 * (number // 2), 0xF0 + number], f"10.2.{number}.5"
        server.verbs(f"mlx5_{port}", buses, number // 2, rate=200, link="Ethernet", ip=ip)
    return server


def aws(sysfs, *, switches, gpus_each, nics_each):
    """A p5 has 8 switches of 1 GPU and 4 NICs, a p5en 4 of 2 and 4, and a p4d 4 of 2 and 1."""
    server = Server(sysfs)
    for number in range(switches):
        root, socket = 0x40 + 0x11 * number, 2 * number // switches
        for nic in range(nics_each):
            server.efa([root, root + 1, root + 2 + nic, root + 11 + nic], socket)
        for gpu in range(gpus_each):
            server.gpu([root, root + 1, root + 6 + gpu, root + 15 + gpu], socket)
    return server


def mi300x(sysfs):
    """A GPU lies behind two bridges of its own. The RoCE NICs are not numbered in PCI order."""
    server = Server(sysfs)
    for number, nic in enumerate((2, 0, 3, 1, 6, 4, 7, 5)):
        root, socket = 0x20 * number, number // 4
        server.gpu([root, root + 1, root + 2, root + 3, root + 4, root + 5], socket, AMD)
        buses = [root, root + 1, root + 6, root + 7]
        server.verbs(f"bnxt_re{nic}", buses, socket, link="Ethernet", ip=f"10.1.{nic}.5")
    server.verbs("mlx5_0", [0, 1, 2, 9], 0, rate=25, link="Ethernet", ip="10.3.0.5")
    return server


def slingshot(sysfs):
    """No switches: a GPU and a NIC share only a NUMA node, and are numbered in opposite orders."""
    server = Server(sysfs)
    for number in range(4):
        server.gpu([0x40 * number, 0x40 * number + 1], 3 - number)
        server.cxi(f"cxi{3 - number}", [0x40 * number + 0x20, 0x40 * number + 0x21], 3 - number)
    return server
