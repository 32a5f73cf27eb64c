"""The whole expert layer: its forward pass, and both passes beside torch's grouped GEMM."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

import ep
from ep.bench import grouped_mm
from ep.bench.bench import VARIANTS, Bench, arithmetic_rate, copy_rate
from ep.testing import machine
from ep.testing.gloo import gather
from ep.testing.layers import relative_error

TRAINING = "layer, forward and backward"  # which is never static
_CHECKED_TOKENS = 256  # on each rank


def _floor(bench: Bench) -> float:
    """Of a forward pass: the arithmetic or the reading of the weights, whichever takes longer."""
    workload = bench.workload
    operations = 2 * bench.direct_rows("expert")[0] * workload.model.weights_per_expert
    arithmetic = operations / arithmetic_rate(bench.group, workload.dtype)
    return max(arithmetic, workload.weight_bytes / copy_rate(bench.group))


def measure_layer(bench: Bench) -> None:
    workload = bench.workload
    if bench.skip("layer", machine.shortage(bench.group, workload.layer_bytes(bench.group.size))):
        return
    bench.step("the layer")
    floor, options = _floor(bench), bench.options("expert")
    del options["layout"]
    experts = workload.experts(bench.exchange)

    def layer(variant: int) -> Tensor:
        return experts.forward(*bench.inputs[variant], **options)

    seconds = bench.time(layer, static=bench.static)
    bench.record(("ep", "expert", "layer"), seconds, floor, forward_error(bench, layer), layer)
    if not bench.static:
        bench.report["layer"] = {"kept_megabytes": kept_bytes(bench, experts) / 1e6}


def forward_error(bench: Bench, layer: Callable[[int], Tensor]) -> float:
    some = slice(None, None, max(bench.workload.tokens // _CHECKED_TOKENS, 1))
    expected = bench.workload.reference(*(tensor[some] for tensor in bench.inputs[0]))
    return max(gather(relative_error(bench.as_timed(layer)(0)[some], expected)))


def kept_bytes(bench: Bench, experts: ep.Experts) -> int:
    """The most that any rank keeps for the backward pass, in whole storages."""
    storages: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        if not isinstance(tensor, torch.nn.Parameter):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(note, lambda kept: kept):
        experts(*bench.inputs[0])
    return max(gather(sum(storages.values())))


def both_passes(
    bench: Bench, experts: ep.Experts, layer: Callable[..., Tensor], variant: int
) -> tuple[Tensor, ...]:
    """The result, and the gradients of the inputs and of the experts' parameters."""
    x, ids, weights = bench.inputs[variant]
    x, weights = x.detach().requires_grad_(), weights.detach().requires_grad_()
    with torch.enable_grad():
        out = layer(x, ids, weights)
    grad = bench.inputs[(variant + 1) % VARIANTS].x
    return out.detach(), *torch.autograd.grad(out, (x, weights, *experts.parameters()), grad)


def measure_training(bench: Bench) -> None:
    """Both contenders have the same communicator and parameters, and give all gradients."""
    workload, exchange = bench.workload, bench.exchange
    obstacle = grouped_mm.obstacle(workload, bench.device)
    if not all(gather(min(len(exchange.dispatch(*inputs).x) for inputs in bench.inputs))):
        obstacle = "torch's grouped_mm needs rows on every rank"
    needed = 2 * workload.layer_bytes(bench.group.size) + workload.weight_bytes
    if bench.skip("training", obstacle or machine.shortage(bench.group, needed)):
        return
    floor, experts = 3 * _floor(bench), workload.experts(exchange)
    parameters = dict(experts.named_parameters())

    def with_torch(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        # Some versions of its weight gradient take only aligned groups.
        batch = exchange.dispatch(x, ids, weights, align=grouped_mm.ALIGNMENT // x.itemsize)
        assert batch.offsets is not None
        y = grouped_mm.feed_forward(batch.x, batch.offsets, parameters, workload.model.activation)
        return exchange.combine(y, batch.route, weights=batch.weights)

    steps = {"ep": functools.partial(both_passes, bench, experts, experts)}
    steps["torch"] = functools.partial(both_passes, bench, experts, with_torch)
    bench.step("the layer's gradients")
    idle = exchange.dispatch(*bench.inputs[0]).counts == 0
    error = max(gather(_difference(steps["ep"](0), steps["torch"](0), idle)))
    seconds = dict.fromkeys(steps, 0.0)
    for name in (*steps, *reversed(steps)):  # so that a device that heats up favours neither
        bench.step(f"forward and backward with {name}'s experts")
        seconds[name] += bench.time(steps[name]) / 2
    limit = 2 * workload.tolerance  # both sides are rounded
    for name, step in steps.items():
        bench.record((name, "expert", TRAINING), seconds[name], floor, error, step, tolerance=limit)
    bench.report["training"] = {"speed_over_torch": seconds["torch"] / seconds["ep"]}


def _difference(found: tuple[Tensor, ...], expected: tuple[Tensor, ...], idle: Tensor) -> float:
    """By token for the result and x, over all routing weights, and by expert for parameters."""
    out, x, weights, *parameters = zip(found, expected, strict=True)
    for _, theirs in parameters:  # torch promises nothing for an expert without rows
        theirs[idle] = 0
    wholes = [weights, *(pair for stacked in parameters for pair in zip(*stacked, strict=True))]
    pairs = [out, x, *((ours.reshape(1, -1), theirs.reshape(1, -1)) for ours, theirs in wholes)]
    return max(relative_error(ours, theirs) for ours, theirs in pairs)
