"""An exchange's settings, as the native endpoint takes them."""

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
    )
