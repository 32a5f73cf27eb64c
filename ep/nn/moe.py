"""A whole Mixture-of-Experts layer. T tokens, H hidden, K top-k."""

import torch
from torch import Tensor, nn

from ep._base.errors import InputError
from ep._core import Phase
from ep.exchange.exchange import Exchange
from ep.exchange.fp8 import FP8
from ep.nn import arguments
from ep.nn.activations import Function
from ep.nn.experts import Experts
from ep.nn.formats import DEFAULT_GROUP
from ep.nn.router import Router
from ep.nn.shared import SharedExpert


class MoE(nn.Module):
    """A `router`, this rank's `experts`, and optionally a `shared` expert that sees every token.

    Args:
        router: an `ep.Router`, or any module that maps [T, H] to ids and weights, both [T, K]. The
            default is `ep.Router(exchange)`.
        shared: the intermediate size of a shared expert, or any module from [T, H] to [T, H].

    The other arguments are those of `ep.Experts`.
    """

    def __init__(
        self,
        exchange: Exchange,
        intermediate: int,
        *,
        router: nn.Module | None = None,
        shared: nn.Module | int | None = None,
        activation: str | Function = "swiglu",
        bias: bool = False,
        precision: str | None = None,
        quantize: str | FP8 | None = None,
        quantize_combine: bool = False,
        weight_format: str | None = None,
        weight_group: int = DEFAULT_GROUP,
        engine: str | None = None,
        recompute_dispatch: bool = False,
        device: arguments.Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.exchange = arguments.require_exchange(exchange)
        if router is None:
            router = Router(exchange, device=device, dtype=dtype)
        self.router = _checked_router(router, exchange)
        self.experts = Experts(
            exchange,
            intermediate,
            activation=activation,
            bias=bias,
            precision=precision,
            quantize=quantize,
            quantize_combine=quantize_combine,
            weight_format=weight_format,
            weight_group=weight_group,
            engine=engine,
            recompute_dispatch=recompute_dispatch,
            device=device,
            dtype=dtype,
        )
        if shared is not None and not isinstance(shared, nn.Module):
            size = arguments.require_intermediate("shared, if it is no module,", shared)
            shared = SharedExpert(
                exchange, size, activation=activation, bias=bias, device=device, dtype=dtype
            )
        self.shared = shared

    def forward(
        self,
        x: Tensor,
        mask: Tensor | None = None,
        *,
        static: bool | None = None,
        max_tokens: int | None = None,
        capacity: int | None = None,
    ) -> Tensor:
        """[..., H] to [..., H]. Collective. Tokens whose `mask` [...] is false give zeros.

        The options are those of `ep.Experts.forward`.
        """
        try:
            tokens, ids, weights = self._route(x, mask)
        except Exception as error:
            is_static = arguments.static_by_default(self.exchange) if static is None else static
            self.exchange._experts_layer.refuse(Phase.PLAN, error, bool(is_static))
        out: Tensor = self.experts(
            tokens,
            ids,
            weights,
            shared=self.shared,
            static=static,
            max_tokens=max_tokens,
            capacity=capacity,
        )
        out = out if x.ndim == 2 else out.view(x.shape)
        if mask is not None and self.shared is not None:
            out = torch.where(mask[..., None], out, 0)
        return out

    def _route(self, x: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        router = self.router
        if isinstance(router, Router):  # it needs the sequences and the mask for its loss
            ids, weights = router(x, mask)
            if x.ndim != 2:
                ids, weights = (each.reshape(-1, self.exchange.top_k) for each in (ids, weights))
            return self._tokens(x, mask), ids, weights
        arguments.require_tokens(self.exchange, x, mask)
        tokens = self._tokens(x, mask)
        routing = router(tokens)
        if not isinstance(routing, tuple | list) or len(routing) != 2:
            size = f" of {len(routing)}" if isinstance(routing, tuple | list) else ""
            raise InputError(
                f"the router's result is a {type(routing).__name__}{size}; it must be a pair:"
                " ids and weights"
            )
        ids, weights = routing
        return tokens, ids if mask is None else torch.where(mask.reshape(-1, 1), ids, -1), weights

    def _tokens(self, x: Tensor, mask: Tensor | None) -> Tensor:
        if mask is not None:
            x = torch.where(mask[..., None], x, 0)  # padding may hold NaN
        return x if x.ndim == 2 else x.reshape(-1, self.exchange.hidden)


def _checked_router(router: object, exchange: Exchange) -> nn.Module:
    if not isinstance(router, nn.Module):
        raise InputError(f"router is a {type(router).__name__}; it must be a torch.nn.Module")
    if isinstance(router, Router):
        for name in ("num_experts", "hidden", "top_k"):
            found, wanted = getattr(router.exchange, name), getattr(exchange, name)
            if found != wanted:
                raise InputError(f"router has {name} {found}; it must be the exchange's {wanted}")
    return router
