"""Words for the faults that the kernels find, or that a static call can only report later."""

from ep import _core
from ep._base.errors import InputError
from ep._core import Cause
from ep.exchange.settings import Settings

PEERS_KNOW = "_ep_peers_know"  # marks an error, so that it is not sent to them twice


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


def explain_refusal(refusal: _core.Refusal, settings: Settings) -> InputError:
    cause = explain_cause(refusal.cause, refusal.value, refusal.limit, settings)
    return InputError(f"an earlier static call failed on rank {refusal.rank}: {cause}")
