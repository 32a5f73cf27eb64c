"""What `Buffer.get_dispatch_layout` reports. It is for clients: a dispatch counts for itself."""

import torch
from torch import Tensor

from ep.compat.deepep.runtime import Runtime
from ep.exchange.tensors import require_tensor


class Layout:
    """Its tables spare each call some launches."""

    def __init__(self, runtime: Runtime, experts: int) -> None:
        group, device, local = runtime.group, runtime.device, runtime.local_experts(experts)
        runtime.require_set_up("a layout for a new number of experts")
        ranks, nodes = (
            torch.arange(group.size, device=device),
            torch.tensor(group._nodes, device=device),
        )
        # The last row is for skipped slots.
        self._expert_in_rank = torch.arange(experts + 1, device=device)[:, None] // local == ranks
        self._rank_in_node = nodes[:, None] == torch.arange(max(group._nodes) + 1, device=device)
        self._one = torch.ones(1, dtype=torch.int32, device=device)
        if device.type == "cuda":  # any stream may read them
            torch.cuda.current_stream(device).synchronize()

    def count(self, ids: Tensor) -> tuple[Tensor, Tensor | None, Tensor, Tensor]:
        """Tokens for each rank and, if there are several, node; slots for each expert; [T, R]."""
        require_tensor("topk_idx", ids, (None, None), (torch.int32, torch.int64), self._one.device)
        bins = len(self._expert_in_rank)
        # This also keeps a wrong number from faulting the device; the dispatch will name it.
        slots = ids.remainder(bins).long()
        in_rank = self._expert_in_rank[slots].any(1)
        per_expert = self._one.new_zeros(bins)
        per_expert.scatter_add_(0, slots.flatten(), self._one.expand(slots.numel()))
        per_node = None
        if self._rank_in_node.shape[1] > 1:
            per_node = (in_rank[:, :, None] & self._rank_in_node).any(1).sum(0, dtype=torch.int32)
        return in_rank.sum(0, dtype=torch.int32), per_node, per_expert[:-1], in_rank
