"""The memory in which a rank holds replicas of other ranks' experts. All layers share it."""

import torch
from torch import Tensor

ALIGNMENT = 256


class ReplicaMemory:
    """Peers write weights into its first half, and read gradients from its second."""

    def __init__(self, memory: Tensor, addresses: list[int]) -> None:
        self.bytes, self.size = memory, len(memory) // 2
        with torch.inference_mode(False):
            self.addresses = torch.tensor(addresses, device=memory.device)  # each rank's
