"""An activation as a pass of its own, for the engines that cannot fuse one."""

from collections.abc import Callable

from ep.gemm.portable import takes_triton
from ep.gemm.products import RowProduct


def run_unfused(product: RowProduct, multiply: Callable[[RowProduct], None]) -> None:
    """`multiply` gets the product without its activation."""
    activation, out, kept = product.activation, product.out, product.preactivation
    if activation is None:
        multiply(product)
        return
    in_triton = takes_triton(product.groups)
    if kept is None or product.backward:
        sums = out.new_empty((out.shape[0], product.weights.shape[1]))
    else:
        sums = kept
    multiply(RowProduct(product.x, product.weights, product.groups, sums, product.bias))
    if in_triton:
        from ep.gemm.portable import passes

        passes.finish_rows(sums, 1, product)
        return
    offsets, counts = product.groups
    real = slice(int(offsets[-1]) if counts is None else sum(counts))
    if product.backward:
        assert kept is not None
        out[real] = activation.gradient(kept[real], sums[real])
    else:
        out[real] = activation(sums[real])
