"""The forward pass of Megatron's experts. Their module and its parameters stay Megatron's."""

from typing import Any

from torch import Tensor, nn

from ep.balance import replicas
from ep.compat.megatron import weights
from ep.compat.megatron.config import activation_of
from ep.exchange.exchange import Exchange
from ep.moe.operands import Precision, in_fp8
from ep.nn.activations import up_projection
from ep.nn.experts import run_experts
from ep.nn.formats import require_precision


class Forward:
    """It takes a rank's own tokens, and does the dispatch and the combine itself."""

    def __init__(
        self, experts: nn.Module, config: Any, exchange: Exchange, precision: str | None
    ) -> None:
        require_precision(precision, exchange, None)
        self.exchange, self.precision, self.activation = exchange, precision, activation_of(config)
        self._experts = experts
        _, outputs = up_projection(self.activation, config.moe_ffn_hidden_size)
        replicas.reserve(exchange._experts_layer, outputs, config.moe_ffn_hidden_size)

    def __call__(self, x: Tensor, topk_idx: Tensor, topk_weights: Tensor) -> tuple[Tensor, None]:
        """The result, and no bias to add. Collective."""
        exchange = self.exchange
        up, down = (weights.projection(self._experts, name) for name in weights.PROJECTIONS)
        places = weights.places_of(topk_idx, len(exchange.local_experts))
        inputs = x, places, topk_weights, None
        options = exchange._options("expert", 1, False, None, None, None, None, True)
        precision = in_fp8(self._experts, static=False) if self.precision else Precision()
        how = self.activation, None, options, precision
        return run_experts(exchange, inputs, up, down, *how), None
