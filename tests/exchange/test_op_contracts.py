"""torch's own checks of each op: its schema, its autograd, its fake kernel, and its tracing."""

import pytest
import torch
from support import job
from support.pool import on_ranks
from support.trips import make_case, make_exchange, tracked
from torch.utils._python_dispatch import TorchDispatchMode

import ep

# A plan holds its call's number, so two runs differ by a few. Values are far larger than that.
_TOLERANCE = {"atol": 8, "rtol": 1e-9}  # opcheck ignores both if either is 0
_MAGNITUDE = 1e4


class Recorder(TorchDispatchMode):
    """Takes the ops' arguments from real calls."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "ep":
            self.calls.setdefault(op, args)
        return op(*args, **kwargs or {})


def record_calls(group, layout, static, quantize=None):
    """Every token names every expert once, so no row is padding or surplus."""
    settings = {"num_experts": 3, "top_k": 3, "hidden": 16, "max_tokens": 5}
    exchange = make_exchange(group, dtype=torch.float32, **settings)
    case = make_case(exchange, ids=[[[0, 1, 2], [2, 0, 1], [1, 0, 2], [0, 2, 1], [2, 1, 0]]])
    x, weights, bias = (
        tracked(parts[0].to(group.device) * _MAGNITUDE)
        for parts in (case.x, case.weights, case.bias)
    )
    ids = case.ids[0].to(group.device)
    with Recorder() as recorder:
        batch = exchange.dispatch(x, ids, weights, layout=layout, static=static, quantize=quantize)
        exchange.redispatch(x, batch.route, quantize=quantize)
        exchange.combine_weights(batch.weights, batch.route)
        row_weights = None if layout == "rank" else batch.weights
        result = exchange.combine(batch.dequantize(), batch.route, weights=row_weights, bias=bias)
        result.backward(bias.detach())
        if layout == "expert":
            experts = ep.Experts(exchange, 8, bias=True, quantize=quantize)
            experts(x / _MAGNITUDE, ids, weights, static=static).backward(
                bias.detach() / _MAGNITUDE
            )
    assert layout != "expert" or set(recorder.calls) == set(ep.COMMUNICATION_OPS)
    return recorder.calls


def arguments_of(op, given, with_table=True):
    differentiable = op.__name__.split(".")[0] in ("dispatch", "redispatch", "combine", "experts")

    def fresh(value):
        if not isinstance(value, torch.Tensor):
            return value
        return value.detach().clone().requires_grad_(differentiable and value.is_floating_point())

    kept = (with_table or argument.name != "table" for argument in op._schema.arguments)
    return tuple(fresh(v) if keeps else None for keeps, v in zip(kept, given, strict=True))


@pytest.mark.parametrize(
    ("layout", "static"), [("expert", False), ("expert", True), ("rank", False), ("padded", True)]
)
@on_ranks(1)
def test_opcheck(group, layout, static):
    torch.set_deterministic_debug_mode("error")  # words that nobody writes are then alike
    job.cleanup.callback(torch.set_deterministic_debug_mode, "default")
    for op, given in record_calls(group, layout, static).items():
        # A placement's counters are written on purpose, though no schema can say so.
        torch.library.opcheck(op, arguments_of(op, given, with_table=False), **_TOLERANCE)
        checks = ("test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic")
        torch.library.opcheck(op, arguments_of(op, given), test_utils=checks, **_TOLERANCE)


@pytest.mark.parametrize("scale_layout", ["row", "column", "ue8m0"])
@on_ranks(1)
def test_opcheck_with_fp8(group, scale_layout):
    """torch compares FP8 only with no tolerance, which rules out the check of tracing."""
    checks = ("test_schema", "test_autograd_registration", "test_faketensor")
    for static in (False, True):
        calls = record_calls(group, "expert", static, ep.FP8(8, scale_layout=scale_layout))
        for op in (torch.ops.ep.dispatch.default, torch.ops.ep.redispatch.default):
            torch.library.opcheck(op, arguments_of(op, calls[op]), test_utils=checks)
