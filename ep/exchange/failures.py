"""Words for the faults that the kernels find."""

from ep import _core
from ep._base.errors import InputError, PeerError, name_ranks
from ep._core import Cause, Phase, Status
from ep.exchange import fp8
from ep.exchange.settings import Settings

PHASE_NAMES = {
    Phase.PLAN: "dispatch",
    Phase.DISPATCH_START: "dispatch's transfer",
    Phase.REDISPATCH: "redispatch, or the backward pass of combine",
    Phase.DISPATCH_END: "the end of dispatch",
    Phase.COMBINE_START: "combine",
    Phase.COMBINE_END: "the end of combine",
    Phase.REPLICAS: "the wait for the replicas' weights",
}
_COMBINE_PAYLOADS = ("rows", "rows and weights", "nothing", "weights", "FP8", "FP8 and weights")


def explain_cause(cause: Cause, value: int, limit: int, settings: Settings) -> InputError:
    if cause is Cause.MEMORY:
        return InputError("it ran out of memory in empty()")
    if cause is Cause.TOKENS:
        return InputError(f"x has {value} rows; max_tokens is {limit}")
    if cause is Cause.EXPERT:
        token, k = divmod(limit, settings.top_k)
        return InputError(
            f"topk_idx[{token}, {k}] is {value}; it must be an expert from 0 to"
            f" {settings.num_experts - 1}, or -1 to skip the slot"
        )
    if cause is Cause.ROWS:
        return InputError(f"capacity is {limit}; this routing needs {value} rows")
    if cause is Cause.ARRIVALS:
        return InputError(
            f"max_tokens is {limit // settings.ranks}, which leaves room for {limit} tokens from"
            f" all ranks; {value} came. It must be the most tokens on any rank"
        )
    return InputError("its arguments were wrong, or it lacked memory; that rank's error says which")


def explain_failure(failure: _core.Failure, rank: int) -> PeerError:
    """Any but a lost or late rank, which the control channel knows more about."""
    phase, blamed = PHASE_NAMES[failure.at.phase], name_ranks(failure.ranks)
    if failure.status is Status.CORRUPT:
        cause = f"{blamed} sent counts or places out of bounds in {phase}"
        return PeerError(f"{cause}; the network or that rank is faulty", failure.ranks)
    if failure.status is Status.INTERRUPTED:
        return PeerError(f"this rank was interrupted in {phase}", [rank])
    own, other = failure.calls[rank], failure.calls[failure.ranks[0]]
    return PeerError(
        f"{blamed} made another call: this rank is in {_describe_call(own)},"
        f" and rank {failure.ranks[0]} in {_describe_call(other)}",
        failure.ranks,
    )


def describe_progress(failure: _core.Failure, ranks: int, spans_nodes: bool) -> str:
    """No rank can be more than one handshake behind another, so this rank's record tells it all."""

    def describe(progress: _core.Progress) -> str:
        return f"call {progress.call}, {PHASE_NAMES[progress.phase]}"

    last, reached = failure.last_handshake, describe(failure.at)
    if spans_nodes and failure.at.phase in (Phase.DISPATCH_END, Phase.COMBINE_END):
        reached = f"{describe(last)}, or later"  # such a wait is not for all ranks
    seen = f"last seen in {describe(last)}" if last.call else "before the first call"
    groups = {
        reached: [rank for rank in range(ranks) if rank not in failure.missing],
        seen: failure.ranks,
        f"{seen}; may be held up by a late gateway": [
            rank for rank in failure.missing if rank not in failure.ranks
        ],
    }
    return "".join(f"\n  {name_ranks(each)}: {text}" for text, each in groups.items() if each)


def _describe_call(call: _core.Call) -> str:
    layout = f"{call.layout.name.lower()} layout"
    details = ["for Experts" if call.layout is _core.Layout.INDEXED else layout]
    details.append("weights" if call.weighted else "no weights")
    if call.is_static:
        details.append("static")
    if call.layer:
        details.append(f"layer shape {call.layer}")
    if call.payload and call.phase is Phase.COMBINE_START:
        details.append(f"returning {_COMBINE_PAYLOADS[call.payload]}")
    elif call.payload:
        details.append(f"FP8 {fp8.format_of(call.payload)}")
    signature, route = divmod(call.route, 1 << 48)
    if route:
        details.append(f"route {route}")
    if signature:
        what = (
            "the gradients wanted" if route else "the experts' shapes and types, and lasting copies"
        )
        details.append(f"replicas, with #{signature:04x} for {what}")
    return f"{PHASE_NAMES[call.phase]} ({', '.join(details)})"
