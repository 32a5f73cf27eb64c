"""Finds the ranks at fault. Those that a wait was for may only be held up, or have given up."""

import time
from collections.abc import Callable, Collection, Sequence

from ep._base.errors import PeerError, name_ranks
from ep.comm.mesh import Farewell, Mesh
from ep.comm.wire import Kind

ROLL_CALL_SECONDS = 3.0
_GONE = "exited, closed or gave up"

# What else is known of why a rank is gone.
Cause = Callable[[int], str | None]


class Inquiry:
    def __init__(self, mesh: Mesh, suspects: Sequence[int], phase: str) -> None:
        self._mesh = mesh
        self._suspects = suspects
        self._phase = phase
        self.report: Farewell | None = None  # a peer's, if the answer rests on it

    def gone(self, cause: Cause = lambda rank: None) -> PeerError:
        """For suspects that have hung up."""
        self._mesh.pump()
        dead, reports = self._dead(), self._reports()
        named = {*self._suspects, *(rank for report in reports for rank in report.ranks)}
        ranks = [rank for rank in dead if rank in named]
        if reports and not ranks:
            closed = [rank for rank in self._mesh.peers if self._mesh.farewell(rank) == Farewell()]
            ranks = [rank for rank in reports[0].ranks if rank in closed]
            if not ranks:  # this rank has not seen them close
                return self._pass_on(reports[0])
        wordless = [rank for rank in self._suspects if self._mesh.farewell(rank) is None]
        ranks = ranks or dead or wordless or list(self._suspects)
        text = f"{name_ranks(ranks)} {_GONE} during {self._phase}"
        for rank in ranks:
            if known := cause(rank) or self._mesh.peers[rank].problem:
                return PeerError(f"{text}, or cannot be reached (rank {rank}: {known})", ranks)
        return PeerError(text, ranks)

    def late(self, timeout: float, ask: Collection[int], details: str = "") -> PeerError:
        """For suspects that did not come. A rank of `ask` that does not answer is held guiltier."""
        silent = self._call_roll(ask)
        if self._dead():
            return self.gone()
        if reports := self._reports():
            if not set(reports[0].ranks) <= set(self._suspects):
                return self._pass_on(reports[0])
            silent = list(reports[0].ranks)
        ranks = [rank for rank in self._suspects if rank in silent] or silent or self._suspects
        return PeerError(f"{peers_late(ranks, self._phase, timeout)}{details}", ranks)

    def _call_roll(self, ranks: Collection[int]) -> list[int]:
        mesh, deadline = self._mesh, time.monotonic() + ROLL_CALL_SECONDS
        if mesh.is_shut:
            return []
        mesh.tell(ranks, Kind.ROLL_CALL)
        while True:
            left = deadline - time.monotonic()
            mesh.pump()
            silent = [
                r for r in sorted(ranks) if not (mesh.peers[r].is_present or mesh.has_left(r))
            ]
            if not silent or left <= 0 or self._dead() or self._reports():
                return silent
            mesh.pump(left)

    def _dead(self) -> list[int]:
        mesh = self._mesh
        return sorted(r for r, p in mesh.peers.items() if p.has_ended and mesh.farewell(r) is None)

    def _reports(self) -> list[Farewell]:
        """The suspects' come first."""
        ranks = sorted(self._mesh.peers, key=lambda rank: (rank not in self._suspects, rank))
        return [words for words in map(self._mesh.farewell, ranks) if words and words.ranks]

    def _pass_on(self, report: Farewell) -> PeerError:
        self.report = report
        if report.ranks == (report.reporter,):
            text = f"rank {report.reporter} {_GONE} during {self._phase}; it reports"
        else:
            text = f"{name_ranks(report.ranks)} made {self._phase} fail;"
            text += f" rank {report.reporter} reports"
        return PeerError(f'{text} "{report.text}"', report.ranks)


def peers_late(ranks: Sequence[int], phase: str, timeout: float) -> PeerError:
    return PeerError(f"{name_ranks(ranks)} did not reach {phase} within {timeout:g} s", ranks)
