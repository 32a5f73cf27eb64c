"""The one GEMM that the flags of `ep gemm` describe."""

from dataclasses import dataclass
from typing import Any

import torch

from ep._base.errors import InputError
from ep.bench.gemm.sparse import prune
from ep.gemm import casts
from ep.gemm.activations import KINDS, Activation
from ep.gemm.problems import Gemm, GroupedGemm, WeightGradient
from ep.testing.operands import Maker, Types


@dataclass(frozen=True)
class Single:
    REMEDY = "choose smaller sizes"  # if it is too large

    types: Types
    counts: list[int]
    n: int
    k: int
    layout: str
    epilogue: tuple[str, ...]
    strides: tuple[int | None, int | None, int | None]
    init: str
    static: bool
    sparse: bool

    @property
    def activation(self) -> Activation | None:
        kinds = (part for part in self.epilogue if part in KINDS)
        return next((Activation(kind, "interleaved" in self.epilogue) for kind in kinds), None)

    def summary(self) -> dict[str, Any]:
        return {
            "types": str(self.types),
            "counts": self.counts,
            **dict(zip(("lda", "ldb", "ldc"), self._strides(), strict=True)),
            "init": self.init,
            "sparse": self.sparse,
        }

    def make(self, device: torch.device) -> Gemm:
        experts, rows, n, k = len(self.counts), sum(self.counts), self.n, self.k
        maker, (lda, ldb, ldc) = Maker(device, self.types, self.init), self.strides
        groups = maker.groups(self.counts, self.static)
        if self.layout == "weight-gradient":
            grad = maker.matrix(rows, n, ldb, terms=max(self.counts))
            out = maker.empty(experts, n, k, stride=ldc)
            pair: Any = grad, maker.matrix(rows, k, lda)
            if self.types.fp8_rows:
                pair = [casts.to_columns(each, groups, maker.fp8()) for each in pair]
            return WeightGradient(pair[0], pair[1], groups, out)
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

    def _strides(self) -> list[int]:
        return [stride or width for stride, width in zip(self.strides, self._widths(), strict=True)]

    def __post_init__(self) -> None:
        kinds, parts = [part for part in self.epilogue if part in KINDS], set(self.epilogue)
        if len(kinds) > 1:
            raise InputError(f"--epilogue has {' and '.join(kinds)}; it can have one activation")
        if parts >= {"preactivation", "backward"}:
            raise InputError("--epilogue has preactivation and backward; it can have one of them")
        if not kinds and (rest := sorted(parts - {"bias"})):
            raise InputError(f"--epilogue has {rest[0]}, which needs one of {', '.join(KINDS)}")
        stored, turned = self.types.weights, self.layout != "forward"
        trains, sums_rows = self.types.fp8_rows, self.layout == "weight-gradient"
        lacking = {
            f"{stored} weights in the {self.layout} layout": stored
            and turned
            and not (trains and sums_rows),
            "a leading stride (--lda) of FP8 blocks": trains and sums_rows and self.strides[0],
            f"a leading stride (--ldb) of {stored} weights": stored and self.strides[1],
            f"a backward epilogue with {stored} weights": stored
            and "backward" in parts
            and not trains,
            "an epilogue in the weight-gradient layout": parts and sums_rows,
            f"2:4 sparsity of {stored} weights": self.sparse and stored,
            f"2:4 sparsity in the {self.layout} layout": self.sparse and turned,
        }
        for what in filter(lacking.get, lacking):
            raise InputError(f"no engine supports {what}")
        if self._widths()[2] < self.n and kinds and self.n % 2:
            raise InputError(f"--n is {self.n}; it counts both halves of a gate, and must be even")
        if self.sparse and self.k % 4:
            raise InputError(f"--k is {self.k}; with --sparse it must be a multiple of 4")
        for letter, stride, width in zip("abc", self.strides, self._widths(), strict=True):
            if stride is not None and stride < width:
                raise InputError(f"--ld{letter} is {stride}; it must be at least {width}, a row")

    def size(self) -> tuple[int, float]:
        """The rows, and the bytes that the operands and their check need."""
        experts, rows, size = len(self.counts), sum(self.counts), self.types.dtype.itemsize
        a, b, c = self._strides()
        reference = 16 * (self.n * self.k + max(self.counts) * (self.n + self.k))
        if self.layout == "weight-gradient":
            return rows, (rows * (a + b) + experts * self.n * c) * size + reference
        weights = experts * self.n * self.k * b / self._widths()[1] * self.types.weight_size
        return rows, weights + rows * (
            a + c + 2 * self.n * bool(self.activation)
        ) * size + reference
