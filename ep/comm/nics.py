"""What sysfs says of the RDMA devices, and which of them serve a GPU."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

# EFA, InfiniBand and RoCE devices are in the first, and Slingshot's in the second.
_CLASSES = ("infiniband", "cxi")


@dataclass(frozen=True)
class Nic:
    name: str
    place: Path | None = None  # in the tree of PCI devices
    rate: float = 0  # in Gb/s, if it is known
    is_infiniband: bool = False
    is_active: bool = False


def list_nics(sysfs: Path) -> dict[str, Nic]:
    folders = sorted(folder for kind in _CLASSES for folder in sysfs.glob(f"class/{kind}/*"))
    return {folder.name: _describe(folder) for folder in folders}


def _describe(folder: Path) -> Nic:
    device, port = folder / "device", folder / "ports/1"
    return Nic(
        folder.name,
        device.resolve() if device.exists() else None,
        rate=float(_read(port / "rate").partition(" ")[0] or 0),  # as in "400 Gb/sec (4X NDR)"
        is_infiniband=_read(port / "link_layer") == "InfiniBand",
        is_active=_read(port / "state").endswith(": ACTIVE"),
    )


def without_slow(nics: Sequence[Nic]) -> list[Nic]:
    """Beside much faster ones, a NIC is there for management or storage."""
    fastest = max(nic.rate for nic in nics)
    return [nic for nic in nics if 2 * nic.rate >= fastest]


def share_of(sysfs: Path, gpu: str, nics: Sequence[Nic]) -> list[Nic]:
    """The NICs nearest the GPU at that PCI address, less those left to equally near GPUs.

    All of the machine's GPUs count, so ranks agree whichever of them each may see.
    """
    own = sysfs / "bus/pci/devices" / gpu
    if not own.exists():
        return list(nics[:1])
    nearest = _nearest(own, nics)
    rivals = [
        other
        for other in sorted(own.parent.iterdir())
        if _model(other) == _model(own) and _nearest(other, nics) == nearest
    ]
    start = rivals.index(own) * len(nearest) // len(rivals)
    return nearest[start : start + max(len(nearest) // len(rivals), 1)]


def _nearest(gpu: Path, nics: Iterable[Nic]) -> list[Nic]:
    """Those that share most of the GPU's PCI path, or at least its NUMA node, in PCI order."""
    place, numa_node = gpu.resolve(), _read(gpu / "numa_node")

    # Rows are spread evenly, so the NICs of one rank must also be alike.
    def merit(nic: Nic) -> tuple[float, ...]:
        if nic.place is None:
            return (0,)
        shared = len(Path(os.path.commonpath([nic.place, place])).parts)
        return shared, _read(nic.place / "numa_node") == numa_node, nic.rate, nic.is_infiniband

    merits = {nic: merit(nic) for nic in nics}
    best = [nic for nic in merits if merits[nic] == max(merits.values())]
    return sorted(best, key=lambda nic: (nic.place.name if nic.place else "", nic.name))


def _model(device: Path) -> tuple[str, str]:
    return _read(device / "vendor"), _read(device / "device")


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
