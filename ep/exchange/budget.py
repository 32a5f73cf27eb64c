"""How much scratch memory an exchange takes.

It keeps to two worst-case rank-layout batches of its largest node, or to `scratch_allowance` if
that is more. A call for which that is too little moves its tokens in windows.
"""

import collections

from ep import _core
from ep.exchange.memory.scratch import Reservation
from ep.exchange.settings import Settings

_ALIGNMENT = 256
_SLACK = 4 * _ALIGNMENT  # for dividing a scratch


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


class Budget:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._node_ranks = max(collections.Counter(settings.nodes).values())
        self._arrival_bytes = settings.row_bytes + _core.note_bytes(settings.top_k, 0)
        self._rows_each = settings.top_k if settings.exact else 1
        self.spans_nodes = settings.node_count > 1
        self.can_be_crowded = self.spans_nodes or settings.exact
        self.bytes = self._for_tokens(settings.max_tokens or 0)

    def _for_tokens(self, tokens: int) -> int:
        settings = self._settings
        two_batches = 2 * self._node_ranks * tokens * self._arrival_bytes
        # Either half of the budget must hold a window of one token. FP8 notes are padded.
        least = 2 * settings.ranks * self._rows_each * (self._arrival_bytes + 64)
        return _aligned(max(max(two_batches, least) + 2 * _SLACK, settings.scratch_allowance))

    def note_tokens(self, tokens: int) -> None:
        """The most on any rank in a call. Rounded down, so that the scratch grows in few steps."""
        dropped_bits = max(tokens.bit_length() - 3, 0)
        self.bytes = max(self.bytes, self._for_tokens(tokens >> dropped_bits << dropped_bits))

    def notes_bytes(self, arrivals: int, scale_words: int = 0) -> int:
        """Scratch memory holds the arrivals' notes, then the rows that are staged."""
        return _aligned(arrivals * _core.note_bytes(self._settings.top_k, scale_words))

    def reservation(self) -> Reservation:
        settings = self._settings
        tokens, ranks, top_k = settings.max_tokens or 0, settings.ranks, settings.top_k
        budget = self._for_tokens(tokens)
        if self.spans_nodes:  # every call ends with done flags, so one copy serves
            worst = ranks * tokens * self._rows_each * (self._arrival_bytes + 64) + _SLACK
            return Reservation(0, min(_aligned(worst), budget), 1, is_rationed=True)
        notes = _aligned(_core.posted_notes_bytes(tokens, top_k, ranks))
        notes = max(notes, self.notes_bytes(ranks * tokens))

        def staging(rows: int) -> int:  # the rest is for the scales of very short FP8 rows
            return _aligned(tokens * (rows * settings.row_bytes + 4) + 16)

        if 2 * top_k <= ranks:
            return Reservation(notes, staging(top_k), 2)
        # With R rows a token, other calls need no scratch of their own.
        allowed = min(staging(self._rows_each), _aligned(budget // 2) - notes)
        return Reservation(notes, max(staging(ranks), allowed), 2)

    def most_bytes(self) -> int:
        """For any calls of up to `max_tokens`."""
        reservation = self.reservation()
        arrivals = self._settings.ranks * (self._settings.max_tokens or 0)
        worst = self.notes_bytes(arrivals) + arrivals * self._rows_each * self._settings.row_bytes
        spare = max(self.bytes - reservation.size, 0)
        growth = 0 if worst <= reservation.copy_bytes else min(worst * 5 // 4, spare)
        return reservation.size + (growth if self.can_be_crowded else growth and max(growth, worst))
