"""How much scratch memory a layer takes.

It keeps to two worst-case rank-layout batches of its largest node, or to `scratch_allowance` if
that is more. A call for which that is too little moves its tokens in chunks.
"""

import collections
from typing import NamedTuple

from ep import _core
from ep.exchange.settings import Settings

_ALIGNMENT = 256
_SLACK = 4 * _ALIGNMENT  # for dividing a scratch
_PADDING = 64  # of an FP8 row's metadata


class Reservation(NamedTuple):
    """What static calls need: the bytes of one copy, and how many there are."""

    metadata: int
    staging: int
    copies: int
    is_rationed: bool = False  # too small for some routings
    posted: int = 0  # of the staging, in which no sums may land

    @property
    def copy_bytes(self) -> int:
        return self.metadata + self.staging

    @property
    def size(self) -> int:
        return self.copies * self.copy_bytes


def budget(settings: Settings, tokens: int) -> int:
    """For calls with that many tokens on a rank."""
    node_ranks, each = max(collections.Counter(settings.nodes).values()), _arrival_bytes(settings)
    two_batches = 2 * node_ranks * tokens * each
    # Either half of the budget must hold a chunk of one token.
    least = 2 * settings.ranks * _rows_each(settings) * (each + _PADDING)
    return _aligned(max(max(two_batches, least) + 2 * _SLACK, settings.scratch_allowance))


def reservation(settings: Settings) -> Reservation:
    tokens, ranks, top_k = settings.max_tokens or 0, settings.ranks, settings.top_k
    most, rows_each = budget(settings, tokens), _rows_each(settings)
    if settings.node_count > 1:  # every call ends with done flags, so one copy serves
        worst = ranks * tokens * rows_each * (_arrival_bytes(settings) + _PADDING) + _SLACK
        return Reservation(0, min(_aligned(worst), most), 1, is_rationed=True)
    posted = _core.posted_metadata_bytes(tokens, top_k, ranks, settings.masks)
    metadata = max(_aligned(posted), _metadata_bytes(settings, ranks * tokens))

    def staging(rows: int) -> int:  # the rest is for the scales of very short FP8 rows
        return _aligned(tokens * (rows * settings.row_bytes + 4) + 16)

    if settings.masks:  # each peer has places of its own
        return Reservation(metadata, staging(1) + staging(ranks * rows_each), 2, posted=staging(1))
    if 2 * top_k <= ranks:
        return Reservation(metadata, staging(top_k), 2)
    # With R rows a token, other calls need no scratch of their own.
    allowed = min(staging(rows_each), _aligned(most // 2) - metadata)
    return Reservation(metadata, max(staging(ranks), allowed), 2)


def most_bytes(settings: Settings) -> int:
    """For any calls of up to `max_tokens`."""
    reserved, tokens = reservation(settings), settings.max_tokens or 0
    arrivals = settings.ranks * tokens
    worst = (
        _metadata_bytes(settings, arrivals) + arrivals * _rows_each(settings) * settings.row_bytes
    )
    if settings.masks:  # other calls never use the reserved scratch
        return reserved.size + (worst + tokens * settings.row_bytes) * 5 // 4
    if worst <= reserved.copy_bytes:
        return reserved.size
    growth = min(worst * 5 // 4, max(budget(settings, tokens) - reserved.size, 0))
    has_chunks = settings.node_count > 1 or settings.exact
    return reserved.size + (growth if has_chunks else growth and max(growth, worst))


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def _rows_each(settings: Settings) -> int:
    return settings.top_k if settings.exact else 1


def _metadata_bytes(settings: Settings, arrivals: int) -> int:
    return _aligned(arrivals * _core.metadata_bytes(settings.top_k, 0))


def _arrival_bytes(settings: Settings) -> int:
    return settings.row_bytes + _core.metadata_bytes(settings.top_k, 0)
