"""Finds the ranks of a machine that cannot use each other's memory."""

import contextlib
import os
from pathlib import Path

import torch

from ep import _core
from ep._base import backends
from ep.comm.channel import Channel
from ep.comm.connection import Message
from ep.comm.devices import device_identity, device_kind, pci_address

_PHASE = "trying the peers' memory"
_PCI_DEVICES = Path("/sys/bus/pci/devices")

# Why the first rank of a pair cannot use the second's memory.
Obstacles = dict[tuple[int, int], str]


def find_obstacles(channel: Channel, device: torch.device) -> Obstacles:
    """Collective, with the same answer on all ranks.

    Each rank maps a segment of each neighbour, since no query covers a GPU that is hidden from it.
    """
    near = [r for r in range(channel.size) if r != channel.rank and not channel.is_remote(r)]
    backend = backends.load_backend(backends.platform_of(device))
    with contextlib.ExitStack() as stack:
        offer = {"device": device_identity(device), "hive": hive_of(device), "size": 0, "token": ""}
        descriptors = []
        with channel.all_or_none(_PHASE):
            if near:
                segment = backend.create_segment(device.index or 0, 1)
                try:
                    handle = segment.share()
                except RuntimeError as error:
                    offer["problem"] = str(error)
                else:
                    offer |= {"size": handle.size, "token": handle.token.hex()}
                    if handle.descriptor >= 0:
                        descriptors.append(handle.descriptor)
                        stack.callback(os.close, handle.descriptor)
        offers = channel.all_gather(offer, _PHASE, descriptors)
        for descriptor in (each for message in offers for each in message.descriptors):
            stack.callback(os.close, descriptor)
        with channel.all_or_none(_PHASE) as obstacles:
            found = _try_neighbours(backend, device, {rank: offers[rank] for rank in near})
            obstacles += ((channel.rank, *each) for each in found.items())
    return {(rank, other): cause for rank, other, cause in obstacles}


def describe(obstacles: Obstacles) -> str:
    (rank, other), cause = min(obstacles.items())
    more = len({frozenset(pair) for pair in obstacles}) - 1
    others = f", nor can {more} more {'pair' if more == 1 else 'pairs'}" if more else ""
    return f"ranks {rank} and {other} cannot share memory ({cause}){others}"


def _try_neighbours(
    backend: _core.Backend, device: torch.device, offers: dict[int, Message]
) -> dict[int, str]:
    found, mapped = {}, []  # all at once, since some GPUs take only so many peers
    known = _known_obstacles(device, offers)
    for rank, message in offers.items():
        offer = message.value
        if cause := offer.get("problem") or known.get(rank):
            found[rank] = cause
            continue
        descriptor = next(iter(message.descriptors), -1)
        handle = _core.SegmentHandle(offer["size"], descriptor, bytes.fromhex(offer["token"]))
        try:
            mapped.append(backend.open_segment(device.index or 0, handle))
        except RuntimeError as error:
            found[rank] = str(error)
    return found


def _known_obstacles(device: torch.device, offers: dict[int, Message]) -> dict[int, str]:
    """Those that mapping might not show, until a kernel faults or reads old rows."""
    if device.type == "cpu" or not offers:
        return {}
    own, hive = device_identity(device), hive_of(device)
    visible = {
        device_identity(torch.device("cuda", index)): index
        for index in range(torch.cuda.device_count())
    }
    found = {}
    for rank, message in offers.items():
        other = message.value["device"]
        if other == own:
            continue
        if other in visible and not torch.cuda.can_device_access_peer(device.index, visible[other]):
            found[rank] = "their GPUs have no peer access"
        elif device_kind(device) == "gfx90a" and (hive is None or hive != message.value["hive"]):
            # The driver lets a peer's stores reach this GPU's L2 cache only over such links.
            found[rank] = "gfx90a GPUs keep their caches coherent only over Infinity Fabric"
    return found


def hive_of(device: torch.device) -> str | None:
    """Equal for AMD GPUs that Infinity Fabric joins."""
    try:
        folder = _PCI_DEVICES / str(pci_address(device))
        hive = (folder / "xgmi_hive_info/xgmi_hive_id").read_text().strip()
    except OSError:
        return None
    return None if hive == "0" else hive
