"""Chooses the provider and the NICs that a rank reaches other nodes through."""

import functools
import ipaddress
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from ep._base.errors import Error, InputError
from ep.comm import nics

TCP = "tcp"  # ep's own; all other providers are libfabric's
# Those that need not be named, best first.
_USUAL_PROVIDERS = ("efa", "verbs;ofi_rxm", TCP)
# Bridges for containers and virtual machines, which lead to no other node.
_LOCAL_BRIDGES = ("docker", "virbr", "br-", "lxcbr", "lxdbr", "podman", "cni")


class Offer(NamedTuple):
    """One way to reach other nodes."""

    provider: str
    domain: str  # an RDMA device, or a network interface
    address: str  # an IP address, or empty

    @property
    def device(self) -> str:
        return self.domain.removesuffix("-rdm")  # EFA adds that

    @property
    def is_verbs_without_ip(self) -> bool:
        return self.provider.startswith("verbs") and not self.address


@dataclass(frozen=True)
class Machine:
    """All that the choice depends on, apart from the user's wishes."""

    offers: Sequence[Offer]
    providers: Sequence[str]  # all of libfabric's, usable or not
    interfaces: dict[str, str]  # by IP address
    routed: Sequence[str] = ()  # the interfaces that have a default route
    sysfs: Path = Path("/sys")
    libfabric_problem: str = ""  # why it offers less than it might

    @functools.cached_property
    def rdma_devices(self) -> dict[str, nics.Nic]:
        return nics.list_nics(self.sysfs)

    def nic(self, offer: Offer) -> nics.Nic:
        return self.rdma_devices.get(offer.device) or nics.Nic(offer.device)


@dataclass(frozen=True)
class Network:
    offers: tuple[Offer, ...]  # one for each NIC; two ranks pair theirs in this order
    host: str  # the IP address at which peers reach this rank's control sockets
    description: str
    is_direct: bool = False  # the NICs read and write GPU memory
    obstacle: str = ""  # why a GPU's rows are staged in host memory instead

    @property
    def summary(self) -> str:
        if self.obstacle:
            return f"{self.description}; rows pass through host memory, since {self.obstacle}"
        return self.description + "; the NICs read and write GPU memory" * self.is_direct

    @property
    def provider(self) -> str:
        return self.offers[0].provider

    @property
    def interface(self) -> str:
        return ",".join(offer.device for offer in self.offers)

    def beside(self, obstacles: Sequence[str]) -> "Network":
        """With every rank's obstacle: all take the direct path, or none."""
        found = [f"on rank {rank} {each}" for rank, each in enumerate(obstacles) if each]
        if self.is_direct and found:
            return replace(self, is_direct=False, obstacle=found[0])
        return self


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
    if names:
        offers.sort(key=lambda offer: _position(machine, offer, names))
    if any(offer.device in machine.rdma_devices for offer in offers):
        offers = _rdma_share(machine, offers, gpu, are_named=bool(names))
    else:  # nothing tells whether an interface that is not named leads to the other nodes
        offers = _one_a_device(offers) if names else offers[:1]
    host = offers[0].address or _control_host(machine, names, loopback)
    where = ", ".join(map(_name, offers))
    description = f"TCP on {where}" if best == TCP else f"libfabric's {best} provider on {where}"
    if best.startswith(TCP):
        description += f": {_why_tcp(machine, loopback, provider, interface)}"
    return Network(tuple(offers), host, description)


def _rdma_share(
    machine: Machine, offers: list[Offer], gpu: str | None, are_named: bool
) -> list[Offer]:
    found = list(dict.fromkeys(map(machine.nic, offers)))
    if not are_named:
        found = nics.without_slow(found)
    # Two ends need one kind of address, so one port without an IP address decides for all.
    with_ip = {offer.device for offer in offers if offer.address}
    by_ip = all(nic.name in with_ip for nic in found if nic.is_infiniband)
    offers = sorted(offers, key=lambda offer: bool(offer.address) != by_ip)
    by_device = {offer.device: offer for offer in _one_a_device(offers)}
    if gpu is not None:
        found = nics.share_of(machine.sysfs, gpu, found)
    elif not are_named:
        found = [max(found, key=lambda nic: nic.rate)]
    return [by_device[nic.name] for nic in found]


