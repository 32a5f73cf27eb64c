"""Checks the arguments of each call. It looks at shapes alone, so a compiler can trace it."""

import torch

from ep._base.errors import InputError, require_int
from ep.exchange import fp8
from ep.exchange.along import Way
from ep.exchange.batch import Route
from ep.exchange.request import LAYOUTS, Options
from ep.exchange.settings import MAX_ALIGN, MAX_ROWS, Settings
from ep.exchange.tensors import require_tensor

_ID_DTYPES = (torch.int32, torch.int64)
_SCALE_DTYPES = (torch.float32, torch.int32)


class Checks:
    def __init__(
        self,
        name: str,
        settings: Settings,
        device: torch.device,
        local_experts: int,
        fp8_dtype: torch.dtype | None,
    ) -> None:
        self._name = name
        self._settings = settings
        self._device = device
        self._local_experts = local_experts
        self._fp8_dtype = fp8_dtype

    def rows(self, name: str, value: torch.Tensor, rows: tuple[int | None, ...]) -> torch.Tensor:
        """Under autocast, any float type is cast to the exchange's."""
        dtype, device = self._settings.dtype, self._device
        other = isinstance(value, torch.Tensor) and value.dtype is not dtype
        if other and value.is_floating_point() and torch.is_autocast_enabled(device.type):
            value = value.to(dtype)
        return require_tensor(name, value, (*rows, self._settings.hidden), (dtype,), device)

    def payload(
        self, x: torch.Tensor, tokens: int | None, quantize: object, scales: torch.Tensor | None
    ) -> tuple[torch.Tensor, int]:
        """The rows to send, and the code of their FP8 format."""
        hidden, device = self._settings.hidden, self._device
        if quantize is None and scales is None:
            return self.rows("x", x, (tokens,)), 0
        if self._fp8_dtype is None:
            raise fp8.absence_on(device)
        if scales is None:
            return self.rows("x", x, (tokens,)), fp8.choose_format(quantize, None, hidden).code()
        require_tensor("x, which has scales,", x, (tokens, hidden), (self._fp8_dtype,), device)
        require_tensor("scales", scales, (x.shape[0], None), _SCALE_DTYPES, device)
        format = fp8.choose_format(quantize, scales, hidden)
        shape = (x.shape[0], format.sent_words(hidden))
        require_tensor("scales", scales, shape, (format.scale_dtype,), device)
        return x, format.code()

    def routing(self, tokens: int, ids: torch.Tensor, weights: torch.Tensor | None) -> None:
        settings = self._settings
        if tokens > settings.token_limit:
            raise InputError(
                f"x has {tokens} rows; this exchange's limit is {settings.token_limit}"
            )
        slots = (tokens, settings.top_k)
        require_tensor("topk_idx", ids, slots, _ID_DTYPES, self._device)
        if weights is not None:
            require_tensor("topk_weights", weights, slots, None, self._device)

    def options(
        self,
        layout: str,
        align: int,
        static: bool,
        max_tokens: int | None,
        capacity: int | None,
        code: int,
    ) -> Options:
        settings = self._settings
        if not isinstance(layout, str) or layout not in LAYOUTS:
            raise InputError(f"layout is {layout!r}; it must be 'expert', 'rank' or 'padded'")
        align = require_int("align", align, 1, MAX_ALIGN)
        if layout == "rank" and align != 1:
            raise InputError(f"align is {align}; in rank layout it must be 1")
        if layout == "rank" and settings.exact:
            raise InputError("layout is 'rank'; with exact=True it must be 'expert' or 'padded'")
        if max_tokens is not None:
            most = settings.max_tokens if static else None
            most = settings.token_limit if most is None else most
            max_tokens = require_int("max_tokens", max_tokens, 0, most)
        elif static:
            max_tokens = settings.max_tokens
        if capacity is not None:
            capacity = require_int("capacity", capacity, 0, MAX_ROWS)
        elif static and max_tokens is not None:
            capacity = self._default_capacity(layout, align, max_tokens)
        if layout == "padded" and capacity is not None:
            settings.checked_rows(self._local_experts * capacity)
            if capacity % align:
                raise InputError(f"capacity is {capacity}; it must be a multiple of align, {align}")
        return Options(layout, align, static, max_tokens, capacity, code)

    def _default_capacity(self, layout: str, align: int, max_tokens: int) -> int:
        tokens = self._settings.ranks * max_tokens
        if layout == "expert":
            return tokens * self._settings.top_k + self._local_experts * (align - 1)
        return (tokens + align - 1) // align * align

    def way(self, route: Route) -> Way:
        if not isinstance(route, Route):
            raise InputError(f"route is a {type(route).__name__}; it must be a batch's `route`")
        if route.exchange != self._name:
            raise InputError(
                "route comes from another exchange; it must come from this one's dispatch"
            )
        plan, arrivals = route.plan, route.arrivals
        if plan.device != self._device or arrivals.device != self._device:
            raise InputError(f"route is on {plan.device}; it must be on {self._device}")
        if plan.dtype is not torch.int32 or arrivals.dtype is not torch.int32:
            raise InputError("route's tensors have been cast; they must stay as dispatch made them")
        return Way(plan, arrivals, route.tie, route.exchange, route.layout, route.static)

    def row_weights(self, weights: torch.Tensor, route: Route) -> None:
        if route.layout == "rank" and isinstance(weights, torch.Tensor) and weights.ndim == 2:
            raise InputError(
                f"weights has shape {list(weights.shape)}; it must have one value a row. In rank"
                " layout, apply batch.weights to y yourself and pass weights=None"
            )
        require_tensor("weights", weights, route.rows, None, self._device)

    def slot_values(self, values: torch.Tensor, route: Route) -> None:
        shape = (*route.rows, self._settings.top_k) if route.layout == "rank" else route.rows
        require_tensor("w", values, shape, None, self._device)

    def out(self, out: torch.Tensor, route: Route) -> None:
        shape = (route.tokens, self._settings.hidden)
        require_tensor("out", out, shape, (self._settings.dtype,), self._device)
        if out.requires_grad and out.is_leaf and torch.is_grad_enabled():
            raise InputError("out requires a gradient; it must not, since it is overwritten")
