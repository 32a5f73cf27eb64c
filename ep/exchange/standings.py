"""Words for the phases of a call, and for where each rank stood when a wait ran out."""

from ep import _core
from ep._base.errors import name_ranks
from ep._core import Phase

PHASE_NAMES = {
    Phase.PLAN: "dispatch",
    Phase.DISPATCH_START: "dispatch's transfer",
    Phase.REDISPATCH: "redispatch, or the backward pass of combine",
    Phase.DISPATCH_END: "the end of dispatch",
    Phase.COMBINE_START: "combine",
    Phase.COMBINE_END: "the end of combine",
}


def describe_standings(failure: _core.Failure, ranks: int, spans_nodes: bool) -> str:
    """No rank can be more than one meeting behind another, so this rank's record tells it all."""
    last = failure.last_meeting
    reached = _describe(failure.at)
    if spans_nodes and failure.at.phase in (Phase.DISPATCH_END, Phase.COMBINE_END):
        reached = f"{_describe(last)}, or later"  # such a wait is not for all ranks
    seen = f"last seen in {_describe(last)}" if last.call else "before the first call"
    groups = {
        reached: [rank for rank in range(ranks) if rank not in failure.missing],
        seen: failure.ranks,
        f"{seen}; may be held up by a late gateway": [
            rank for rank in failure.missing if rank not in failure.ranks
        ],
    }
    return "".join(f"\n  {name_ranks(each)}: {text}" for text, each in groups.items() if each)


def _describe(standing: _core.Standing) -> str:
    return f"call {standing.call}, {PHASE_NAMES[standing.phase]}"
