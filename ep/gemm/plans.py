"""Chooses an engine for a GEMM, remembers the choice, and runs it."""

import collections
import os
from dataclasses import dataclass

from ep._core import gemm_key
from ep.gemm import fusions, lt
from ep.gemm.engine import Engine, Traits
from ep.gemm.planning import machine, plan_file, registry, settings, store, tuner
from ep.gemm.planning.registry import Plan as Plan
from ep.gemm.planning.registry import engine_names as engine_names
from ep.gemm.planning.registry import require_engine_name as require_engine_name
from ep.gemm.planning.settings import tuning as tuning
from ep.gemm.problems import Gemm

_CAPACITY = 1024
# The bucket of rows, whether the counts are on the host, and all the rest. Hashing it runs no
# Python, so each operation on the cache is atomic.
_Key = tuple[int, bool, bytes, str | None, tuple[object, ...]]
_cache: collections.OrderedDict[_Key, Plan] = collections.OrderedDict()  # the last used last
_counts = dict.fromkeys(("hits", "misses", "timings"), 0)


def run(problem: Gemm, engine: str | None = None) -> None:
    """On the current stream."""
    plan = choose(problem, engine)
    fusions.run(plan.engine, plan.traits, problem)


def choose(problem: Gemm, engine: str | None = None, requested: Traits | None = None) -> Plan:
    """The plan that `run` would follow. Tuning overwrites the GEMM's results.

    Raises:
        Unsupported: if no engine, or not the forced one, can run the GEMM in that way.
    """
    if (own := gemm_key(problem)) is None:
        _forced(engine)
        return registry.DEGENERATE
    key = (*own, engine, () if requested is None else tuple(requested.given().items()))
    if (plan := _cached(key)) is not None:
        return plan
    with settings.lock:
        plain = fusions.without(problem)
        return _cached(key) or _make(plain, key, _forced(engine), requested or Traits())


def _cached(key: _Key) -> Plan | None:
    try:
        plan = _cache[key]
        _cache.move_to_end(key)
    except KeyError:
        return None
    if settings.is_tuning() and not plan.tuned:
        return None
    _counts["hits"] += 1
    return plan


def _make(problem: Gemm, key: _Key, forced: str | None, requested: Traits) -> Plan:
    _counts["misses"] += 1
    plan = store.recall(problem, forced, requested)
    if plan is None and machine.is_capturing(problem.out.device):
        # Not remembered: outside a capture the key may get Lt, or be tuned.
        warmed_up = _latest_static_plan(key)
        if warmed_up is not None and registry.accepts(warmed_up, problem):
            return warmed_up
        return registry.fixed_plan(problem, forced, requested, capturing=True)
    if plan is None:
        plan = registry.fixed_plan(problem, forced, requested, capturing=False)
        if settings.is_tuning() and tuner.has_rows(problem):
            plan, timings = tuner.tune(problem, plan, forced, requested)
            _counts["timings"] += timings
            store.remember(problem, forced, requested, plan)
    _cache[key] = plan
    _cache.move_to_end(key)
    if len(_cache) > _CAPACITY:
        _cache.popitem(last=False)
    return plan


def _latest_static_plan(key: _Key) -> Plan | None:
    """What the last warm-up found, for a GEMM that is being captured.

    A layer is static only under capture unless told otherwise. Its warm-up then has the real rows
    and counts on the host, and so another key than the capture, which has a capacity.
    """
    capacity, _, *rest = key
    for (rows, on_host, *other), plan in reversed(list(_cache.items())):
        if on_host and rows <= capacity and other == rest:
            return plan.static
    return None


def _forced(engine: str | None) -> str | None:
    _read_environment()
    return settings.engine if engine is None else require_engine_name(engine)


def _read_environment() -> None:
    if settings.is_read:
        return
    with settings.lock:
        if not settings.is_read:
            settings.read()
            if settings.engine is not None:
                require_engine_name(settings.engine, "EP_GEMM_ENGINE")
            store.load_named_file()
            settings.is_read = True


def register_engine(name: str, engine: Engine) -> None:
    """Lets the engine be forced by name, and take part in tuning. It replaces a namesake."""
    with settings.lock:
        registry.register(name, engine)
        _cache.clear()


def save_plans(path: str | os.PathLike[str]) -> int:
    """Merges the tuned and loaded plans into a file. Returns how many they are.

    Raises:
        InputError: if the file cannot be written, or holds something that would be lost.
    """
    _read_environment()
    return store.save(plan_file.require_path(path))


def load_plans(path: str | os.PathLike[str]) -> int:
    """Takes a file's plans for this machine, and returns how many. The rest gets a warning.

    Raises:
        InputError: if the file cannot be read at all.
    """
    with settings.lock:
        _read_environment()
        taken = store.load(plan_file.require_path(path))
        _cache.clear()
        return taken


@dataclass(frozen=True)
class Statistics:
    """Since the process began, or the last `clear()`."""

    plans: int  # in the cache now
    hits: int
    misses: int
    timings: int  # candidates timed
    tuned: int  # plans and Lt algorithms that this process chose by timing
    loaded: int  # those that it took from files
    lt_plans: int
    lt_hits: int
    lt_queries: int  # of the library's heuristic
    lt_empty_queries: int  # those that found no algorithm
    lt_timings: int


def statistics() -> Statistics:
    own = len(_cache), *_counts.values(), len(store.tuned), len(store.loaded)
    return Statistics(*own, *lt.statistics())


def clear() -> None:
    """Forgets all plans and statistics. The next GEMM reads the environment again.

    Captured graphs and running GEMMs are not affected, and neither are files.
    """
    with settings.lock:
        _cache.clear()
        _counts.update(dict.fromkeys(_counts, 0))
        settings.clear()
        store.clear()
        lt.clear()
