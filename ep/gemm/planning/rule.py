"""Which engines may take a GEMM, and which one does without tuning."""

from ep._base.errors import Error, InputError
from ep.gemm.engine import Traits, Unsupported
from ep.gemm.planning import notes, registry
from ep.gemm.planning.cache import Plan
from ep.gemm.problems import Gemm


def preferred_names(problem: Gemm, forced: str | None) -> tuple[str, ...]:
    if forced is not None:
        return registry.ALIASES.get(registry.require_engine_name(forced), (forced,))
    if problem.out.is_cpu:
        return ("cpu",)
    return ("wgmma", "triton") if problem.groups.host_counts is None else ("wgmma", "lt", "triton")


def fixed_plan(
    problem: Gemm, forced: str | None, requested: Traits, capturing: bool = False
) -> Plan:
    """The first preferred engine that supports the GEMM."""
    names = preferred_names(problem, forced)
    if len(names) == 1:
        return plan_on(names[0], problem, requested)
    if capturing:  # Lt would have to query its library
        names = tuple(name for name in names if name != "lt")
    reasons = []
    for name in names:
        if isinstance(offer := offer_of(name, problem, requested), Plan):
            return offer
        reasons.append(str(offer))
    raise Unsupported(forced or "default", f"this GEMM: {'; '.join(reasons)}")


def plan_on(name: str, problem: Gemm, requested: Traits) -> Plan:
    engine = registry.engine_named(name)
    return Plan(name, engine, engine.plan(problem, requested))


def offer_of(name: str, problem: Gemm, requested: Traits) -> Plan | Error:
    """An engine that is missing, rather than unsuited, is passed over with a warning."""
    try:
        return plan_on(name, problem, requested)
    except InputError as error:
        return error
    except Error as error:
        notes.note_once(f"going on without the {name} engine, which may be slower: {error}")
        return error


def accepts(name: str, problem: Gemm, traits: Traits) -> bool:
    return isinstance(offer_of(name, problem, traits), Plan)
