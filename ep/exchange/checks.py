"""The rules for each call's arguments. They look at shapes alone, so a compiler can trace them."""

from typing import NamedTuple

import torch
from torch import Tensor

from ep._base.errors import InputError, require_int
from ep.exchange import fp8
from ep.exchange.settings import MAX_ALIGN, MAX_ROWS, Settings
from ep.exchange.tensors import require_tensor

_LAYOUTS = ("expert", "rank", "padded")
_ID_DTYPES = (torch.int32, torch.int64)
_SCALE_DTYPES = (torch.float32, torch.int32)


class Options(NamedTuple):
    """Of a dispatch, checked. A static call has both of its bounds."""

    layout: str
    align: int
    static: bool
    max_tokens: int | None
    capacity: int | None
    fp8: int


class Checks:
    """Those of rows give them back, under autocast in the exchange's type."""

    def __init__(self, settings: Settings, device: torch.device, local_experts: int) -> None:
        self._settings, self._device = settings, device
        self.local_experts = local_experts
        self.fp8_dtype = fp8.native_dtype(device)

    def options(
        self,
        layout: str,
        align: int,
        static: bool,
        max_tokens: int | None,
        capacity: int | None,
        quantize: object,
        scales: Tensor | None = None,
    ) -> Options:
        settings = self._settings
        if not isinstance(layout, str) or layout not in _LAYOUTS:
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
            settings.checked_rows(self.local_experts * capacity)
            if capacity % align:
                raise InputError(f"capacity is {capacity}; it must be a multiple of align, {align}")
        return Options(layout, align, static, max_tokens, capacity, self.fp8_code(quantize, scales))

    def _default_capacity(self, layout: str, align: int, max_tokens: int) -> int:
        tokens = self._settings.ranks * max_tokens
        if layout == "expert":
            return tokens * self._settings.top_k + self.local_experts * (align - 1)
        return (tokens + align - 1) // align * align

    def fp8_code(self, quantize: object, scales: Tensor | None) -> int:
        if quantize is None and scales is None:
            return 0
        if self.fp8_dtype is None:
            raise fp8.absence_on(self._device)
        if scales is not None:
            require_tensor("scales", scales, (None, None), _SCALE_DTYPES, self._device)
        return fp8.choose_format(quantize, scales, self._settings.hidden).code()

    def dispatch(
        self, x: Tensor, ids: Tensor, weights: Tensor | None, scales: Tensor | None, code: int
    ) -> Tensor:
        x, settings = self.payload(x, None, scales, code), self._settings
        if x.shape[0] > settings.token_limit:
            raise InputError(
                f"x has {x.shape[0]} rows; this exchange's limit is {settings.token_limit}"
            )
        slots = (x.shape[0], settings.top_k)
        require_tensor("topk_idx", ids, slots, _ID_DTYPES, self._device)
        if weights is not None:
            require_tensor("topk_weights", weights, slots, None, self._device)
        return x

    def payload(self, x: Tensor, tokens: int | None, scales: Tensor | None, code: int) -> Tensor:
        if scales is None:
            return self._rows("x", x, (tokens,))
        assert self.fp8_dtype is not None
        hidden, device, format = self._settings.hidden, self._device, fp8.format_of(code)
        require_tensor("x, which has scales,", x, (tokens, hidden), (self.fp8_dtype,), device)
        shape = (x.shape[0], format.sent_words(hidden))
        require_tensor("scales", scales, shape, (format.scale_dtype,), device)
        return x

    def combine(
        self, sizes: Tensor, layout: str, y: Tensor, weights: Tensor | None, bias: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        rows = tuple(sizes.shape)[1:-1]
        y = self._rows("y", y, rows)
        if layout == "rank" and isinstance(weights, Tensor) and weights.ndim == 2:
            raise InputError(
                f"weights has shape {list(weights.shape)}; it must have one value a row. In rank"
                " layout, apply batch.weights to y yourself and pass weights=None"
            )
        if weights is not None:
            require_tensor("weights", weights, rows, None, self._device)
        return y, None if bias is None else self._rows("bias", bias, (sizes.shape[0],))

    def source_weights(self, tokens: int, weights: Tensor, ids: Tensor, sent_ids: Tensor) -> None:
        shape = tokens, self._settings.top_k
        for each in (ids, sent_ids):
            require_tensor("topk_idx", each, shape, (torch.int32, torch.int64), self._device)
        require_tensor("topk_weights", weights, shape, None, self._device)

    def slot_values(self, sizes: Tensor, layout: str, values: Tensor) -> None:
        rows = tuple(sizes.shape)[1:-1]
        shape = (*rows, self._settings.top_k) if layout == "rank" else rows
        require_tensor("w", values, shape, None, self._device)

    def out(self, out: Tensor, tokens: int) -> None:
        shape = (tokens, self._settings.hidden)
        require_tensor("out", out, shape, (self._settings.dtype,), self._device)
        if out.requires_grad and out.is_leaf and torch.is_grad_enabled():
            raise InputError("out requires a gradient; it must not, since it is overwritten")

    def tables(self, plan: Tensor, arrivals: Tensor) -> None:
        if plan.device != self._device or arrivals.device != self._device:
            raise InputError(f"route is on {plan.device}; it must be on {self._device}")
        if plan.dtype is not torch.int32 or arrivals.dtype is not torch.int32:
            raise InputError("route's tensors have been cast; they must stay as dispatch made them")

    def _rows(self, name: str, value: Tensor, rows: tuple[int | None, ...]) -> Tensor:
        dtype, device = self._settings.dtype, self._device
        other = isinstance(value, Tensor) and value.dtype is not dtype
        if other and value.is_floating_point() and torch.is_autocast_enabled(device.type):
            value = value.to(dtype)
        return require_tensor(name, value, (*rows, self._settings.hidden), (dtype,), device)