def _one_a_device(offers: list[Offer]) -> list[Offer]:
    first: dict[str, Offer] = {}
    for offer in offers:
        first.setdefault(offer.device, offer)
    return list(first.values())


def _of_provider(machine: Machine, wish: str) -> list[Offer]:
    """FI_PROVIDER lists the providers to use or, after a ^, those not to use."""
    names = {name.strip() for name in wish.lower().removeprefix("^").split(",")}
    by_name = bool(wish) and not wish.startswith("^")

    def allows(offer: Offer) -> bool:
        named = bool(names & {offer.provider.lower(), *offer.provider.lower().split(";")})
        return named if by_name else not named and offer.provider in _USUAL_PROVIDERS

    offers = [offer for offer in machine.offers if allows(offer) and _is_reachable(machine, offer)]
    if offers:
        return offers
    if not wish:
        raise Error("this machine has no network interface that is up and has an address")
    known = _join(name for name in machine.providers if not name.startswith("ofi_"))
    raise InputError(
        f"FI_PROVIDER is {wish!r}, which leaves no provider that has a device here and can do "
        f"one-sided writes: {machine.libfabric_problem or f'this libfabric has {known}'}; unset "
        "FI_PROVIDER to let ep choose"
    )


def _is_reachable(machine: Machine, offer: Offer) -> bool:
    if offer.address:
        return _is_routable(offer.address)
    if offer.is_verbs_without_ip:
        # libfabric also lists the own addresses of ports that are down, and RoCE's, which need IP.
        return machine.nic(offer).is_infiniband and machine.nic(offer).is_active
    return not offer.provider.startswith((TCP, "net"))  # it would listen everywhere


def _is_routable(address: str) -> bool:
    """A link-local IPv6 address means nothing without the peer's own name for the link."""
    parsed = ipaddress.ip_address(address)
    return not parsed.is_unspecified and not (parsed.version == 6 and parsed.is_link_local)


def _on_interfaces(
    machine: Machine, offers: list[Offer], names: list[str], provider: str
) -> list[Offer]:
    found = [offer for offer in offers if _position(machine, offer, names) < len(names)]
    if not found and _addresses_named(machine, names):
        # These have no IP address, so the name is meant for the control sockets.
        found = [offer for offer in offers if not offer.address]
    if not found:
        usable = _join(map(_name, offers))
        under = f" with FI_PROVIDER={provider!r}" if provider else ""
        raise InputError(
            f"EP_INTERFACE is {','.join(names)!r}; it must name an interface, an RDMA device or "
            f"an address that is usable here{under}: {usable}"
        )
    return found


def _position(machine: Machine, offer: Offer, names: list[str]) -> int:
    """Among the names, or else after them."""
    aliases = (offer.domain, offer.device, offer.address, machine.interfaces.get(offer.address))
    return next((n for n, name in enumerate(names) if name in aliases), len(names))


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
    known = _USUAL_PROVIDERS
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
    if not machine.rdma_devices:
        return "there is no RDMA device"
    devices = _join(machine.rdma_devices)
    if machine.libfabric_problem:
        return f"{devices} cannot be used, since {machine.libfabric_problem}"
    if any(offer.provider == "cxi" for offer in machine.offers):
        return f"{devices} are used only with FI_PROVIDER=cxi and FI_CXI_ENABLE_WRITEDATA=1"
    return (
        f"libfabric cannot use {devices} (it needs their provider and an active port, which on "
        "RoCE must have an IP address)"
    )


def _name(offer: Offer) -> str:
    return f"{offer.device} ({offer.address})" if offer.address else offer.device


def _list_interfaces(machine: Machine) -> str:
    return _join(f"{name} ({address})" for address, name in machine.interfaces.items())


def _join(names: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(names)) or "none"
