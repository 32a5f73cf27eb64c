"""This rank's share of a layer's experts.

T tokens, H hidden, I intermediate, E experts, L experts on this rank, K top-k.
"""

from typing import Any

import torch
from torch import nn

from ep.errors import InputError, require_int
from ep.exchange.batch import Batch
from ep.exchange.exchange import Exchange
from ep.exchange.tensors import require_tensor
from ep.gemm.linear import Groups, expert_linear
from ep.nn.activations import Activation, find_activation

_MAX_INTERMEDIATE = 1 << 20


class Experts(nn.Module):
    """Gated feed-forward experts: dispatch, two GEMMs each, combine.

    The parameters are `gate_up_proj` [L, 2I, H] (gate first) and `down_proj` [L, H, I]; with `bias`
    also `gate_up_proj_bias` [L, 2I] and `down_proj_bias` [L, H]. `activation` is "swiglu", "geglu"
    or a function from [rows, 2I] to [rows, I].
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
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(exchange, Exchange):
            raise InputError(f"exchange is a {type(exchange).__name__}; it must be an ep.Exchange")
        self.exchange = exchange
        self.intermediate = require_int("intermediate", intermediate, 1, _MAX_INTERMEDIATE)
        self.activation = find_activation(activation)
        if device is None:
            device = "meta" if torch.get_default_device().type == "meta" else exchange.group.device
        for name, shape in self._shapes().items():
            parameter = None
            if bias or not name.endswith("_bias"):
                parameter = nn.Parameter(
                    torch.empty(shape, device=device, dtype=dtype or exchange.dtype)
                )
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
        generator = torch.Generator(self.gate_up_proj.device)
        for local, expert in enumerate(self.exchange.local_experts):
            generator.manual_seed(seed + expert)
            for name, parameter in self.named_parameters(recurse=False):
                inputs = self.intermediate if name.startswith("down") else self.exchange.hidden
                parameter[local].uniform_(-(inputs**-0.5), inputs**-0.5, generator=generator)

    def forward(
        self, x: torch.Tensor, topk_idx: torch.Tensor, topk_weights: torch.Tensor | None
    ) -> torch.Tensor:
        """[T, H] to [T, H]: each token's sum of its experts' outputs, weighted. Collective."""
        batch = self.exchange.dispatch(x, topk_idx, topk_weights)
        try:
            y = self._feed_forward(batch)
        except Exception as error:
            self.exchange._abandon(batch.route, error)
        return self.exchange.combine(y, batch.route, weights=batch.weights)

    def _feed_forward(self, batch: Batch) -> torch.Tensor:
        assert batch.offsets is not None
        assert batch.route.host_counts is not None
        (rows,), groups = batch.route.rows, Groups(batch.offsets, batch.route.host_counts.tolist())
        with torch.no_grad():
            gate_up = batch.x.new_empty((rows, 2 * self.intermediate))
            self._linear("gate_up_proj", batch.x, groups, gate_up)
            activated = require_tensor(
                "the activation's result",
                self.activation(gate_up),
                (rows, self.intermediate),
                None,
                gate_up.device,
            )
            activated = activated.to(gate_up.dtype).contiguous()
            y = self._linear("down_proj", activated, groups, self.exchange.empty(batch.route))
        return y

    def _linear(
        self, name: str, x: torch.Tensor, groups: Groups, out: torch.Tensor
    ) -> torch.Tensor:
        def operand(name: str) -> torch.Tensor:
            found = require_tensor(name, getattr(self, name), self._shapes()[name], None, x.device)
            return found.to(x.dtype).contiguous()

        bias = None if getattr(self, f"{name}_bias") is None else operand(f"{name}_bias")
        return expert_linear(x, operand(name), bias, groups, out)

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        """Keys carry the global number, so no tool takes different ranks' experts for copies."""
        for name, parameter in self.named_parameters(recurse=False):
            stacked = parameter if keep_vars else parameter.detach()
            for local, expert in enumerate(self.exchange.local_experts):
                destination[f"{prefix}{expert}.{name}"] = stacked[local]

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
        experts, total = self.exchange.local_experts, self.exchange.num_experts
        for name, parameter in self.named_parameters(recurse=False):
            key = prefix + name
            numbered = {e: state_dict.pop(f"{prefix}{e}.{name}", None) for e in range(total)}
            whole = state_dict.get(key)
            if whole is not None and len(whole) != total:
                error_msgs.append(f"{key} has {len(whole)} experts; it must have all {total}")
                state_dict[key] = parameter
            elif whole is not None:
                state_dict[key] = whole[experts]
            elif absent := [f"{prefix}{e}.{name}" for e in experts if numbered[e] is None]:
                missing_keys.extend(absent)
                kept = [
                    parameter[i] if numbered[e] is None else numbered[e]
                    for i, e in enumerate(experts)
                ]
                state_dict[key] = torch.stack([row.detach().to(parameter) for row in kept])
            else:
                state_dict[key] = (
                    torch.stack([numbered[e] for e in experts]) if experts else parameter
                )
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )

    def extra_repr(self) -> str:
        exchange = self.exchange
        return (
            f"{len(exchange.local_experts)} of {exchange.num_experts} experts,"
            f" hidden={exchange.hidden}, intermediate={self.intermediate}"
        )
