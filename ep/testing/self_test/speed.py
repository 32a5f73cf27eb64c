"""A few timings, each of a call whose result is checked."""

import torch

import ep
from ep.testing.gloo import gather
from ep.testing.layers import relative_error
from ep.testing.models import MODELS, Model
from ep.testing.self_test.findings import Findings
from ep.testing.timing import time_calls
from ep.testing.workload import Workload

_SHAPE = "{0.tokens} tokens, hidden {0.model.hidden}, top-{0.model.top_k} of {0.model.experts}"


def large_batch(group: ep.Group, findings: Findings) -> None:
    workload = Workload(MODELS["deepseek-v3"], 4096 if group.device.type == "cuda" else 128)
    with workload.exchange(group) as exchange:
        x, ids, _ = workload.inputs(group)
        batch = exchange.dispatch(x, ids, layout="rank")
        sent = max(gather(exchange.traffic().dispatched)) * workload.row_bytes
        y = exchange.empty(batch.route).copy_(batch.x)
        calls = {
            "dispatch": lambda _: exchange.dispatch(x, ids, layout="rank"),
            "combine": lambda _: exchange.combine(y, batch.route, weights=None),
        }
        findings.notes.append(f"{_SHAPE.format(workload)}, rank layout")
        for name, call in calls.items():
            seconds = time_calls(group.device, call)
            findings.figures[f"{name} µs"] = seconds * 1e6
            findings.figures[f"{name} GB/s a rank"] = sent / seconds / 1e9
        homes = torch.tensor(exchange.placement, device=group.device)[ids]
        copies = (homes.sort().values.diff() != 0).sum(1, keepdim=True) + 1
        error = relative_error(exchange.combine(y, batch.route, weights=None), x.float() * copies)
        findings.require_close("the round trip", error, workload.tolerance)


def small_batch(group: ep.Group, findings: Findings) -> None:
    workload = Workload(MODELS["deepseek-v3"], 8)
    with workload.exchange(group, max_tokens=workload.tokens) as exchange:
        inputs = workload.inputs(group)

        def trip(_: int) -> torch.Tensor:
            batch = exchange.dispatch(*inputs, static=True)
            return exchange.combine(batch.x, batch.route, weights=batch.weights)

        findings.notes.append(f"{_SHAPE.format(workload)}, static")
        findings.figures["round trip µs"] = time_calls(group.device, trip, graph=True) * 1e6
        error = relative_error(trip(0), inputs.x)  # a token's weights add up to 1
        findings.require_close("the round trip", error, workload.tolerance)
        exchange.check()


def layer(group: ep.Group, findings: Findings) -> None:
    size = 2048 if group.device.type == "cuda" else 128
    workload = Workload(Model(2 * size, size, 8 * group.size, 4), size)
    with workload.exchange(group) as exchange:
        experts, inputs = workload.experts(exchange), workload.inputs(group)
        seconds = time_calls(group.device, lambda _: experts(*inputs))
        operations = 2 * workload.tokens * workload.model.top_k * workload.model.weights_per_expert
        findings.notes.append(f"{_SHAPE.format(workload)}, intermediate {size}")
        findings.figures = {"µs": seconds * 1e6, "GFLOP/s a rank": operations / seconds / 1e9}
        error = relative_error(experts(*inputs), workload.reference(*inputs))
        findings.require_close("the layer", error, workload.tolerance)
