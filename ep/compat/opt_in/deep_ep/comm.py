"""What DeepEP 2.5 has in common between its buffers."""

from ep.compat.deepep.elastic import get_logical_domain_size, get_physical_domain_size
from ep.compat.deepep.ep_buffer import EPBuffer

__all__ = [
    "barrier",
    "destroy_all_managed_nccl_comm",
    "get_comm_stream",
    "get_logical_domain_size",
    "get_physical_domain_size",
]

barrier, get_comm_stream = EPBuffer.barrier, EPBuffer.get_comm_stream


def destroy_all_managed_nccl_comm() -> None:
    """The drop-in makes no NCCL communicator."""
