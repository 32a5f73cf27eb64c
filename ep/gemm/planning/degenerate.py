"""Products without experts, rows, inputs or outputs, which no other engine need know of."""

import torch

from ep.gemm.engine import Traits
from ep.gemm.products import Product, RowProduct, WeightProduct


class DegenerateEngine:
    name = "none"

    def plan(self, product: Product, wishes: Traits) -> Traits:
        return Traits()

    def candidates(self, product: Product) -> list[Traits]:
        return [Traits()]

    def run(self, product: Product, traits: Traits) -> None:
        if isinstance(product, WeightProduct):
            product.out.zero_()
        elif product.out.numel() and product.weights.shape[0] and not product.weights.shape[2]:
            _finish_empty_sums(product)


ENGINE = DegenerateEngine()


def _finish_empty_sums(product: RowProduct) -> None:
    """Goes by the offsets on the device, so that it can be captured."""
    out, offsets, kept = product.out, product.groups.offsets, product.preactivation
    experts, outputs, _ = product.weights.shape
    rows = torch.arange(len(out), dtype=offsets.dtype, device=out.device)
    is_real = (rows < offsets[-1])[:, None]
    if product.bias is None:
        result = out.new_zeros((len(out), outputs))
    else:
        owners = torch.searchsorted(offsets[1:].contiguous(), rows, right=True)
        result = product.bias[owners.clamp(max=experts - 1)]
    if product.activation is not None and product.backward:
        assert kept is not None
        result = product.activation.gradient(kept, result)
    elif product.activation is not None:
        if kept is not None:
            kept.copy_(result.where(is_real, kept))
        result = product.activation(result)
    out.copy_(result.where(is_real, out))
