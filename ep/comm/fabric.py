"""The transport between nodes: which network a rank uses, and the proxy thread on it."""

import dataclasses
import functools
import os
import time
from collections.abc import Sequence
from pathlib import Path

import torch

from ep import _core
from ep._base.backends import load_backend, load_fabric, platform_of
from ep._base.errors import Error, InputError
from ep.comm.devices import pci_address
from ep.comm.networks import TCP, Machine, Network, Offer, choose

__all__ = ["Network", "Proxy", "choose_network", "survey"]

# Python sees Ctrl-C between two waits of this length.
_SLICE_SECONDS = 0.1
_PROBE_SECONDS = 10.0

# Before Linux 5.13, EFA would abort a process that forks, as a DataLoader does. It reads this once,
# and MPI may start it before ep does. With the other variable it would refuse to open.
if "RDMAV_HUGEPAGES_SAFE" not in os.environ:
    os.environ.setdefault("FI_EFA_FORK_SAFE", "1")


def choose_network(device: torch.device, loopback: bool = False) -> Network:
    """`loopback` says that all ranks share one machine and one network namespace."""
    provider, interface = (os.environ.get(name, "") for name in ("FI_PROVIDER", "EP_INTERFACE"))
    network = _choose_network(device, loopback, provider, interface)
    if (wish := os.environ.get("EP_GPUDIRECT", "").strip()) not in ("", "0", "1"):
        raise InputError(f"EP_GPUDIRECT is {wish!r}; it must be 0, 1 or unset")
    if not _is_gpu(device):
        return network
    obstacle = "EP_GPUDIRECT is 0" if wish == "0" else _try_direct(network, device)
    if obstacle and wish == "1":
        raise Error(f"EP_GPUDIRECT is 1, but {obstacle}")
    return dataclasses.replace(network, is_direct=not obstacle, obstacle=obstacle)


def _is_gpu(device: torch.device) -> bool:
    return device.type != "cpu"


@functools.cache
def _try_direct(network: Network, device: torch.device) -> str:
    """Why the NICs cannot use that GPU's memory. Each must write within it, and bring the bytes."""
    if network.provider == TCP:
        return "TCP cannot reach GPU memory"
    backend, index = load_backend(platform_of(device)), device.index or 0
    try:
        if obstacle := backend.rdma_obstacle(index):
            return obstacle
        buffers = backend.create_device_buffers(index, _core.PROBE_BYTES)
    except (RuntimeError, MemoryError) as error:
        return f"the GPU gives no memory for RDMA ({error})"
    for offer in network.offers:
        try:
            load_fabric().probe(_core.Offer(*offer), _PROBE_SECONDS, buffers)
        except RuntimeError as error:
            return f"{offer.device} cannot use GPU memory ({error})"
    return ""


@functools.cache
def _choose_network(device: torch.device, loopback: bool, provider: str, interface: str) -> Network:
    choose_on = functools.partial(
        choose, gpu=pci_address(device), loopback=loopback, provider=provider, interface=interface
    )
    network = choose_on(machine := survey())
    if not (problem := _try_without_ip(network)):
        return network
    offers = [offer for offer in machine.offers if not offer.is_verbs_without_ip]
    network = choose_on(dataclasses.replace(machine, offers=offers, libfabric_problem=problem))
    if problem in network.description:
        return network
    return dataclasses.replace(network, description=f"{network.description}, since {problem}")


def _try_without_ip(network: Network) -> str:
    """libfabric offers such ports even in the releases that cannot connect them."""
    for offer in network.offers:
        try:
            if offer.is_verbs_without_ip:
                load_fabric().probe(_core.Offer(*offer), _PROBE_SECONDS)
        except RuntimeError as error:
            return (
                f"libfabric cannot write through {offer.device} without an IP address ({error}). "
                "Give the InfiniBand ports addresses (IPoIB), or install a later libfabric"
            )
    return ""


def survey() -> Machine:
    """What libfabric and the kernel offer here."""
    fabric = load_fabric()
    try:
        interfaces = {each.address: each.name for each in fabric.interfaces()}
    except RuntimeError as error:
        raise Error(f"the networks of this machine cannot be listed: {error}") from error
    offers = [Offer(TCP, name, address) for address, name in interfaces.items()]
    providers, problem = [], ""
    try:
        offers += [Offer(each.provider, each.domain, each.address) for each in fabric.offers()]
        providers = fabric.providers()
    except RuntimeError as error:
        problem = str(error)
    routed = _interfaces_with_default_route()
    return Machine(offers, providers, interfaces, routed, libfabric_problem=problem)


def _interfaces_with_default_route() -> list[str]:
    try:
        lines = Path("/proc/net/route").read_text().splitlines()[1:]
    except OSError:
        return []
    return [route[0] for route in map(str.split, lines) if route[1] == route[7] == "00000000"]


class Proxy:
    """The thread that carries an endpoint's staging buffers. No Python runs in it."""

    def __init__(self, network: Network, port: _core.Port) -> None:
        offers = [_core.Offer(*offer) for offer in network.offers]
        try:
            self._native = load_fabric().create_proxy(offers, port)
        except RuntimeError as error:
            raise Error(
                f"the {network.provider} provider does not open on {network.interface}: "
                f"{error}. FI_PROVIDER and EP_INTERFACE choose another"
                + ", and EP_GPUDIRECT=0 keeps it to host memory"
                * network.is_direct
            ) from error

    def address(self) -> list[str]:
        """Whoever knows it can write to this rank's staging buffers."""
        return self._native.address()

    def connect(self, addresses_by_rank: Sequence[Sequence[str]]) -> None:
        """Starts the thread. It waits for no peer."""
        try:
            self._native.connect(addresses_by_rank)
        except RuntimeError as error:
            raise Error(f"the nodes cannot be connected: {error}") from error

    def problem(self, rank: int) -> str | None:
        """Why the proxy marked that rank gone, if it did."""
        return self._native.problem(rank)

    def forget(self, rank: int) -> None:
        """That rank has left: what it sent still lands, but `close` does not wait for it."""
        self._native.forget(rank)

    def settle(self, seconds: float) -> None:
        """Waits, for at most that long, until the peers have all that this rank sent."""
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            if self._native.settle(min(left, _SLICE_SECONDS)):
                break

    def close(self, seconds: float) -> None:
        """First settles."""
        try:
            self.settle(seconds)
        finally:
            self._native.close()
