"""What planning needs to know of a device."""

import contextlib
import functools
import importlib
import platform
from pathlib import Path

import torch

from ep._base import backends
from ep._base.errors import Error

_LEAST_FLUSH_BYTES = 256 << 20  # also covers AMD's last-level cache, which torch does not report


def is_capturing(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def flush_buffer(device: torch.device) -> torch.Tensor:
    """Filling it empties the GPU's caches, as the other layers of a model would."""
    size = max(_LEAST_FLUSH_BYTES, 2 * torch.cuda.get_device_properties(device).L2_cache_size)
    return torch.empty(size, dtype=torch.uint8, device=device)


def architecture(device: torch.device) -> str:
    """AMD's ends in its features, each after a colon."""
    gpu = torch.cuda.get_device_properties(device)
    return str(gpu.gcnArchName) if torch.version.hip else f"sm_{gpu.major}{gpu.minor}"


def local_identities(like: dict[str, object]) -> list[dict[str, object]]:
    """Of this process's devices. The GPUs are left alone unless `like` is a GPU's."""
    count = torch.cuda.device_count() if "architecture" in like else 0
    gpus = [identity(torch.device("cuda", index)) for index in range(count)]
    return gpus or [identity(torch.device("cpu"))]


@functools.cache
def identity(device: torch.device) -> dict[str, object]:
    """Timings hold, and Lt's algorithms are valid, only where all of this is the same."""
    if device.type != "cuda":
        return {"device": _processor(), "torch": str(torch.__version__)}
    gpu = torch.cuda.get_device_properties(device)
    return {
        "device": gpu.name,
        "architecture": architecture(device),
        "multiprocessors": gpu.multi_processor_count,
        "torch": str(torch.__version__),
        "triton": _triton_version(),
        "lt": _lt_version(device),
    }


def _processor() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()


def _triton_version() -> str | None:
    try:
        return str(importlib.import_module("triton").__version__)
    except ImportError:
        return None


def _lt_version(device: torch.device) -> int | None:
    try:
        library = backends.load_gemm_engine(backends.platform_of(device))
        with torch.cuda.device(device):  # hipBLASLt takes memory there to answer
            return library.version()
    except (Error, RuntimeError):
        return None
