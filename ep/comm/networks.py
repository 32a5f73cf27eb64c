"""Chooses the provider and the interface that a rank reaches other nodes through."""

import ipaddress
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ep._base.errors import Error, InputError

# Best first. Before libfabric 1.18, TCP needs the rxm layer.
RDMA_PROVIDERS = ("efa", "verbs;ofi_rxm")
TCP_PROVIDERS = ("tcp", "tcp;ofi_rxm")
# Bridges for containers and virtual machines, which lead to no other node.
_LOCAL_BRIDGES = ("docker", "virbr", "br-", "lxcbr", "lxdbr", "podman", "cni")


class Offer(NamedTuple):
    """One way in which libfabric could reach other nodes."""

    provider: str
    domain: str  # an RDMA device, or a network interface
    address: str  # an IP address, or empty

    @property
    def device(self) -> str:
        return self.domain.removesuffix("-rdm")  # EFA adds that


@dataclass(frozen=True)
class Machine:
    """All that the choice depends on, apart from the user's wishes."""

    offers: Sequence[Offer]
    providers: Sequence[str]  # all of libfabric's, usable or not
    interfaces: dict[str, str]  # by IP address
    routed: Sequence[str] = ()  # the interfaces that have a default route
    sysfs: Path = Path("/sys")


@dataclass(frozen=True)
class Network:
    offer: Offer
    interface: str
    host: str  # the IP address at which peers reach this rank's control sockets
    description: str

    @property
    def provider(self) -> str:
        return self.offer.provider


def choose(
    machine: Machine, *, gpu: str | None, loopback: bool, provider: str = "", interface: str = ""
) -> Network:
    """`gpu` is a PCI address. `provider` and `interface` are FI_PROVIDER and EP_INTERFACE."""
    names = [name.strip() for name in interface.split(",") if name.strip()]
    offers = _of_provider(machine, provider.strip())
    if names:
        offers = _on_interfaces(machine, offers, names, provider)
    elif loopback:
        offers = [offer for offer in offers if _is_loopback(offer.address)] or offers
    else:
        offers = [offer for offer in offers if not _is_loopback(offer.address)]
        if not offers:
            raise Error(
                "the ranks are on several machines, but this one has no network interface that is "
                f"up and has an address, other than loopback. It has {_list_interfaces(machine)}"
            )
    best = min(offers, key=lambda offer: _provider_order(offer.provider)).provider
    offers = sorted(
        (offer for offer in offers if offer.provider == best),
        key=lambda offer: (_address_order(machine, offer.address), offer.domain),
    )
    offer = _nearest(machine.sysfs, offers, gpu) if best in RDMA_PROVIDERS and gpu else offers[0]
    host = offer.address or _control_host(machine, names, loopback)
    description = f"libfabric's {best} provider on {offer.device} ({host})"
    if best in TCP_PROVIDERS:
        reason = _why_tcp(machine, loopback, provider, interface)
        description = f"TCP, by {description}: {reason}"
    return Network(offer, offer.device, host, description)


def _of_provider(machine: Machine, wish: str) -> list[Offer]:
    """FI_PROVIDER lists the providers to use or, after a ^, those not to use."""
    names = {name.strip() for name in wish.lower().removeprefix("^").split(",")}
    by_name = bool(wish) and not wish.startswith("^")

    def allows(offer: Offer) -> bool:
        named = bool(names & {offer.provider.lower(), *offer.provider.lower().split(";")})
        return named if by_name else not named and offer.provider in RDMA_PROVIDERS + TCP_PROVIDERS

    offers = [offer for offer in machine.offers if allows(offer) and _is_reachable(offer)]
    if offers:
        return offers
    known = _join(name for name in machine.providers if not name.startswith("ofi_"))
    if wish:
        raise InputError(
            f"FI_PROVIDER is {wish!r}, which leaves no provider that has a device here and can do "
            f"one-sided writes. This libfabric has {known}; unset FI_PROVIDER to let ep choose"
        )
    raise Error(
        "libfabric offers neither efa, verbs nor tcp on any interface that is up. "
        f"It has {known}; FI_PROVIDER can name one of them"
    )


def _is_reachable(offer: Offer) -> bool:
    if not offer.address:
        # Verbs connects by IP address, and TCP without one would listen everywhere.
        return not offer.provider.startswith(("verbs", "tcp", "net"))
    return _is_routable(offer.address)


