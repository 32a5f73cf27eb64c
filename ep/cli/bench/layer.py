"""The whole expert layer: its forward pass, and both passes beside torch's grouped GEMM."""

from collections.abc import Callable

import torch
from torch import Tensor

from ep.cli import machine
from ep.cli.bench import ceilings, grouped_mm
from ep.cli.bench.bench import VARIANTS, Bench
from ep.cli.gloo import gather
from ep.cli.workload import TOLERANCE, Inputs, relative_error

TRAINING = "layer, forward and backward"  # which is never static
_CHECKED_TOKENS = 256  # on each rank
_Step = Callable[[int], tuple[Tensor, ...]]


def _fits(bench: Bench, part: str, needed: int) -> bool:
    if (free := machine.free_bytes(bench.group)) < needed:
        bench.skipped[part] = f"it needs about {needed / 1e9:.0f} GB; {free / 1e9:.0f} GB are free"
    return needed <= free


def _floor(bench: Bench) -> float:
    """Of a forward pass: the arithmetic or the reading of the weights, whichever takes longer."""
    workload = bench.workload
    operations = 2 * bench.rows("expert") * workload.model.weights_per_expert
    arithmetic = operations / ceilings.arithmetic_rate(bench.group, workload.dtype)
    return max(arithmetic, workload.weight_bytes / bench.copy_rate)


def measure_layer(bench: Bench) -> None:
    workload = bench.workload
    if not _fits(bench, "layer", workload.layer_bytes(bench.group.size)):
        return
    bench.step("the layer")
    floor, options = _floor(bench), bench.options("expert")
    del options["layout"]
    experts = workload.experts(bench.exchange)

    def layer(variant: int) -> Tensor:
        return experts.forward(*bench.inputs[variant], **options)

    seconds = bench.time(layer, static=bench.static)
    some = slice(None, None, max(workload.tokens // _CHECKED_TOKENS, 1))
    expected = workload.reference(Inputs(*(tensor[some] for tensor in bench.inputs[0])))
    bench.record(
        ("ep", "expert", "layer"),
        seconds=seconds,
        floor=floor,
        error=max(gather(relative_error(bench.as_timed(layer)(0)[some], expected))),
        crossing_rows=bench.counted_rows(layer),
    )


def measure_training(bench: Bench) -> None:
    """Both contenders have the same exchange and parameters, and give all gradients."""
    workload, exchange = bench.workload, bench.exchange
    obstacle = grouped_mm.obstacle(workload, bench.group.device)
    if not all(gather(all(len(exchange.dispatch(*inputs).x) for inputs in bench.inputs))):
        obstacle = "torch._grouped_mm needs rows on every rank"
    if obstacle:
        bench.skipped["training"] = obstacle
        return
    if not _fits(
        bench, "training", 2 * workload.layer_bytes(bench.group.size) + workload.weight_bytes
    ):
        return
    floor, experts = 3 * _floor(bench), workload.experts(exchange)
    parameters: dict[str, Tensor] = dict(experts.named_parameters())

    def with_torch(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        # Some versions of its weight gradient take only aligned groups.
        align = grouped_mm.ALIGNMENT // x.itemsize
        batch = exchange.dispatch(x, ids, weights, align=align)
        assert batch.offsets is not None
        y = grouped_mm.feed_forward(batch.x, batch.offsets, parameters, workload.model.activation)
        return exchange.combine(y, batch.route, weights=batch.weights)

    def both_passes(layer: Callable[[Tensor, Tensor, Tensor], Tensor]) -> _Step:
        def step(variant: int) -> tuple[Tensor, ...]:
            x, ids, weights = bench.inputs[variant]
            x, weights = x.detach().requires_grad_(), weights.detach().requires_grad_()
            with torch.enable_grad():
                out = layer(x, ids, weights)
            grad = bench.inputs[(variant + 1) % VARIANTS].x
            return out.detach(), *torch.autograd.grad(out, (x, weights, *parameters.values()), grad)

        return step

    steps = {"ep": both_passes(experts), "torch": both_passes(with_torch)}
    bench.step("the layer's gradients")
    idle = exchange.dispatch(*bench.inputs[0]).counts == 0
    error = max(gather(_difference(steps["ep"](0), steps["torch"](0), idle)))
    seconds = dict.fromkeys(steps, 0.0)
    for name in (*steps, *reversed(steps)):  # so that a device that heats up favours neither
        bench.step(f"forward and backward with {name}'s experts")
        seconds[name] += bench.time(steps[name]) / 2
    for name, step in steps.items():
        bench.record(
            (name, "expert", TRAINING),
            seconds=seconds[name],
            floor=floor,
            error=error,
            crossing_rows=bench.counted_rows(step),
            tolerance=2 * TOLERANCE[workload.dtype],  # both sides are rounded
        )
    bench.findings["training"] = {"speed_over_torch": seconds["torch"] / seconds["ep"]}


def _difference(found: tuple[Tensor, ...], expected: tuple[Tensor, ...], idle: Tensor) -> float:
    """By token for the result and x, over all routing weights, and by expert for parameters."""
    out, x, weights, *parameters = zip(found, expected, strict=True)
    for _, theirs in parameters:  # torch promises nothing for an expert without rows
        theirs[idle] = 0
    wholes = [weights, *(pair for stacked in parameters for pair in zip(*stacked, strict=True))]
    pairs = [out, x, *((ours.reshape(1, -1), theirs.reshape(1, -1)) for ours, theirs in wholes)]
    return max(relative_error(ours, theirs.float()) for ours, theirs in pairs)
