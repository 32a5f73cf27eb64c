"""The experts' matrix products: their engines, and the cache that chooses among them."""

from ep.gemm.activations import Activation
from ep.gemm.plans import clear, load_plans, register_engine, save_plans, statistics, tuning

__all__ = [
    "Activation",
    "clear",
    "load_plans",
    "register_engine",
    "save_plans",
    "statistics",
    "tuning",
]
