"""What a case of the self-test finds on one rank, and what that comes to on all."""

import enum
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

import ep
from ep._base.errors import name_ranks

_MOST_CHARACTERS = 4000


class Status(enum.StrEnum):
    """The one that tells most comes first: a crash causes errors on the other ranks."""

    WRONG = "WRONG"
    CRASHED = "CRASHED"
    ERROR = "ERROR"
    TIMED_OUT = "TIMED OUT"
    NOT_RUN = "NOT RUN"
    OK = "OK"
    SKIPPED = "skipped"


@dataclass
class Findings:
    """A wrong result is noted, not raised, so that the ranks stay in step."""

    status: Status = Status.OK
    notes: list[str] = field(default_factory=list)
    figures: dict[str, Any] = field(default_factory=dict)
    output: dict[str, str] = field(default_factory=dict)  # what each rank has printed
    seconds: float = 0
    in_step: bool = True  # False if the rank left the case early
    blames_peer: bool = False

    def wrong(self, note: str) -> None:
        self.status = Status.WRONG
        self.notes.append(note)

    def skip(self, reason: str) -> None:
        self.status = Status.SKIPPED
        self.notes.append(reason)

    def require_close(self, what: str, error: float, limit: float) -> None:
        if not error <= limit:
            self.wrong(f"{what} has the error {error:.1e}; the limit is {limit:.0e}")


Case = Callable[[ep.Group, Findings], None]


def attempt(case: Case, group: ep.Group) -> Findings:
    findings = Findings()
    try:
        with torch.no_grad():
            case(group, findings)
    except Exception as error:
        findings.blames_peer, findings.in_step = isinstance(error, ep.PeerError), False
        findings.notes.append(traceback.format_exc().strip())
        if findings.status is not Status.WRONG:
            findings.status = Status.ERROR
    return findings


def merge(by_rank: Sequence[Findings]) -> Findings:
    """Causes come before their effects. The figures are the first rank's."""
    order = list(Status)
    ranks_by_note: dict[str, list[int]] = {}
    places = [(order.index(own.status), own.blames_peer, rank) for rank, own in enumerate(by_rank)]
    for *_, rank in sorted(places):
        for note in dict.fromkeys(by_rank[rank].notes):
            ranks_by_note.setdefault(note[-_MOST_CHARACTERS:], []).append(rank)
    notes = [
        note if len(ranks) == len(by_rank) else f"{name_ranks(ranks)}: {note}"
        for note, ranks in ranks_by_note.items()
    ]
    status = min((own.status for own in by_rank), key=order.index)
    return Findings(status, notes, by_rank[0].figures)
