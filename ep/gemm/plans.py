"""Chooses an engine for a GEMM, remembers the choice, and runs it."""

import contextlib
import os
import threading
from collections.abc import Iterator
from dataclasses import dataclass

from ep._base.errors import require_bool
from ep.gemm import lt
from ep.gemm.engine import Engine, Traits
from ep.gemm.planning import degenerate, machine, notes, registry, rule, tuner
from ep.gemm.planning.cache import Entry, Plan, PlanCache
from ep.gemm.planning.keys import Key, key_of
from ep.gemm.planning.plan_file import require_path
from ep.gemm.planning.registry import engine_names, require_engine_name
from ep.gemm.planning.settings import settings
from ep.gemm.planning.store import store
from ep.gemm.problems import Gemm

__all__ = [
    "Plan",
    "Statistics",
    "choose",
    "clear",
    "engine_names",
    "load_plans",
    "register_engine",
    "require_engine_name",
    "run",
    "save_plans",
    "statistics",
    "tuning",
]

_ANY_TRAITS = Traits()
_cache = PlanCache(capacity=1024)
# Held while plans are made or dropped, so that a key is tuned once. Hits never wait for it.
_planning = threading.RLock()


def run(problem: Gemm, engine: str | None = None) -> None:
    """On the current stream."""
    plan = _find(problem, engine, None)
    plan.engine.run(problem, plan.traits)


def choose(problem: Gemm, engine: str | None = None, requested: Traits = _ANY_TRAITS) -> Plan:
    """The plan that `run` would follow. Tuning overwrites the GEMM's results.

    Raises:
        Unsupported: if no engine, or not the forced one, can run the GEMM in that way.
    """
    return _find(problem, engine, None if requested == _ANY_TRAITS else requested)


def _find(problem: Gemm, engine: str | None, requested: Traits | None) -> Plan:
    if not settings.is_read:
        _start()
    if engine is None:
        engine = settings.engine
    key = key_of(problem, engine, requested)
    if key is None:
        if engine is not None:
            require_engine_name(engine)
        return Plan(degenerate.ENGINE.name, degenerate.ENGINE, _ANY_TRAITS)
    if (plan := _cache.get(key, settings.tuning)) is not None:
        return plan
    with _planning:
        return _cache.get(key, settings.tuning) or _make(problem, key, engine, requested)


def _make(problem: Gemm, key: Key, engine: str | None, requested: Traits | None) -> Plan:
    _cache.misses += 1
    requested = requested or _ANY_TRAITS
    entry = store.recall(problem, engine, requested)
    if entry is None and machine.is_capturing(problem.out.device):
        # Not remembered: outside a capture the key may get Lt, or be tuned.
        warmed_up = _cache.latest_static_plan(key)
        if warmed_up is not None and rule.accepts(warmed_up.name, problem, warmed_up.traits):
            return warmed_up
        return rule.fixed_plan(problem, engine, requested, capturing=True)
    if entry is None:
        entry = Entry(rule.fixed_plan(problem, engine, requested))
        if settings.tuning and tuner.has_rows(problem):
            entry, timings = tuner.tune(problem, entry.plan, engine, requested)
            _cache.timings += timings
            store.remember(problem, engine, requested, entry)
    _cache.put(key, entry)
    return entry.plan


def _start() -> None:
    with _planning:
        if not settings.is_read:
            settings.read()
            store.load_named_file()
            settings.is_read = True


@contextlib.contextmanager
def tuning(on: bool = True) -> Iterator[None]:
    """Within it, each new kind of GEMM is timed on all engines, and the fastest is kept.

    It holds for every thread, since autograd runs backward passes on threads of its own.
    """
    with settings.override(require_bool("on", on)):
        yield


def register_engine(name: str, engine: Engine) -> None:
    """Lets the engine be forced by name, and take part in tuning. It replaces a namesake."""
    with _planning:
        registry.register(name, engine)
        _cache.drop_plans()


def save_plans(path: str | os.PathLike[str]) -> int:
    """Merges the tuned and loaded plans into a file. Returns how many they are.

    Raises:
        InputError: if the file cannot be written, or holds something that would be lost.
    """
    _start()
    return store.save(require_path(path))


def load_plans(path: str | os.PathLike[str]) -> int:
    """Takes a file's plans for this machine, and returns how many. The rest gets a warning.

    Raises:
        InputError: if the file cannot be read at all.
    """
    with _planning:
        _start()
        taken = store.load(require_path(path))
        _cache.drop_plans()
        return taken


@dataclass(frozen=True)
class Statistics:
    """Since the process began, or the last `clear()`."""

    plans: int  # in the cache now
    hits: int
    misses: int
    tuned: int  # plans and Lt algorithms that this process chose by timing
    loaded: int  # those that it took from files
    timings: int  # candidates timed
    lt_plans: int
    lt_hits: int
    lt_queries: int  # of the library's heuristic
    lt_empty_queries: int  # those that found no algorithm
    lt_timings: int


def statistics() -> Statistics:
    own = (len(_cache), _cache.hits, _cache.misses, store.tuned, store.loaded, _cache.timings)
    return Statistics(*own, *lt.statistics())


def clear() -> None:
    """Forgets all plans and statistics. The next GEMM reads the environment again.

    Captured graphs and running GEMMs are not affected, and neither are files.
    """
    with _planning:
        settings.is_read = False
        _cache.clear()
        store.clear()
        lt.clear()
        notes.clear()
