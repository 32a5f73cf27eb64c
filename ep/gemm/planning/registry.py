"""Engines by name, and which of them takes a GEMM without tuning."""

import dataclasses
import pkgutil
from dataclasses import dataclass

from ep import _core
from ep._base.errors import Error, InputError
from ep.gemm import fusions
from ep.gemm.engine import Engine, Traits, Unsupported
from ep.gemm.planning import settings
from ep.gemm.problems import Gemm, WeightGradient

# Each is imported when first needed, since Triton is slow to import.
_BUILT_IN = {
    "cpu": "ep.gemm.cpu:CpuEngine",
    "lt": "ep.gemm.lt:LtEngine",
    "triton": "ep.gemm.portable.engine:TritonEngine",
    "wgmma": "ep.gemm.wgmma:WgmmaEngine",
}
_ALIASES = {"grouped": ["wgmma", "triton"]}

_engines: dict[str, Engine] = {}


@dataclass(frozen=True, slots=True)
class Plan:
    name: str  # that the engine is registered under
    engine: Engine
    traits: Traits
    tuned: bool = False
    # If it was tuned with counts on the host: the fastest plan that could do without them.
    static: "Plan | None" = None

    def run(self, problem: Gemm) -> None:
        """For the GEMM that it was chosen for, or one that differs in its rows alone."""
        plan = DEGENERATE if _core.gemm_key(problem) is None else self
        fusions.run(plan.engine, plan.traits, problem)


class _DegenerateEngine(Engine):
    """For GEMMs without experts, rows, inputs or outputs, which no other engine need know of."""

    name = "none"
    is_fused = True  # without rows there is nothing to move or to weight

    def run(self, problem: Gemm, traits: Traits) -> None:
        out, (experts, outputs, inputs) = problem.out, problem.shape
        if isinstance(problem, WeightGradient):
            out.zero_()
        elif out.numel() and experts and not inputs:
            # A bias and an activation still apply, as they would to a sum of zeros.
            x, weights = out.new_zeros((len(out), 16)), out.new_zeros((experts, outputs, 16))
            padded = dataclasses.replace(problem, x=x, weights=weights)
            fixed_plan(padded, None, Traits(), capturing=True).run(padded)


DEGENERATE = Plan("none", _DegenerateEngine(), Traits())


def engine_names() -> list[str]:
    return [*sorted([*_BUILT_IN, *_ALIASES]), *_registered_names()]


def require_engine_name(name: object, argument: str = "engine") -> str:
    names = engine_names()
    if not isinstance(name, str) or name not in names:
        raise InputError(f"{argument} is {name!r}; it must be one of {', '.join(map(repr, names))}")
    return name


def register(name: str, engine: Engine) -> None:
    if not isinstance(name, str) or not name or name != name.strip():
        raise InputError(f"name is {name!r}; it must be a string, with no space at either end")
    if name in _BUILT_IN or name in _ALIASES:
        raise InputError(f"name is {name!r}, which is a built-in engine's; it must be another")
    methods = ("plan", "candidates", "run")
    if isinstance(engine, type) or not all(callable(getattr(engine, m, None)) for m in methods):
        raise InputError(
            f"engine is {engine!r}; it must be an object with the methods plan, candidates and run"
        )
    _engines[name] = engine


def engine_named(name: str) -> Engine:
    if name not in _engines:
        try:
            _engines.setdefault(name, pkgutil.resolve_name(_BUILT_IN[name])())
        except ImportError as error:
            raise Error(f"the {name} engine does not load: {error}") from error
    return _engines[name]


def allowed_names(problem: Gemm, forced: str | None) -> list[str]:
    """The engines that tuning, or a plan file, may choose."""
    return _preferred_names(problem, forced) + ([] if forced else _registered_names())


def fixed_plan(problem: Gemm, forced: str | None, requested: Traits, capturing: bool) -> Plan:
    """The first preferred engine that supports the GEMM."""
    names, reasons = _preferred_names(problem, forced), []
    if len(names) == 1:
        return _plan_on(names[0], problem, requested)
    for name in names:
        if name == "lt" and capturing:  # it would have to query its library
            continue
        if isinstance(offer := offer_of(name, problem, requested), Plan):
            return offer
        reasons.append(str(offer))
    raise Unsupported(forced or "default", f"this GEMM: {'; '.join(reasons)}")


def offer_of(name: str, problem: Gemm, requested: Traits) -> Plan | Error:
    """An engine that is missing, rather than unsuited, is passed over with a warning."""
    try:
        return _plan_on(name, problem, requested)
    except Error as error:
        if not isinstance(error, InputError):
            settings.warn_once(f"going on without the {name} engine, which may be slower: {error}")
        return error


def accepts(plan: Plan, problem: Gemm) -> bool:
    return isinstance(offer_of(plan.name, problem, plan.traits), Plan)


def _plan_on(name: str, problem: Gemm, requested: Traits) -> Plan:
    engine = engine_named(name)
    return Plan(name, engine, engine.plan(problem, requested))


def _preferred_names(problem: Gemm, forced: str | None) -> list[str]:
    if forced is not None:
        return _ALIASES.get(forced, [forced])
    if problem.out.is_cpu:
        return ["cpu"]
    return ["wgmma", "triton"] if problem.groups.host_counts is None else ["wgmma", "lt", "triton"]


def _registered_names() -> list[str]:
    return [name for name in list(_engines) if name not in _BUILT_IN]
