"""DeepEP's interface, served by ep."""

import torch

from ep._base.errors import InputError
from ep.compat.deepep.allocator import (
    BufferAllocator,
    get_num_allocation_alignment,
    get_num_rdma_alignment,
    get_num_tma_alignment,
)
from ep.compat.deepep.buffer import Buffer, Config
from ep.compat.deepep.elastic import (
    ElasticBuffer,
    get_logical_domain_size,
    get_physical_domain_size,
)
from ep.compat.deepep.ep_buffer import EPBuffer
from ep.compat.deepep.events import EventHandle, EventOverlap
from ep.compat.deepep.handles import EPHandle

from . import comm
from .comm import destroy_all_managed_nccl_comm

__version__ = "2.5.0+ep"  # the latest release whose interface this has
__all__ = [
    "BucketBuffer",
    "Buffer",
    "BufferAllocator",
    "Config",
    "EPBuffer",
    "EPHandle",
    "ElasticBuffer",
    "EngramBuffer",
    "EventHandle",
    "EventOverlap",
    "PPBuffer",
    "comm",
    "destroy_all_managed_nccl_comm",
    "get_logical_domain_size",
    "get_num_allocation_alignment",
    "get_num_rdma_alignment",
    "get_num_tma_alignment",
    "get_physical_domain_size",
    "topk_idx_t",
]

topk_idx_t = torch.int64


class _Lacking:
    def __init__(self, *arguments: object, **options: object) -> None:
        raise InputError(f"{type(self).__name__} is not supported by ep's deep_ep")


class BucketBuffer(_Lacking): ...


class EngramBuffer(_Lacking): ...


class PPBuffer(_Lacking): ...
