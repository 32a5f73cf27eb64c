"""What dispatch and combine must give, in plain torch on the CPU. It uses nothing from ep.

T tokens, H hidden, K top-k, R ranks.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass
class Case:
    """The inputs of all ranks, each as a list by rank."""

    placement: Tensor
    x: list[Tensor]  # [T, H]
    ids: list[Tensor]  # [T, K]
    weights: list[Tensor] | None  # [T, K]
    bias: list[Tensor] | None  # [T, H]
    exact: bool = False
    nodes: Sequence[int] | None = None  # each rank's


@dataclass
class Arrival:
    """A rank's batch, and the `y` and row weights with which it answers."""

    x: Tensor
    weights: Tensor | None
    topk_idx: Tensor | None
    counts: Tensor
    offsets: Tensor | None
    rank_counts: Tensor
    source_rank: Tensor
    source_token: Tensor
    y: Tensor
    y_weights: Tensor | None
    defined: Tensor  # false for surplus rows, which hold anything


def homes(case: Case, ids: Tensor) -> Tensor:
    return torch.where(ids >= 0, case.placement[ids.long()], -1)


def nodes_of(case: Case, home: Tensor) -> Tensor:
    return torch.where(home >= 0, torch.tensor(case.nodes or [0] * len(case.x))[home], -1)


def is_last_on_its_rank(home: Tensor) -> Tensor:
    same = home[:, :, None] == home[:, None, :]
    return (home >= 0) & ~same.triu(1).any(2)


def answer(x: Tensor, expert: Tensor, slot: Tensor | int) -> Tensor:
    """A stand-in for the experts, which tells apart even two slots that name the same one."""
    gain = 0.5 + (expert * 7 + slot * 3) % 23 / 16
    return (x.float() * gain[:, None]).to(x.dtype)


def dispatch(
    case: Case,
    rank: int,
    layout: str,
    align: int = 1,
    capacity: int | None = None,
    static: bool = False,
) -> Arrival:
    """In rank layout a row's answer and its weight are those of the token's last slot here."""
    x, ids = torch.cat(case.x), torch.cat(case.ids).long()
    weights = None if case.weights is None else torch.cat(case.weights).float()
    source_rank = torch.cat([torch.full((len(part),), r) for r, part in enumerate(case.x)])
    source_token = torch.cat([torch.arange(len(part)) for part in case.x])
    home = homes(case, ids)
    here = home == rank
    own_experts = case.placement == rank
    local = (own_experts.cumsum(0) - 1)[ids]
    counts = torch.bincount(local[here], minlength=int(own_experts.sum()))

    if layout == "rank":
        token, slot = (here & is_last_on_its_rank(home)).nonzero().T
        offsets, row, rows = None, torch.arange(len(token)), len(token)
    else:
        token, slot = here.nonzero().T
        expert, order = local[token, slot].sort(stable=True)
        token, slot = token[order], slot[order]
        padded = (counts + align - 1) // align * align
        if layout == "padded":
            capacity = max([0, *padded.tolist()]) if capacity is None else capacity
            padded = torch.full_like(counts, capacity)
        offsets = torch.cat([padded.new_zeros(1), padded.cumsum(0)])
        row = torch.arange(len(token)) + (offsets[:-1] - (counts.cumsum(0) - counts))[expert]
        offsets, rows = offsets.int(), int(offsets[-1])

    size = (capacity or 0) if static or layout == "padded" else rows
    shape = (len(counts), size) if layout == "padded" else (size,)

    def spread(values: Tensor, padding: float) -> Tensor:
        result = values.new_full((math.prod(shape), *values.shape[1:]), padding)
        result[row] = values
        return result.view(*shape, *values.shape[1:])

    defined = torch.arange(math.prod(shape)).view(shape) < rows
    if static and layout == "padded":
        defined = spread(torch.ones(len(row), dtype=torch.bool), False)

    batch_weights = y_weights = None
    if weights is not None:
        batch_weights = y_weights = spread(weights[token, slot], 0)
        if layout == "rank":
            batch_weights = spread(torch.where(here, weights, 0)[token], 0)
    return Arrival(
        x=spread(x[token], 0),
        weights=batch_weights,
        topk_idx=spread(torch.where(here, local, -1)[token], -1) if layout == "rank" else None,
        counts=counts.int(),
        offsets=offsets,
        rank_counts=torch.bincount(source_rank[here.any(1)], minlength=len(case.x)).int(),
        source_rank=spread(source_rank[token], -1),
        source_token=spread(source_token[token], -1),
        y=spread(answer(x[token], ids[token, slot], slot), torch.nan),  # padding must not count
        y_weights=y_weights,
        defined=defined,
    )


def combine(case: Case, rank: int, layout: str) -> Tensor:
    """The promised order, to the bit.

    Each rank adds its products in slot order in f32 and rounds. The source adds the bias, then
    those sums in the order of each rank's last slot, in f32, and rounds once. In an exact case
    it adds the products themselves, in slot order.

    Another node adds its ranks' sums in that same order and rounds, and so counts as one rank.
    """
    x, ids = case.x[rank], case.ids[rank].long()
    home, tokens = homes(case, ids), torch.arange(len(x))
    last = is_last_on_its_rank(home)
    has_row = last if layout == "rank" else home >= 0
    total = torch.zeros(x.shape)
    if case.bias is not None:
        total += case.bias[rank].float()
    sums, node_sums = torch.zeros(2, len(case.x), *x.shape)
    node = nodes_of(case, home)
    remote = node != nodes_of(case, torch.tensor(rank))
    last_term = torch.where(remote, is_last_on_its_rank(node), last)
    for k in range(ids.shape[1]):
        term = answer(x, ids[:, k], k).float()
        if case.weights is not None:
            term = term * case.weights[rank][:, k, None].float()
        if case.exact:
            total += torch.where(has_row[:, k, None], term, 0)
            continue
        so_far = sums[home[:, k], tokens] + torch.where(has_row[:, k, None], term, 0)
        sums[home[:, k], tokens] = so_far
        node_sums[node[:, k], tokens] += torch.where(
            last[:, k, None], so_far.to(x.dtype).float(), 0
        )
        so_far = torch.where(remote[:, k, None], node_sums[node[:, k], tokens], so_far)
        total += torch.where(last_term[:, k, None], so_far.to(x.dtype).float(), 0)
    return total.to(x.dtype)


def quantize(x: Tensor, dtype: torch.dtype, block: int, pow2: bool) -> tuple[Tensor, Tensor]:
    """Rows in an e4m3 format, and their f32 scales."""
    hidden, largest = x.shape[-1], {torch.float8_e4m3fn: 448, torch.float8_e4m3fnuz: 240}[dtype]
    blocks = F.pad(x.float(), (0, -hidden % block)).unflatten(-1, (-(-hidden // block), block))
    scales = blocks.abs().nan_to_num(0, torch.inf).amax(-1).clamp(min=1e-4) / largest
    if pow2:
        scales = scales.double().log2().ceil().exp2().float()
    values = (blocks * (1 / scales)[..., None]).clamp(-largest, largest).flatten(-2)[..., :hidden]
    return values.to(dtype), scales


def pack_exponents(scales: Tensor) -> Tensor:
    """Powers of two as biased exponents, four to an int32, the first in the lowest byte."""
    exponents = (scales.contiguous().view(torch.int32) >> 23).to(torch.uint8)
    padded = F.pad(exponents, (0, -scales.shape[-1] % 4))
    words = torch.from_numpy(padded.numpy().reshape(-1).view("<i4"))
    return words.view(*scales.shape[:-1], padded.shape[-1] // 4)
