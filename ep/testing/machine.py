"""What the ranks run on."""

import os
import platform
import re
from pathlib import Path
from typing import Any

import torch

import ep
from ep.comm.devices import device_identity
from ep.comm.nodes import machine_identity
from ep.testing.gloo import gather

_CPU_CACHE_BYTES = 32 << 20
_AMD_CACHE_BYTES = 256 << 20  # torch reports the L2 alone


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{name[1] if name else platform.machine()}, {os.cpu_count()} cores"


def cache_bytes(device: torch.device) -> int:
    if device.type == "cpu":
        return _CPU_CACHE_BYTES
    own = int(torch.cuda.get_device_properties(device).L2_cache_size)
    return max(own, _AMD_CACHE_BYTES) if torch.version.hip else own


def first_ranks_of_devices(group: ep.Group) -> list[int]:
    """Collective, as is all that follows."""
    identities = gather(device_identity(group.device))
    return [rank for rank, own in enumerate(identities) if identities.index(own) == rank]


def shortage(group: ep.Group, needed: float, *, on_each_device: bool = False) -> str | None:
    """Says so if the ranks' devices lack that many bytes, together or each."""
    if group.device.type == "cuda":
        own = torch.cuda.mem_get_info(group.device)[0]
    else:
        own = 1024 * int(re.findall(r"MemAvailable:\s*(\d+)", Path("/proc/meminfo").read_text())[0])
    free = min(gather(own)) * (1 if on_each_device else len(first_ranks_of_devices(group)))
    text = f"it needs about {needed / 1e9:,.1f} GB, and {free / 1e9:,.1f} GB are free"
    return text if free < needed else None


def scratch_bytes(exchange: ep.Exchange) -> int:
    """The most on any rank."""
    return max(gather(exchange._communicator.scratch_bytes))


def summary(group: ep.Group, exchange: ep.Exchange | None = None) -> dict[str, Any]:
    network = group._network if max(group._nodes) > 0 else None
    return {
        "ranks": group.size,
        "nodes": len(set(group._nodes)),
        "machines": len(set(gather(machine_identity()))),
        "network": network and f"{network.provider} on {network.interface}",
        "device": group.device.type,
        "device_name": device_name(group.device),
        "devices": len(first_ranks_of_devices(group)),
        **(
            {"num_sms": exchange.num_sms, "kernel": str(exchange._layer.kernel)} if exchange else {}
        ),
        "ep": ep.__version__,
        "torch": str(torch.__version__),
    }
