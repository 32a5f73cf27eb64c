"""One layer's experts, on the parameters that vLLM has made and loaded.

T tokens, H hidden, K top-k.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ep.balance import replicas
from ep.compat.vllm.config import refusal
from ep.exchange import fp8
from ep.exchange.exchange import Exchange
from ep.gemm.activations import Activation
from ep.moe.operands import Precision, Projection
from ep.nn.activations import up_projection
from ep.nn.experts import run_experts


class Experts:
    """Making it, and each call, is collective."""

    def __init__(
        self, exchange: Exchange, intermediate: int, activation: Activation, precision: str | None
    ) -> None:
        device = exchange.group.device
        if precision and fp8.weights_dtype(device) is not torch.float8_e4m3fn:
            gpu = fp8.architecture(device)
            raise refusal(f"the experts are e4m3fn, which {gpu} lacks", "they must be plain")
        self.exchange, self.activation = exchange, activation
        self._precision = Precision(fp8.PACKED) if precision else Precision()
        _, outputs = up_projection(activation, intermediate)
        replicas.reserve(exchange._experts_layer, outputs, intermediate)

    def __call__(
        self,
        layer: Any,
        inputs: tuple[Tensor, Tensor, Tensor],
        max_tokens: int,
        part: int = 0,
        parts: int = 1,
    ) -> Tensor:
        """[T, H], with zeros outside this rank's part. vLLM's all-reduce then gathers the parts.

        Args:
            layer: has the parameters. They are read in each call, since vLLM may replace them.
            inputs: the tokens [T, H], their experts [T, K] and their weights [T, K].
            max_tokens: the most tokens that any rank sends, which all ranks must give alike.
            part, parts: so many ranks have these same inputs, and each sends one part.
        """
        exchange, tokens = self.exchange, len(inputs[0])
        start, stop = tokens * part // parts, tokens * (part + 1) // parts
        x, ids, weights = (each[start:stop] for each in inputs)
        # By size, and not by whether this rank is capturing: its peers may be warming up.
        static = exchange.max_tokens is not None and max_tokens <= exchange.max_tokens
        bound = max_tokens if static else None
        options = exchange._options("expert", 1, static, bound, None, None, None, True)
        up, down = (_projection(layer, name) for name in ("w13", "w2"))
        how = self.activation, None, options, self._precision
        out = run_experts(exchange, (x, ids, weights.float(), None), up, down, *how)
        return out if parts == 1 else F.pad(out, (0, 0, start, tokens - stop))


def _projection(layer: Any, name: str) -> Projection:
    scales, bias = (getattr(layer, f"{name}_{each}", None) for each in ("weight_scale_inv", "bias"))
    return Projection(getattr(layer, f"{name}_weight"), scales, bias)
