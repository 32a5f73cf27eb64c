"""The experts' GEMMs: their engines, and the cache that chooses among them."""

from ep.gemm.activations import Activation
from ep.gemm.code_object import CodeObject
from ep.gemm.code_object_engine import CodeObjectEngine
from ep.gemm.plans import clear, load_plans, register_engine, save_plans, statistics, tuning

__all__ = [
    "Activation",
    "CodeObject",
    "CodeObjectEngine",
    "clear",
    "load_plans",
    "register_engine",
    "save_plans",
    "statistics",
    "tuning",
]
