"""Joins the machines of one NVLink domain, such as a GB200 rack, into one node."""

import ctypes
from collections import Counter
from collections.abc import Sequence

import torch

from ep._base import backends
from ep._base.errors import name_ranks
from ep.comm import peers
from ep.comm.channel import Channel
from ep.comm.devices import pci_address
from ep.comm.nodes import Place

_PHASE = "joining the NVLink domains"
_REGISTERED = 3  # NVML_GPU_FABRIC_STATE_COMPLETED


class _FabricInfo(ctypes.Structure):
    """nvmlGpuFabricInfo_v2_t"""

    _fields_ = (
        ("version", ctypes.c_uint),
        ("cluster", ctypes.c_ubyte * 16),
        ("status", ctypes.c_int),
        ("clique", ctypes.c_uint),
        ("state", ctypes.c_ubyte),
        ("health", ctypes.c_uint),
    )


def domain_of(device: torch.device) -> str | None:
    """Equal for GPUs that NVLink switches join, whichever machines they are in."""
    if backends.platform_of(device) != "cuda":
        return None
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
        query = nvml.nvmlDeviceGetGpuFabricInfoV
    except (OSError, AttributeError):  # as in a driver from before such domains
        return None
    if nvml.nvmlInit_v2():
        return None
    gpu, info = ctypes.c_void_p(), _FabricInfo(2 << 24 | ctypes.sizeof(_FabricInfo))
    address = str(pci_address(device)).encode()
    failed = nvml.nvmlDeviceGetHandleByPciBusId_v2(address, ctypes.byref(gpu))
    failed = failed or query(gpu, ctypes.byref(info))
    nvml.nvmlShutdown()
    # The switches within one HGX machine have a cluster of zeros.
    if failed or info.state != _REGISTERED or info.status or not any(info.cluster):
        return None
    return f"{bytes(info.cluster).hex()}/{info.clique}"


def join_nodes(
    nodes: Sequence[int], places: Sequence[Place], domains: Sequence[str | None]
) -> tuple[int, ...]:
    """Only whole machines are joined, and only as far as EP_RANKS_PER_NODE allows."""
    most = min(place.ranks_per_node or len(nodes) for place in places)
    sizes, numbers = Counter[int](), dict[int, int]()
    open_nodes: dict[str | None, int] = {}
    for node in dict.fromkeys(nodes):
        ranks = [rank for rank, own in enumerate(nodes) if own == node]
        is_whole = places.count(places[ranks[0]]) == len(ranks)
        domain = domains[ranks[0]] if is_whole and len({domains[r] for r in ranks}) == 1 else None
        number = open_nodes.get(domain) if domain else None
        if number is None or sizes[number] + len(ranks) > most:
            number = open_nodes[domain] = len(sizes)
        numbers[node] = number
        sizes[number] += len(ranks)
    return tuple(numbers[node] for node in nodes)


def join_domains(channel: Channel, places: Sequence[Place], device: torch.device) -> str | None:
    """Collective. Changes the channel's nodes, or else gives the reason if there was a domain."""
    apart = channel.nodes
    with channel.all_or_none(_PHASE) as domains:
        domains.append(domain_of(device))
    if (joined := join_nodes(apart, places, domains)) == apart:
        return None
    with channel.all_or_none(_PHASE) as refusals:
        if joined.count(joined[channel.rank]) > apart.count(apart[channel.rank]):
            backend = backends.load_backend(backends.platform_of(device))
            if refusal := backend.use_fabric_handles(device.index or 0):
                refusals.append([channel.rank, refusal])
    if refusals:
        first = refusals[0][1]
        return f"on {name_ranks([rank for rank, text in refusals if text == first])} {first}"
    channel.nodes = joined
    if obstacles := peers.find_obstacles(channel, device):
        channel.nodes = apart
        return peers.describe(obstacles)
    return None
