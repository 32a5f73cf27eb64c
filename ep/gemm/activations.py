"""The activations that engines can fuse into a GEMM, written in torch.

Every engine rounds the GEMM to its dtype, computes the activation in f32, and rounds once more.
"""

import math
from dataclasses import dataclass
from typing import Self, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from ep._base.errors import InputError, require_bool

# Kernels know them by their place here.
KINDS = ("swiglu", "geglu", "geglu_tanh", "clamped_glu", "clamped_swiglu", "situ", "relu2")
_SETTINGS = {
    "clamped_glu": ("alpha", "limit"),
    "clamped_swiglu": ("limit",),
    "situ": ("beta", "linear_beta"),
}


@dataclass(frozen=True)
class Activation:
    """Maps [rows, 2I] to [rows, I], or [rows, I] to the same if it has no gate.

    Args:
        kind: one of `KINDS`.
        interleaved: gate and up take turns, column by column. Otherwise the gate's half is first.
        alpha, limit: of "clamped_glu", which is `g * sigmoid(alpha * g) * (u + 1)` with the gate
            g at most `limit` and u within it. "clamped_swiglu" is `silu(g) * u` with such a limit.
        beta, linear_beta: of "situ", which is `cap(g, beta) * sigmoid(g) * cap(u, linear_beta)`,
            where `cap(x, b)` is `b * tanh(x / b)`.
    """

    kind: str
    interleaved: bool = False
    alpha: float = 1.702
    limit: float = 7.0
    beta: float = 4.0
    linear_beta: float = 25.0

    def __post_init__(self) -> None:
        if self.kind not in KINDS:
            raise InputError(f"kind is {self.kind!r}; it must be {', '.join(map(repr, KINDS))}")
        require_bool("interleaved", self.interleaved)
        if self.interleaved and not self.gated:
            raise InputError(f"interleaved is True, but {self.kind!r} has no gate")
        for name in ("alpha", "limit", "beta", "linear_beta"):
            value = getattr(self, name)
            if type(value) not in (int, float) or not 0 < value < math.inf:
                raise InputError(f"{name} is {value!r}; it must be a positive int or float")
            if value != getattr(Activation, name) and name not in _SETTINGS.get(self.kind, ()):
                kinds = " or ".join(repr(kind) for kind, own in _SETTINGS.items() if name in own)
                raise InputError(
                    f"{name} is {value!r}, but only {kinds} has one, not {self.kind!r}"
                )

    @property
    def constants(self) -> tuple[float, float]:
        """The two that kernels take."""
        if self.kind == "situ":
            return float(self.beta), float(self.linear_beta)
        return float(self.alpha), float(self.limit)

    @classmethod
    def of_constants(cls, kind: str, interleaved: bool, first: float, second: float) -> Self:
        if kind == "situ":
            return cls(kind, interleaved, beta=first, linear_beta=second)
        return cls(kind, interleaved, first, second)

    @property
    def gated(self) -> bool:
        return self.kind != "relu2"

    def __call__(self, preactivation: Tensor) -> Tensor:
        return self.in_own_dtype(_upcast(preactivation)).to(preactivation.dtype)

    def in_own_dtype(self, preactivation: Tensor) -> Tensor:
        """Rounds at each step, as model code does, which spares eager torch the f32 copies."""
        if not self.gated:
            return preactivation.relu().square()
        gate, up = self.halves(preactivation)
        return self._of_gate(gate) * self._of_up(up)

    def gradient(self, preactivation: Tensor, grad: Tensor) -> Tensor:
        """That of the preactivation, from that of the result."""
        wide, grad = _upcast(preactivation), _upcast(grad)
        if not self.gated:
            return (2 * wide.relu() * grad).to(preactivation.dtype)
        result = torch.empty_like(preactivation)
        (gate, up), (for_gate, for_up) = self.halves(wide), self.halves(result)
        for_gate.copy_(self._gate_gradient(gate, grad * self._of_up(up)))
        for_up.copy_(grad * self._of_gate(gate) * self._up_slope(up))
        return result

    def halves(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Views of the gate's columns and the others."""
        if self.interleaved:
            return values[..., 0::2], values[..., 1::2]
        gate, up = values.chunk(2, -1)  # whose gradient is one pass, unlike that of two slices
        return gate, up

    def _of_gate(self, gate: Tensor) -> Tensor:
        if self.kind == "swiglu":
            return F.silu(gate)
        if self.kind == "clamped_glu":
            gate = gate.clamp(max=self.limit)
            return gate * torch.sigmoid(self.alpha * gate)
        if self.kind == "clamped_swiglu":
            return F.silu(gate.clamp(max=self.limit))
        if self.kind == "situ":
            return self.beta * torch.tanh(gate / self.beta) * torch.sigmoid(gate)
        return F.gelu(gate, approximate=self._approximation)

    def _of_up(self, up: Tensor) -> Tensor:
        if self.kind == "clamped_glu":
            return up.clamp(-self.limit, self.limit) + 1
        if self.kind == "clamped_swiglu":
            return up.clamp(-self.limit, self.limit)
        return self.linear_beta * torch.tanh(up / self.linear_beta) if self.kind == "situ" else up

    def _up_slope(self, up: Tensor) -> Tensor | int:
        if self.kind == "situ":
            return 1 - torch.tanh(up / self.linear_beta).square()
        return up.abs() <= self.limit if self.kind.startswith("clamped") else 1

    def _gate_gradient(self, gate: Tensor, grad: Tensor) -> Tensor:
        if self.kind == "swiglu":
            result = torch.ops.aten.silu_backward(grad, gate)
        elif self.kind == "situ":
            share, sigmoid = torch.tanh(gate / self.beta), torch.sigmoid(gate)
            result = grad * sigmoid * (1 - share.square() + self.beta * share * (1 - sigmoid))
        elif self.kind.startswith("clamped"):
            scaled = (self.alpha if self.kind == "clamped_glu" else 1) * gate.clamp(max=self.limit)
            result = torch.ops.aten.silu_backward(grad, scaled) * (gate <= self.limit)
        else:
            result = torch.ops.aten.gelu_backward(grad, gate, approximate=self._approximation)
        return cast(Tensor, result)

    @property
    def _approximation(self) -> str:
        return "tanh" if self.kind == "geglu_tanh" else "none"


def _upcast(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))
