"""The rows that clients dispatch: a tensor of any type, or one-byte rows with their scales."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ep._base import backends
from ep._base.errors import InputError
from ep.compat.deepep.runtime import Path, Runtime, report_errors, require_matrix
from ep.exchange import fp8
from ep.exchange.batch import Batch

Rows = Tensor | tuple[Tensor, Tensor]


@functools.cache
def _format(hidden: int, words: int, by_column: bool) -> fp8.FP8:
    """Scales travel as opaque words, so any block that gives that many of them will do."""
    block = max(-(-hidden // max(words, 1)), fp8.MIN_BLOCK)
    return fp8.FP8(block, scale_layout="column" if by_column else "row")


def _as(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype is dtype else tensor.view(dtype)


class Payload(NamedTuple):
    given: Rows
    x: Tensor
    dtype: torch.dtype  # of the exchange that carries it
    options: dict[str, Any]  # for its dispatch

    @classmethod
    def of(cls, given: Rows, *, by_column: bool = False) -> "Payload":
        if not isinstance(given, tuple):
            x = require_matrix("x", given)
            if x.dtype not in backends.NATIVE_DTYPES:
                x = _as_bfloat16(x)
            return cls(given, x, x.dtype, {})
        if len(given) != 2:
            raise InputError(f"x is a tuple of {len(given)}; it must be rows and their scales")
        x, scales = require_matrix("x[0]", given[0]), given[1]
        if isinstance(scales, Tensor) and scales.ndim == 1:
            scales = scales[:, None]
        if x.itemsize != 1 or require_matrix("x[1]", scales).itemsize != 4:
            raise InputError(
                f"x is a pair of {x.dtype} and {scales.dtype}; it must be rows of one byte an"
                " element, and scales of four"
            )
        options = {
            "quantize": _format(x.shape[1], scales.shape[1], by_column),
            "scales": _as(scales, torch.float32),
        }
        return cls(given, _as(x, fp8.native_dtype(x.device) or x.dtype), torch.bfloat16, options)

    def received(self, batch: Batch) -> Rows:
        """The batch's rows, in the form in which they were given."""
        if not isinstance(self.given, tuple):
            return _as(batch.x, self.given.dtype)
        assert batch.scales is not None
        x, scales = self.given
        received = _as(batch.scales, scales.dtype)
        return _as(batch.x, x.dtype), received if scales.ndim == 2 else received[:, 0]

    def resend(self, runtime: Runtime, path: Path) -> Rows:
        """Along an old route."""
        path = runtime.carrying(path, self.x.shape[1], self.dtype)
        batch = path.exchange.redispatch(self.x, path.route, **self.options)
        report_errors(path)
        return self.received(batch)


def _as_bfloat16(x: Tensor) -> Tensor:
    """A dispatch only copies bytes."""
    if x.shape[1] * x.itemsize % 2:
        raise InputError(f"x has rows of {x.shape[1]} bytes; without scales that must be even")
    return x.contiguous().view(torch.bfloat16)
