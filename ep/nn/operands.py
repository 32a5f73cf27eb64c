"""What the experts' ops have in common. Their arguments can only be tensors and plain values."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from ep._base.errors import Error, InputError
from ep.exchange import fp8
from ep.exchange.batch import Batch
from ep.exchange.op import Op
from ep.exchange.registry import find_link
from ep.gemm.problems import Groups, Weights
from ep.gemm.quantized import FP8_BLOCK, Fp8Rows, Fp8Weights, Int4Weights
from ep.nn.failures import refuse_from_op

ROWS = "Tensor x, Tensor? x_scales, Tensor? stand_in"
SITE = "Tensor offsets, Tensor? host_counts, Tensor plan, str exchange, str? engine"


class Rows(NamedTuple):
    values: Tensor
    scales: Tensor | None = None  # of FP8 values
    stand_in: Tensor | None = None  # takes their gradient


class Projection(NamedTuple):
    weights: Tensor  # [L, outputs, inputs], or the values of quantised weights
    scales: Tensor | None
    bias: Tensor | None


class Site(NamedTuple):
    """The batch that an op works on. These are its last arguments.

    A static batch has no `host_counts`; its surplus rows hold anything, in the results too.
    """

    offsets: Tensor
    host_counts: Tensor | None
    plan: Tensor
    exchange: str
    engine: str | None

    def groups(self) -> Groups:
        return Groups(self.offsets, None if self.host_counts is None else self.host_counts.tolist())

    def empty_for_combine(self, shape: tuple[int, int]) -> Tensor:
        """For the rows that the exchange will take back: results, and the inputs' gradients."""
        link = find_link(self.exchange)
        if self.host_counts is None:  # a captured graph could not keep its hold on such memory
            return torch.empty(shape, dtype=link.settings.dtype, device=link.device)
        return link.empty(shape)

    def empty(self, rows: int, columns: int) -> Tensor:
        return self.offsets.new_empty(
            (rows, columns), dtype=find_link(self.exchange).settings.dtype
        )


def define(schema: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> Op:
    """A failure reaches the peers from within the op, so from compiled code and autograd too."""

    def guarded(*inputs: Any) -> Any:
        try:
            return kernel(*inputs)
        except Exception as error:
            site = Site(*inputs[-len(Site._fields) :])
            refuse_from_op(find_link(site.exchange), site.plan, site.host_counts is None, error)

    return Op(schema, guarded, fake)


def no_second_derivative(ctx: Any, *gradients: Tensor) -> NoReturn:
    raise Error("ep has no second derivatives")


def only_wanted(ctx: Any, *leading: Tensor | None) -> tuple[Tensor | None, ...]:
    """A gradient for each of an op's inputs."""
    gradients = itertools.zip_longest(leading, ctx.needs_input_grad)
    return tuple(gradient if wanted else None for gradient, wanted in gradients)


def rows_of(batch: Batch, up: Projection) -> Rows:
    """FP8 rows stay as they arrived, where the first product can take them."""
    if batch.scales is not None and up.weights.dtype is batch.x.dtype:
        format = fp8.format_of(batch._fp8)
        if format.block == FP8_BLOCK and not format.packed:
            return Rows(batch.x, batch.scales, batch._stand_in)
    return Rows(batch.dequantize())


def rows_operand(values: Tensor, scales: Tensor | None) -> Tensor | Fp8Rows:
    return values.contiguous() if scales is None else Fp8Rows(values, scales)


def weights_operand(values: Tensor, scales: Tensor | None) -> Weights:
    if scales is None:
        return values
    if values.dtype is torch.int32:
        return Int4Weights(values.view(torch.uint8), scales)
    return Fp8Weights(values, scales)


def require_trainable(quantized: bool) -> None:
    """For the backward ops' kernels: a compiler traces a backward pass that may never be run."""
    if quantized:
        raise InputError(
            "experts with quantised weights are for inference, and have no backward pass; train a"
            " layer without weight_format, or detach this one's result"
        )
