"""Finds the ranks at fault. Those that a wait was for may only be held up, or have given up."""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from ep._base.errors import PeerError, name_ranks
from ep.comm.connection import Kind
from ep.comm.control_plane import Peer

_GONE = "exited, closed or gave up"

# What else is known of why a rank is gone.
Cause = Callable[[int], str | None]


class Report(NamedTuple):
    """Why a rank has left a channel. Without `ranks` it has merely closed it."""

    ranks: Sequence[int] = ()  # those at fault
    reporter: int = 0  # the rank whose error `text` is
    text: str = ""


class Diagnosis:
    """Of a wait in `phase` for the `suspects`, from what the peers have sent so far."""

    def __init__(self, peers: dict[int, Peer], suspects: Sequence[int], phase: str) -> None:
        self._peers, self._suspects, self._phase = peers, suspects, phase
        ranks = sorted(peers, key=lambda rank: (rank not in suspects, rank))
        self._left = {
            r: Report(*peers[r].latest[Kind.LEAVE]) for r in ranks if Kind.LEAVE in peers[r].latest
        }
        self.dead = sorted(r for r in peers if peers[r].has_left and r not in self._left)
        self.reports = [report for report in self._left.values() if report.ranks]
        self.relayed: Report | None = None  # a peer's, if the error rests on it

    def gone(self, cause: Cause = lambda rank: None) -> PeerError:
        """For suspects that have left."""
        named = {*self._suspects, *(rank for report in self.reports for rank in report.ranks)}
        ranks = [rank for rank in self.dead if rank in named]
        if self.reports and not ranks:
            closed = [rank for rank, report in self._left.items() if not report.ranks]
            if not (ranks := [rank for rank in self.reports[0].ranks if rank in closed]):
                return self._relay(self.reports[0])
        silent = [rank for rank in self._suspects if rank not in self._left]
        ranks = ranks or self.dead or silent or list(self._suspects)
        text = f"{name_ranks(ranks)} {_GONE} during {self._phase}"
        for rank in ranks:
            if known := cause(rank) or self._peers[rank].connection.problem:
                return PeerError(f"{text}, or cannot be reached (rank {rank}: {known})", ranks)
        return PeerError(text, ranks)

    def late(self, timeout: float, silent: Collection[int], details: str) -> PeerError:
        """For suspects that did not come. Ranks that failed the liveness check come before them."""
        if self.dead:
            return self.gone()
        if self.reports and not set(silent := self.reports[0].ranks) <= set(self._suspects):
            return self._relay(self.reports[0])
        ranks = [rank for rank in self._suspects if rank in silent] or sorted(silent)
        return peers_late(ranks or self._suspects, self._phase, timeout, details)

    def _relay(self, report: Report) -> PeerError:
        self.relayed = report
        if list(report.ranks) == [report.reporter]:
            text = f"rank {report.reporter} {_GONE} during {self._phase}; it reports"
        else:
            text = f"{name_ranks(report.ranks)} made {self._phase} fail;"
            text += f" rank {report.reporter} reports"
        return PeerError(f'{text} "{report.text}"', report.ranks)


def peers_late(ranks: Sequence[int], phase: str, timeout: float, details: str = "") -> PeerError:
    text = f"{name_ranks(ranks)} did not reach {phase} within {timeout:g} s{details}"
    return PeerError(text, ranks)
