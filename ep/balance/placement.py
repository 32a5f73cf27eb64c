"""Placements: the rank of each expert."""

import math


def chunk_placement(experts: int, ranks: int) -> tuple[int, ...]:
    """As `torch.chunk` cuts, and so as a DTensor is sharded."""
    each = math.ceil(experts / ranks)
    return tuple(expert // each for expert in range(experts))
