"""The plain sum that both kinds of buffer call combine."""

import warnings

import torch
from torch import Tensor

from ep._base import backends
from ep._base.errors import InputError
from ep.compat.deepep import routes
from ep.compat.deepep.runtime import Path, Runtime, report_errors
from ep.exchange.batch import Route

Bias = Tensor | tuple[Tensor | None, Tensor | None] | None


def sum_rows(
    runtime: Runtime,
    path: Path,
    y: Tensor,
    bias: Bias = None,
    *,
    by_source: tuple[Tensor, Tensor, Tensor] | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`y` may differ from the dispatched rows in length and type."""
    if isinstance(bias, tuple):
        if len(bias) != 2:
            raise InputError(f"bias is a tuple of {len(bias)}; it must be one tensor or two")
        first, second = bias
        if first is not None and second is not None:
            return _with_two_biases(runtime, path, y, first.float() + second)
        bias = second if first is None else first
    # Anything else goes to the route's own exchange, which tells all ranks what is wrong with it.
    if isinstance(y, Tensor) and y.ndim > 1 and y.dtype in backends.NATIVE_DTYPES:
        path = runtime.carrying(path, y.shape[-1], y.dtype)
    exchange, route = path
    result = exchange._combine(y, route, None, bias, out, by_source)
    report_errors(path)
    return result


def _with_two_biases(runtime: Runtime, path: Path, y: Tensor, bias: Tensor) -> Tensor:
    """The kernels take one bias, and only f32 holds the sum of two without another rounding."""
    if y.dtype is torch.float32:
        return sum_rows(runtime, path, y, bias)
    warnings.warn(
        "ep: with two biases, combine moves its rows as f32, which is several times slower. Pass"
        " their sum if one more rounding does no harm",
        RuntimeWarning,
        stacklevel=2,
    )
    rounds_on_rank = path.route.layout != "rank" and not path.exchange.exact
    fits = y.shape[:-1] == path.route.rows
    wide = _rounded_on_rank(path.route, y) if rounds_on_rank and fits else y.float()
    return sum_rows(runtime, path, wide, bias).to(y.dtype)


def _rounded_on_rank(route: Route, y: Tensor) -> Tensor:
    """f32 rows: each token's sum on this rank, rounded to `y`'s type, in its last row; else 0."""
    places = routes.arrivals(route)[0].long()
    wide = y.new_zeros((len(y) + 1, y.shape[1]), dtype=torch.float32)  # -1 names the spare row
    wide[:-1] = y
    sums = wide[places[:, 0]]
    for slot in places.unbind(1)[1:]:
        sums += wide[slot]
    wide.zero_()[places.amax(1)] = sums.to(y.dtype).float()
    return wide[:-1]
