"""Engines by name. A built-in one is imported when first needed: Triton is slow to import."""

import importlib

from ep._base.errors import Error, InputError
from ep.gemm.engine import Engine

_BUILT_IN = {
    "cpu": ("ep.gemm.cpu", "CpuEngine"),
    "lt": ("ep.gemm.lt", "LtEngine"),
    "triton": ("ep.gemm.portable.engine", "TritonEngine"),
    "wgmma": ("ep.gemm.wgmma", "WgmmaEngine"),
}
ALIASES = {"grouped": ("wgmma", "triton")}

_engines: dict[str, Engine] = {}


def registered_names() -> list[str]:
    return [name for name in list(_engines) if name not in _BUILT_IN]


def engine_names() -> list[str]:
    return [*sorted([*_BUILT_IN, *ALIASES]), *registered_names()]


def require_engine_name(name: object, argument: str = "engine") -> str:
    names = engine_names()
    if not isinstance(name, str) or name not in names:
        raise InputError(f"{argument} is {name!r}; it must be one of {', '.join(map(repr, names))}")
    return name


def register(name: str, engine: Engine) -> None:
    if not isinstance(name, str) or not name or name != name.strip():
        raise InputError(f"name is {name!r}; it must be a string, with no space at either end")
    if name in _BUILT_IN or name in ALIASES:
        raise InputError(f"name is {name!r}, which is a built-in engine's; it must be another")
    methods = ("plan", "candidates", "run")
    if isinstance(engine, type) or not all(callable(getattr(engine, m, None)) for m in methods):
        raise InputError(
            f"engine is {engine!r}; it must be an object with the methods plan, candidates and run"
        )
    _engines[name] = engine


def engine_named(name: str) -> Engine:
    if name not in _engines:
        if name not in _BUILT_IN:
            raise InputError(f"no engine is registered as {name!r}")
        module, engine_class = _BUILT_IN[name]
        try:
            _engines.setdefault(name, getattr(importlib.import_module(module), engine_class)())
        except ImportError as error:
            raise Error(f"the {name} engine does not load: {error}") from error
    return _engines[name]
