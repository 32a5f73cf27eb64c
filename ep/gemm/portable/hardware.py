"""What the choice of tiles needs to know about a GPU."""

import functools
from typing import NamedTuple

import torch

from ep.gemm.portable import require_triton


class Hardware(NamedTuple):
    nvidia: bool
    sms: int
    shared_bytes: int  # that one program may use
    fp8: tuple[torch.dtype, ...]  # the formats that Triton reads there


@functools.cache
def hardware_of(device: torch.device) -> Hardware | None:
    """None for a device that is no GPU."""
    if device.type != "cuda":
        return None
    require_triton("the portable engine's kernels")
    import triton

    limits = triton.runtime.driver.active.utils.get_device_properties(device.index)
    properties = torch.cuda.get_device_properties(device)
    fp8: tuple[torch.dtype, ...] = (torch.float8_e4m3fn,)
    if not torch.version.hip:
        fp8 = fp8 if (properties.major, properties.minor) >= (8, 9) else ()
    elif properties.gcnArchName.startswith("gfx90a"):
        fp8 = ()
    elif properties.gcnArchName.startswith("gfx942"):
        fp8 += (torch.float8_e4m3fnuz,)
    return Hardware(
        not torch.version.hip, properties.multi_processor_count, limits["max_shared_mem"], fp8
    )