def _is_routable(address: str) -> bool:
    """A link-local IPv6 address means nothing without the peer's own name for the link."""
    parsed = ipaddress.ip_address(address)
    return not parsed.is_unspecified and not (parsed.version == 6 and parsed.is_link_local)


def _on_interfaces(
    machine: Machine, offers: list[Offer], names: list[str], provider: str
) -> list[Offer]:
    def is_named(offer: Offer) -> bool:
        aliases = (offer.domain, offer.device, offer.address, machine.interfaces.get(offer.address))
        return any(name in aliases for name in names)

    found = [offer for offer in offers if is_named(offer)]
    if not found and _addresses_named(machine, names):
        # These have no IP address, so the name is meant for the control sockets.
        found = [offer for offer in offers if not offer.address]
    if not found:
        usable = _join(
            f"{offer.device} ({offer.address})" if offer.address else offer.device
            for offer in offers
        )
        under = f" with FI_PROVIDER={provider!r}" if provider else ""
        raise InputError(
            f"EP_INTERFACE is {','.join(names)!r}; it must name an interface, an RDMA device or "
            f"an address that is usable here{under}: {usable}"
        )
    return found


def _addresses_named(machine: Machine, names: list[str]) -> list[str]:
    return [
        address
        for address, name in machine.interfaces.items()
        if (name in names or address in names) and _is_routable(address)
    ]


def _control_host(machine: Machine, names: list[str], loopback: bool) -> str:
    addresses = _addresses_named(machine, names) or [
        address
        for address in machine.interfaces
        if _is_routable(address) and _is_loopback(address) == loopback
    ]
    if not addresses:
        raise Error(
            "ranks on other nodes need an IP address to reach this one at, and it has only "
            f"{_list_interfaces(machine)}"
        )
    return min(addresses, key=lambda address: _address_order(machine, address))


def _provider_order(provider: str) -> int:
    known = RDMA_PROVIDERS + TCP_PROVIDERS
    return known.index(provider) if provider in known else len(known)


def _address_order(machine: Machine, address: str) -> tuple[bool, ...]:
    name = machine.interfaces.get(address, "")
    return (
        _is_loopback(address),
        name not in machine.routed,
        name.startswith(_LOCAL_BRIDGES),
        ":" in address,
    )


def _is_loopback(address: str) -> bool:
    return bool(address) and ipaddress.ip_address(address).is_loopback


def _why_tcp(machine: Machine, loopback: bool, provider: str, interface: str) -> str:
    if provider:
        return f"FI_PROVIDER is {provider}"
    if interface:
        return f"EP_INTERFACE is {interface}"
    if loopback:
        return "all ranks are on this machine"
    if devices := sorted(path.name for path in machine.sysfs.glob("class/infiniband/*")):
        return (
            f"libfabric cannot use {_join(devices)} (it needs its verbs or efa provider, and "
            "verbs needs an active port with an IP address)"
        )
    return "there is no RDMA device"


def _nearest(sysfs: Path, offers: list[Offer], gpu: str) -> Offer:
    """The NIC that shares most of the GPU's PCI path, or at least its NUMA node."""
    place = sysfs / "bus/pci/devices" / gpu

    def closeness(offer: Offer) -> tuple[int, bool]:
        nic = sysfs / "class/infiniband" / offer.device / "device"
        if not nic.exists() or not place.exists():
            return 0, False
        shared = Path(os.path.commonpath([nic.resolve(), place.resolve()]))
        return len(shared.parts), _read(nic / "numa_node") == _read(place / "numa_node")

    closest = max(map(closeness, offers))
    by_device: dict[str, Offer] = {}
    for offer in offers:
        if closeness(offer) == closest:
            by_device.setdefault(offer.device, offer)
    # GPUs that are equally near to several NICs take one each.
    return by_device[sorted(by_device)[_ordinal(place) % len(by_device)]]


def _ordinal(place: Path) -> int:
    """A GPU's number among the machine's, whichever of them this process may see."""

    def model(device: Path) -> tuple[str, str]:
        return _read(device / "vendor"), _read(device / "device")

    earlier = (other for other in place.parent.glob("*") if other.name < place.name)
    return sum(model(other) == model(place) for other in earlier)


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _list_interfaces(machine: Machine) -> str:
    return _join(f"{name} ({address})" for address, name in machine.interfaces.items())


def _join(names: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(names)) or "none"
