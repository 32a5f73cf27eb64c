"""What a bug report needs to say of this machine."""

import contextlib
import importlib.metadata
import os
import platform
import re
import shutil
from pathlib import Path
from typing import Any

import torch

import ep
from ep._base import backends, rocm
from ep.comm import devices, fabric, nics, peers
from ep.comm.launchers import find_launcher
from ep.exchange.switch import switch_table
from ep.testing import machine

# Only these are shown with their values: any other variable may hold a secret.
_SHOWN = re.compile(
    r"EP_(CPU_ISA|GEMM_(ENGINE|PLANS|TUNE)|INTERFACE|KERNEL_DIR|RANKS_PER_NODE)"
    r"|(CUDA|HIP|ROCR)_VISIBLE_DEVICES|(CUDA|HIP)_LAUNCH_BLOCKING|CUDA_DEVICE_ORDER"
    r"|CUDA_MODULE_LOADING|GPU_(DEVICE_ORDINAL|MAX_HW_QUEUES)|ROCM_PATH"
    r"|HSA_(ENABLE_IPC_MODE_LEGACY|ENABLE_SDMA|FORCE_FINE_GRAIN_PCIE|OVERRIDE_GFX_VERSION|XNACK)"
    r"|PYTORCH_(CUDA_|HIP_)?ALLOC_CONF|PYTORCH_NO_(CUDA|HIP)_MEMORY_CACHING"
    r"|FI_(PROVIDER|CXI_ENABLE_WRITEDATA|EFA_FORK_SAFE|EFA_USE_DEVICE_RDMA)"
)
_NAMED = re.compile(r"(AMD|CUDA|EP|FI|GPU|HIP|HIPBLASLT|HSA|PYTORCH|ROCM|ROCR|TRITON)_|LD_PRELOAD")
_VENDORS = {"cuda": ("NVIDIA", "/dev/nvidiactl"), "hip": ("AMD", "/dev/kfd")}


def vendors() -> list[str]:
    """Of the machine's GPUs, whether or not torch can use them."""
    seen = backends.platform_of(torch.device("cuda")) if torch.cuda.device_count() else None
    return [name for key, (name, file) in _VENDORS.items() if key == seen or Path(file).exists()]


def software() -> dict[str, str]:
    """Nothing here touches a GPU."""
    toolkit = f"HIP {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
    found = {
        "ep": ep.__version__,
        "torch": str(torch.__version__),
        "torch is for": toolkit if torch.version.hip or torch.version.cuda else "the CPU",
        "triton": _version("triton", "triton-rocm", "pytorch-triton-rocm") or "not installed",
        "python": platform.python_version(),
        "system": platform.platform(),
        "mpi4py": _version("mpi4py") or "not installed (needed under mpirun)",
        "mpirun": shutil.which("mpirun") or "not on PATH",
        "launcher": find_launcher() or "none",
    }
    for name in ("nvidia", "amdgpu"):
        with contextlib.suppress(OSError):
            found[f"{name} driver"] = Path(f"/sys/module/{name}/version").read_text().strip()
    if "AMD" in vendors() and not torch.version.hip:
        found["torch is for"] += ", so it cannot use this machine's AMD GPUs"
    if torch.version.hip:
        with contextlib.suppress(RuntimeError):
            found["HIP runtime"] = rocm.library_of("hipGetDevice")
    return found


def _version(*distributions: str) -> str | None:
    for name in distributions:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            return importlib.metadata.version(name)
    return None


def settings() -> dict[str, str]:
    return {
        name: value if _SHOWN.fullmatch(name) else "(set)"
        for name, value in sorted(os.environ.items())
        if _NAMED.match(name)
    }


def network(device: torch.device) -> str:
    """What this rank would use to reach other machines."""
    try:
        return fabric.choose_network(device, loopback=False).summary
    except ep.Error as error:
        return str(error)


def rdma_devices() -> list[dict[str, Any]]:
    return [
        {
            "name": nic.name,
            "pci": nic.place and nic.place.name,
            "Gb/s": nic.rate,
            "infiniband": nic.is_infiniband,
            "active": nic.is_active,
        }
        for nic in nics.list_nics(Path("/sys")).values()
    ]


def _transport() -> str:
    loaded = backends.load_fabric()
    try:
        return f"built, with TCP and libfabric {loaded.version()}"
    except RuntimeError as error:
        return f"built, with TCP alone: {error}"


def libraries() -> dict[str, str]:
    def status(name: str) -> str:
        try:
            if name.endswith("_lt"):
                backends.load_gemm_engine(name.removesuffix("_lt"))
                return "built"
            if name == "cuda_wgmma":
                backends.load_wgmma_engine()
                return "built"
            if name == "fabric":
                return _transport()
            architectures = backends.load_backend(name).architectures()
            return f"built ({architectures}), {len(switch_table(name))} kernel sets"
        except ep.Error as error:
            vendor, _ = _VENDORS.get(name.partition("_")[0], (None, None))
            if vendor is not None and vendor not in vendors():
                return f"not needed, since this machine has no {vendor} GPU"
            return str(error)

    return {name: status(name) for name in backends.LIBRARIES}


def gpus() -> list[dict[str, Any]]:
    """Those that this process sees."""

    def describe(index: int) -> dict[str, Any]:
        gpu, device = torch.cuda.get_device_properties(index), torch.device("cuda", index)
        return {
            "name": gpu.name,
            "architecture": gpu.gcnArchName if torch.version.hip else f"sm_{gpu.major}{gpu.minor}",
            "sms": gpu.multi_processor_count,
            "bytes": gpu.total_memory,
            "pci": devices.pci_address(device),
            "infinity_fabric": peers.hive_of(device) is not None,
            "peer_access": _reachable(index),
        }

    return [describe(index) for index in range(torch.cuda.device_count())]


def _reachable(index: int) -> list[int]:
    others = (other for other in range(torch.cuda.device_count()) if other != index)
    return [other for other in others if torch.cuda.can_device_access_peer(index, other)]


def rank(group: ep.Group) -> dict[str, str]:
    device, reach = group.device, "shared memory"
    if device.type == "cuda":
        reachable = _reachable(device.index)
        backend = backends.load_backend(backends.platform_of(device))
        reach = f"access to GPUs {reachable}" if reachable else "access to no other visible GPU"
        if group._ranks_on_device > 1:
            together = backend.overlaps_processes(device.index)
            reach += "; shared, kernels overlap" if together else "; shared, taking turns (no MPS)"
    if own := {pair: why for pair, why in group._obstacles.items() if pair[0] == group.rank}:
        reach += f"; {peers.describe(own)}"
    if (used := group._network) is not None and max(group._nodes) > 0:
        reach += f"; other nodes by {used.provider} on {used.interface}"
        reach += ", from GPU memory" * used.is_direct
    place = {"rank": str(group.rank), "node": str(group._nodes[group.rank])}
    return place | {"device": str(device), "name": machine.device_name(device), "peers": reach}
