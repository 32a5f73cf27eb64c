"""DeepEP's interface, served by ep."""

import torch

from ep.compat.deepep.buffer import Buffer, Config
from ep.compat.deepep.elastic import (
    ElasticBuffer,
    get_logical_domain_size,
    get_physical_domain_size,
)
from ep.compat.deepep.events import EventHandle, EventOverlap
from ep.compat.deepep.handles import EPHandle

__version__ = "2.1.0+ep"  # the release whose interface this is
__all__ = [
    "Buffer",
    "Config",
    "EPHandle",
    "ElasticBuffer",
    "EventHandle",
    "EventOverlap",
    "get_logical_domain_size",
    "get_physical_domain_size",
    "topk_idx_t",
]

topk_idx_t = torch.int64
