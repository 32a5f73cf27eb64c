"""An exchange's settings, as the native endpoint takes them."""

import torch.distributed as dist

from ep import _core
from ep.exchange.settings import Settings
from ep.exchange.switch import KernelKey, choose_kernel, switch_table


def kernel_of(settings: Settings, platform: str) -> KernelKey:
    return choose_kernel(
        platform, settings.ranks, settings.dtype, settings.hidden, settings.node_count
    )


def endpoint_config(
    settings: Settings,
    platform: str,
    rank: int,
    device: int = 0,
    blocks: int = 1,
    timeout: float = 0,
    ranks_on_device: int = 1,
) -> _core.EndpointConfig:
    """The defaults serve to ask for its size."""
    return _core.EndpointConfig(
        device=device,
        rank=rank,
        ranks=settings.ranks,
        hidden=settings.hidden,
        top_k=settings.top_k,
        max_tokens=settings.max_tokens or 0,
        exact=settings.exact,
        kernel=switch_table(platform)[kernel_of(settings, platform)],
        blocks=blocks,
        timeout=timeout,
        placement=settings.placement,
        nodes=settings.nodes,
        # Leaving room for NCCL costs such ranks up to 4%.
        ranks_on_device=ranks_on_device if _may_use_nccl() else 1,
    )


def _may_use_nccl() -> bool:
    """Without a process group, `ep.parallelize` may yet make one."""
    return not dist.is_initialized() or "nccl" in dist.get_backend_config()
