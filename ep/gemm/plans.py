"""Chooses an engine for a product, and runs it."""

from ep.gemm.cpu import CpuEngine
from ep.gemm.engine import Traits, Unsupported
from ep.gemm.products import Product


def run(product: Product, engine: str | None = None) -> None:
    chosen = CpuEngine()
    if engine not in (None, chosen.name):
        raise Unsupported(str(engine), "this product")
    if product.out.numel():
        chosen.run(product, chosen.plan(product, Traits()))
