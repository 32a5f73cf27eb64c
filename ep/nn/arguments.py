"""Checks and defaults for the arguments that the layers have in common."""

import math
import numbers

import torch

from ep._base.errors import InputError, require_int
from ep.exchange.exchange import Exchange
from ep.exchange.tensors import require_tensor

Device = torch.device | str | int | None

_MAX_INTERMEDIATE = 1 << 20


def require_exchange(exchange: object) -> Exchange:
    if not isinstance(exchange, Exchange):
        raise InputError(f"exchange is a {type(exchange).__name__}; it must be an ep.Exchange")
    return exchange


def require_intermediate(name: str, value: object) -> int:
    return require_int(name, value, 1, _MAX_INTERMEDIATE)


def require_choice(name: str, value: object, *choices: str) -> str:
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{name} is {value!r}; it must be {' or '.join(map(repr, choices))}")
    return value


def require_factor(name: str, value: object) -> float:
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        factor = float(value)
        if 0 <= factor < math.inf:
            return factor
    raise InputError(f"{name} is {value!r}; it must be a finite number, 0 or more")


def require_tokens(exchange: Exchange, x: object, mask: object) -> None:
    """`x` is [..., H], and `mask` is None or has a bool for each token."""
    leading = x.shape[:-1] if isinstance(x, torch.Tensor) else ()
    require_tensor("x", x, (*leading, exchange.hidden), None, exchange.group.device)
    if mask is not None:
        require_tensor("mask", mask, tuple(leading), (torch.bool,), exchange.group.device)


def static_by_default(exchange: Exchange) -> bool:
    return torch.compiler.is_compiling() or exchange._communicator.is_capturing()


def require_dtype(dtype: object) -> None:
    if dtype is not None and not (isinstance(dtype, torch.dtype) and is_plain(dtype)):
        raise InputError(f"dtype is {dtype!r}; it must be a torch float type of 16 bits or more")


def is_plain(dtype: torch.dtype) -> bool:
    """Whether values of this type need no scales."""
    return dtype.is_floating_point and dtype.itemsize > 1


def choose_device(exchange: Exchange, device: Device) -> Device:
    """By default the exchange's, or under `torch.device("meta")` that."""
    if device is None:
        return "meta" if torch.get_default_device().type == "meta" else exchange.group.device
    return device


def empty_parameter(
    exchange: Exchange, shape: tuple[int, ...], device: Device, dtype: torch.dtype | None
) -> torch.nn.Parameter:
    require_dtype(dtype)
    device = choose_device(exchange, device)
    return torch.nn.Parameter(torch.empty(shape, device=device, dtype=dtype or exchange.dtype))
