"""This rank's share of a layer's experts.

T tokens, H hidden, I intermediate, E experts, L experts on this rank, K top-k.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from ep.errors import InputError, require_bool
from ep.exchange.batch import Batch
from ep.exchange.exchange import Exchange
from ep.exchange.fp8 import FP8, choose_format
from ep.exchange.tensors import require_tensor
from ep.nn import arguments, data_parallel
from ep.nn.activations import Activation, activate, find_activation
from ep.nn.failures import refusing_combine
from ep.nn.linear import linear
from ep.nn.numbering import numbered_key, stack_own_experts


class Experts(nn.Module):
    """Gated feed-forward experts: dispatch, two GEMMs each, combine.

    The parameters are `gate_up_proj` [L, 2I, H] (gate first) and `down_proj` [L, H, I]; with `bias`
    also `gate_up_proj_bias` [L, 2I] and `down_proj_bias` [L, H]. `activation` is "swiglu", "geglu"
    or a function from [rows, 2I] to [rows, I] that treats each row on its own. With `quantize`,
    tokens travel to the experts as FP8, as in `Exchange.dispatch`.
    """

    gate_up_proj: nn.Parameter
    down_proj: nn.Parameter
    gate_up_proj_bias: nn.Parameter | None
    down_proj_bias: nn.Parameter | None

    def __init__(
        self,
        exchange: Exchange,
        intermediate: int,
        *,
        activation: str | Activation = "swiglu",
        bias: bool = False,
        quantize: str | FP8 | None = None,
        device: arguments.Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.exchange = arguments.require_exchange(exchange)
        self.intermediate = arguments.require_intermediate("intermediate", intermediate)
        self.activation = find_activation(activation)
        if quantize is not None:
            choose_format(quantize, None, exchange.hidden)  # to refuse a wrong one now
        self.quantize = quantize
        require_bool("bias", bias)
        for name, shape in self._shapes().items():
            parameter = None
            if bias or not name.endswith("_bias"):
                parameter = arguments.empty_parameter(exchange, shape, device, dtype)
            self.register_parameter(name, parameter)
        self.reset_parameters()

    def _shapes(self) -> dict[str, tuple[int, ...]]:
        experts, hidden = len(self.exchange.local_experts), self.exchange.hidden
        return {
            "gate_up_proj": (experts, 2 * self.intermediate, hidden),
            "down_proj": (experts, hidden, self.intermediate),
            "gate_up_proj_bias": (experts, 2 * self.intermediate),
            "down_proj_bias": (experts, hidden),
        }

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """As `nn.Linear` does. One draw from torch's generator seeds each expert by its number."""
        seed = int(torch.randint(1 << 31, (), device="cpu"))
        if self.gate_up_proj.is_meta:
            return
        device = self.gate_up_proj.device
        generators = [
            torch.Generator(device).manual_seed(seed + expert)
            for expert in self.exchange.local_experts
        ]
        for name, parameter in self.named_parameters(recurse=False):
            bound = (self.intermediate if name.startswith("down") else self.exchange.hidden) ** -0.5
            with data_parallel.filling(parameter) as stacked:
                for local, generator in enumerate(generators):
                    stacked[local].uniform_(-bound, bound, generator=generator)

    def forward(
        self,
        x: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor | None,
        *,
        static: bool | None = None,
        max_tokens: int | None = None,
        capacity: int | None = None,
        shared: Callable[[Tensor], Tensor] | None = None,
    ) -> Tensor:
        """[T, H] to [T, H]: each token's sum of its experts' outputs, weighted. Collective.

        Args:
            static: as in `Exchange.dispatch`. None means while capturing or compiling.
            max_tokens, capacity: as there. They make a static call smaller.
            shared: runs on `x` while the tokens travel, and its result joins the sum.
        """
        exchange = self.exchange
        if not torch.compiler.is_compiling():
            data_parallel.refuse_mixing_by_ddp(self, exchange)
        if static is None:
            static = arguments.static_by_default(exchange)
            if not static:
                max_tokens = capacity = None
        x = _autocast(x, exchange.dtype)
        options: dict[str, Any] = {
            "static": static,
            "max_tokens": max_tokens,
            "capacity": capacity,
            "quantize": self.quantize,
        }

        if shared is None:  # with nothing to overlap, a second stream would only add latency
            batch, bias = exchange.dispatch(x, topk_idx, topk_weights, **options), None
        else:
            pending = exchange.dispatch(x, topk_idx, topk_weights, **options, async_op=True)
            with refusing_combine(exchange, pending.wait):
                bias = require_tensor("shared's result", shared(x), x.shape, None, x.device)
                bias = bias.to(exchange.dtype)
            batch = pending.wait()
        with refusing_combine(exchange, lambda: batch):
            y = self._feed_forward(batch)
        return exchange.combine(y, batch.route, weights=batch.weights, bias=bias)

    def _feed_forward(self, batch: Batch) -> Tensor:
        assert batch.offsets is not None
        offsets, counts = batch.offsets, batch.route.host_counts
        static = batch.route.static
        # A captured graph could not keep its hold on peer-visible memory.
        combiner = None if static else batch.route.exchange
        x = batch.dequantize()
        gate_up = linear(x, *self._operands("gate_up_proj"), offsets, counts, None, combiner)
        inner = activate(self.activation, gate_up, offsets[-1] if static else None)
        return linear(inner, *self._operands("down_proj"), offsets, counts, combiner, None)

    def _operands(self, name: str) -> tuple[Tensor, Tensor | None]:
        """A projection's weights and bias in the exchange's dtype. Autograd casts back."""
        exchange, shapes = self.exchange, self._shapes()

        def checked(name: str) -> Tensor:
            value = getattr(self, name)
            value = require_tensor(name, value, shapes[name], None, exchange.group.device)
            return value.to(exchange.dtype)

        bias = f"{name}_bias"
        return checked(name), None if getattr(self, bias) is None else checked(bias)

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        """Keys carry the global number, so no tool takes different ranks' experts for copies."""
        for name, parameter in self.named_parameters(recurse=False):
            stacked = parameter if keep_vars else parameter.detach()
            for local, expert in enumerate(self.exchange.local_experts):
                destination[numbered_key(prefix + name, expert)] = stacked[local]

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """Rewrites this module's copy of the dictionary to hold shards, and lets torch load it."""
        exchange = self.exchange
        own, total = exchange.local_experts, exchange.num_experts
        for name, parameter in self.named_parameters(recurse=False):
            key = prefix + name
            shard = stack_own_experts(
                state_dict, key, parameter, own, total, missing_keys, error_msgs
            )
            if shard.is_meta and not own:  # `assign=True` must take this rank off meta too
                shard = torch.empty_like(shard, device=exchange.group.device)
            state_dict[key] = shard
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            """torch.distributed.checkpoint follows each key of `state_dict()` as attributes."""
            if name.isdecimal() and int(name) in self.exchange.local_experts:
                local = self.exchange.local_experts.index(int(name))
                parameters = self.named_parameters(recurse=False)
                return SimpleNamespace(**{key: value.detach()[local] for key, value in parameters})
            return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, nn.Parameter):
            data_parallel.refuse_mixing_by_fsdp(name, value, self.exchange)
        super().__setattr__(name, value)

    def extra_repr(self) -> str:
        exchange = self.exchange
        return (
            f"{len(exchange.local_experts)} of {exchange.num_experts} experts,"
            f" hidden={exchange.hidden}, intermediate={self.intermediate}"
        )


def expert_parameters(module: nn.Module) -> list[nn.Parameter]:
    """The parameters that differ from rank to rank, which DDP and FSDP must leave alone.

    Their gradients are sums over the exchange's ranks, where DDP and FSDP give means.
    """
    if not isinstance(module, nn.Module):
        raise InputError(f"module is a {type(module).__name__}; it must be a torch.nn.Module")
    layers = (layer for layer in module.modules() if isinstance(layer, Experts))
    return list(dict.fromkeys(p for layer in layers for p in layer.parameters(recurse=False)))


def _autocast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Anything but a float tensor is left for the exchange, which refuses it on all ranks."""
    if isinstance(x, Tensor) and x.is_floating_point() and torch.is_autocast_enabled(x.device.type):
        return x.to(dtype)
    return x
