"""Which engines may take a product, and which one does without tuning."""

from ep._base.errors import Error, InputError
from ep.gemm.engine import Traits, Unsupported
from ep.gemm.planning import notes, registry
from ep.gemm.planning.cache import Plan
from ep.gemm.products import Product


def preferred_names(product: Product, forced: str | None) -> tuple[str, ...]:
    if forced is not None:
        return registry.ALIASES.get(registry.require_engine_name(forced), (forced,))
    if product.out.is_cpu:
        return ("cpu",)
    return ("wgmma", "triton") if product.groups.host_counts is None else ("wgmma", "lt", "triton")


def fixed_plan(
    product: Product, forced: str | None, wishes: Traits, capturing: bool = False
) -> Plan:
    """The first preferred engine that supports the product."""
    names = preferred_names(product, forced)
    if len(names) == 1:
        return plan_on(names[0], product, wishes)
    if capturing:  # Lt would have to query its library
        names = tuple(name for name in names if name != "lt")
    reasons = []
    for name in names:
        if isinstance(offer := offer_of(name, product, wishes), Plan):
            return offer
        reasons.append(str(offer))
    raise Unsupported(forced or "default", f"this product: {'; '.join(reasons)}")


def plan_on(name: str, product: Product, wishes: Traits) -> Plan:
    engine = registry.engine_named(name)
    return Plan(name, engine, engine.plan(product, wishes))


def offer_of(name: str, product: Product, wishes: Traits) -> Plan | Error:
    """An engine that is missing, rather than unsuited, is passed over with a warning."""
    try:
        return plan_on(name, product, wishes)
    except InputError as error:
        return error
    except Error as error:
        notes.note_once(f"going on without the {name} engine, which may be slower: {error}")
        return error


def accepts(name: str, product: Product, traits: Traits) -> bool:
    return isinstance(offer_of(name, product, traits), Plan)
