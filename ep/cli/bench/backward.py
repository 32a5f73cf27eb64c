"""The backward passes of dispatch and combine, through autograd."""

from collections.abc import Callable

import torch

from ep.cli.bench.bench import Answer, Bench, scale_rows
from ep.cli.gloo import gather

_Gradients = tuple[torch.Tensor, ...]


def measure_backward(bench: Bench) -> None:
    for layout in ("rank", "expert"):
        for weighted in (False, True):
            _measure_dispatch(bench, layout, weighted)
    _measure_combine(bench, "rank", weighted=False)
    _measure_combine(bench, "expert", weighted=False)
    _measure_combine(bench, "expert", weighted=True)


def _tracked(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().requires_grad_()


def _record(
    bench: Bench,
    name: tuple[str, str, bool],
    backward: Callable[[int], _Gradients],
    floor: float,
    error: float,
) -> None:
    layout, call, weighted = name
    bench.step(f"{call} in {layout} layout")
    bench.record(
        ("ep", layout, f"{call}, weights" if weighted else call),
        seconds=bench.time(backward),
        floor=floor,
        error=error,
        crossing_rows=bench.counted_rows(backward),
    )


def _measure_dispatch(bench: Bench, layout: str, weighted: bool) -> None:
    """The rows' gradient is the stand-in experts' answer, so `x` gets what combine would give."""

    def prepare(variant: int) -> Callable[[], _Gradients]:
        x, ids, weights = bench.inputs[variant]
        y, route, row_weights = bench.run_experts(
            bench.exchange.dispatch(x, ids, weights, layout=layout)
        )
        rows = y if row_weights is None else scale_rows(y, row_weights)
        given = [bench.visible(Answer(rows, route, None)).y]
        inputs = [_tracked(x), *([_tracked(weights)] if weighted else [])]
        with torch.enable_grad():
            batch = bench.exchange.dispatch(inputs[0], ids, *inputs[1:], layout=layout)
        outputs = [batch.x]
        if batch.weights is not None:
            outputs.append(batch.weights)
            given.append(batch.weights.detach())
        return lambda: torch.autograd.grad(outputs, inputs, given, retain_graph=True)

    passes = bench.each_variant(prepare)
    error = bench.error(lambda variant: passes[variant]()[0])
    if weighted:
        _, ids, weights = bench.inputs[0]
        error = max(error, _worst(passes[0]()[1], weights * (ids >= 0)))
    name = (layout, "dispatch's backward from empty()", weighted)
    _record(bench, name, lambda variant: passes[variant](), bench.floor(layout), error)


def _measure_combine(bench: Bench, layout: str, weighted: bool) -> None:
    """The result's gradient is `x`, so `y` gets what dispatch would give, times the weights."""
    batches = [bench.exchange.dispatch(*inputs, layout=layout) for inputs in bench.inputs]

    def prepare(variant: int) -> Callable[[], _Gradients]:
        batch = batches[variant]
        y = _tracked(batch.x)
        weights = _tracked(batch.weights) if weighted and batch.weights is not None else None
        with torch.enable_grad():
            out = bench.exchange.combine(y, batch.route, weights=weights)
        inputs = [y] if weights is None else [y, weights]
        return lambda: torch.autograd.grad(out, inputs, bench.inputs[variant].x, retain_graph=True)

    def proof(variant: int) -> torch.Tensor:
        answer = bench.run_experts(batches[variant], passes[variant]()[0])
        return bench.combine(answer._replace(weights=None) if weighted else answer)

    passes = bench.each_variant(prepare)
    error, floor = bench.error(proof), bench.floor(layout)
    if weighted:
        squares = torch.linalg.vector_norm(batches[0].x, dim=1, dtype=torch.float32) ** 2
        error = max(error, _worst(passes[0]()[1], squares))
        floor += bench.rows(layout) * bench.workload.row_bytes / bench.copy_rate  # reading y
    name = (layout, "combine's backward", weighted)
    _record(bench, name, lambda variant: passes[variant](), floor, error)


def _worst(found: torch.Tensor, expected: torch.Tensor) -> float:
    errors = ((found - expected) / expected.abs().clamp_min(1e-30)).abs().nan_to_num(torch.inf)
    return float(max(gather(float(errors.max()) if errors.numel() else 0.0)))
