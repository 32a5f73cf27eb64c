"""The one product that the flags describe."""

import argparse
from dataclasses import dataclass
from typing import Any, Self

import torch

from ep._base.errors import InputError
from ep.cli.gemm.arguments import SIZE
from ep.cli.gemm.operands import Maker, Types, ragged_counts, require_room
from ep.cli.gemm.sparse import prune
from ep.gemm.activations import KINDS, Activation
from ep.gemm.problems import Gemm, GroupedGemm, WeightGradient

_MAX_EXPERTS = 1 << 20


@dataclass(frozen=True)
class Single:
    types: Types
    counts: list[int]
    n: int
    k: int
    layout: str
    epilogue: tuple[str, ...]
    activation: Activation | None
    strides: tuple[int | None, int | None, int | None]
    init: str
    static: bool
    sparse: bool

    @classmethod
    def from_options(cls, options: argparse.Namespace) -> Self:
        epilogue = tuple(dict.fromkeys(options.epilogue or ()))
        made = cls(
            types=Types.from_options(options),
            counts=_counts(options),
            n=options.n or SIZE,
            k=options.k or SIZE,
            layout=options.layout or "forward",
            epilogue=epilogue,
            activation=_activation(epilogue),
            strides=(options.lda, options.ldb, options.ldc),
            init=options.init or "uniform",
            static=bool(options.static),
            sparse=options.sparse,
        )
        made._require_possible()
        return made

    def summary(self) -> dict[str, Any]:
        names = ("lda", "ldb", "ldc")
        strides = zip(names, self.strides, self._widths(), strict=True)
        return {
            "types": str(self.types),
            "counts": self.counts,
            **{name: stride or width for name, stride, width in strides},
            "init": self.init,
            "sparse": self.sparse,
        }

    def make(self, device: torch.device) -> Gemm:
        experts, rows, n, k = len(self.counts), sum(self.counts), self.n, self.k
        self._require_room(device)
        maker, (lda, ldb, ldc) = Maker(device, self.types, self.init), self.strides
        groups = maker.groups(self.counts, self.static)
        if self.layout == "weight-gradient":
            grad = maker.matrix(rows, n, ldb, terms=max(self.counts))
            out = maker.empty(experts, n, k, stride=ldc)
            return WeightGradient(grad, maker.matrix(rows, k, lda), groups, out)
        weights = maker.weights(experts, n, k, ldb, self.layout == "input-gradient")
        if self.sparse:
            assert isinstance(weights, torch.Tensor)
            prune(weights)
        width, backward, kept = self._widths()[2], "backward" in self.epilogue, None
        if backward:
            kept = maker.matrix(rows, width)
        elif "preactivation" in self.epilogue:
            kept = maker.empty(rows, n)
        bias = maker.matrix(experts, n) if "bias" in self.epilogue else None
        x, out = maker.rows(rows, k, lda), maker.empty(rows, width, stride=ldc)
        return GroupedGemm(x, weights, groups, out, bias, self.activation, kept, backward)

    def _widths(self) -> tuple[int, int, int]:
        """The rows' lengths in the three matrices that have a leading stride."""
        n, k = self.n, self.k
        if self.layout == "weight-gradient":
            return k, n, k
        out = n
        if self.activation is not None and self.activation.gated:
            out = 2 * n if "backward" in self.epilogue else n // 2
        return k, n if self.layout == "input-gradient" else k, out

    def _require_possible(self) -> None:
        quantized, halves = self.types.weights, self._widths()[2] < self.n and self.activation
        lacking = {
            f"{quantized} weights in the {self.layout} layout": (
                quantized and self.layout != "forward"
            ),
            f"a leading stride (--ldb) of {quantized} weights": quantized and self.strides[1],
            f"a backward epilogue with {quantized} weights": (
                quantized and "backward" in self.epilogue
            ),
            "an epilogue in the weight-gradient layout": (
                self.epilogue and self.layout == "weight-gradient"
            ),
            f"2:4 sparsity of {quantized} weights": self.sparse and quantized,
            f"2:4 sparsity in the {self.layout} layout": self.sparse and self.layout != "forward",
        }
        for what, applies in lacking.items():
            if applies:
                raise InputError(f"no engine supports {what}")
        if halves and self.n % 2:
            raise InputError(
                f"--n is {self.n}; with a gate it counts both halves, and must be even"
            )
        if self.sparse and self.k % 4:
            raise InputError(f"--k is {self.k}; with --sparse it must be a multiple of 4")
        for letter, stride, width in zip("abc", self.strides, self._widths(), strict=True):
            if stride is not None and stride < width:
                raise InputError(f"--ld{letter} is {stride}; it must be at least {width}, a row")

    def _require_room(self, device: torch.device) -> None:
        experts, rows, size = len(self.counts), sum(self.counts), self.types.dtype.itemsize
        widths = self._widths()
        a, b, c = (stride or width for stride, width in zip(self.strides, widths, strict=True))
        if self.layout == "weight-gradient":
            needed = (rows * (a + b) + experts * self.n * c) * size * 1.0
        else:
            weights = experts * self.n * self.k * b / widths[1] * self.types.weight_size
            needed = weights + rows * (a + c + 2 * self.n * bool(self.activation)) * size
        reference = 16 * (self.n * self.k + max(self.counts) * (self.n + self.k))
        require_room(device, rows, needed + reference, "choose smaller sizes")


def _counts(options: argparse.Namespace) -> list[int]:
    if isinstance(options.counts, list):
        if options.m is not None or options.experts not in (None, len(options.counts)):
            raise InputError("--counts lists each expert's rows, so leave out --m and --experts")
        return options.counts
    experts, m = options.experts or 1, options.m or SIZE
    if experts > _MAX_EXPERTS:
        raise InputError(f"--experts is {experts}; it must be at most {_MAX_EXPERTS}")
    if m >= 2**31:
        raise InputError(f"--m is {m}; it must be below 2^31")
    return ragged_counts(experts, experts * m) if options.counts == "ragged" else [m] * experts


def _activation(epilogue: tuple[str, ...]) -> Activation | None:
    kinds = [part for part in epilogue if part in KINDS]
    if len(kinds) > 1:
        raise InputError(f"--epilogue has {' and '.join(kinds)}; it can have one activation")
    if "preactivation" in epilogue and "backward" in epilogue:
        raise InputError("--epilogue has preactivation and backward; it can have one of them")
    if kinds:
        return Activation(kinds[0], "interleaved" in epilogue)
    if dependent := [part for part in epilogue if part != "bias"]:
        raise InputError(f"--epilogue has {dependent[0]}, which needs one of {', '.join(KINDS)}")
    return None
