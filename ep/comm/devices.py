"""Chooses a rank's device, and names it so that other ranks recognise it."""

from typing import Any

import torch
import torch.distributed as dist

from ep._base import backends
from ep._base.errors import InputError
from ep.comm import launchers, nodes

DeviceLike = torch.device | str | int | None


def choose_device(wanted: DeviceLike, position: int, *, keep_current: bool) -> torch.device:
    if wanted is None:
        wanted = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device("cuda", wanted) if isinstance(wanted, int) else torch.device(wanted)
    except (RuntimeError, TypeError):
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise InputError(f"device is {wanted!r}; it must be 'cpu', 'cuda' or 'cuda:N'")
    backends.load_backend(backends.platform_of(device))
    if device.type == "cpu":
        return torch.device("cpu")

    count = torch.cuda.device_count()
    if (device.index or 0) >= count:
        variable = "HIP_VISIBLE_DEVICES" if torch.version.hip else "CUDA_VISIBLE_DEVICES"
        raise InputError(
            f"device is {wanted!r}, but torch {torch.__version__} sees {count} GPUs; check the"
            f" driver, {variable} and that torch is a GPU build, or use 'cpu'"
        )
    if device.index is not None:
        return device
    if keep_current and torch.cuda.is_initialized():
        return torch.device("cuda", torch.cuda.current_device())
    local_rank = launchers.local_rank()
    if local_rank is None:
        local_rank = dist.get_rank() if dist.is_initialized() else position
    return torch.device("cuda", local_rank % count)


def device_identity(device: torch.device) -> str:
    """Equal for ranks that share a GPU, or a machine's processors, whatever their numbering."""
    if device.type == "cpu":
        return f"cpu of {nodes.machine_identity()}"
    # AMD GPUs without a serial number all have one UUID, and the parts of a MIG GPU one address.
    uuid = torch.cuda.get_device_properties(device).uuid
    return f"{uuid} at {pci_address(device)} of {nodes.machine_identity()}"


def device_kind(device: torch.device) -> str:
    """Equal for devices that read each other's rows alike. AMD's differ in their FP8 formats."""
    if device.type == "cpu" or not torch.version.hip:
        return device.type
    return str(torch.cuda.get_device_properties(device).gcnArchName).partition(":")[0]


def pci_address(device: torch.device) -> str | None:
    if device.type == "cpu":
        return None
    gpu: Any = torch.cuda.get_device_properties(device)  # its stubs lack these fields
    return f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0"
