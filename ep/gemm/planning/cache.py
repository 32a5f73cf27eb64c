"""A bounded map from keys to plans."""

import threading
from dataclasses import dataclass

from ep.gemm.engine import Engine, Traits
from ep.gemm.planning import degenerate
from ep.gemm.planning.keys import Key, key_of
from ep.gemm.problems import Gemm


@dataclass(frozen=True, slots=True)
class Plan:
    name: str  # that the engine is registered under
    engine: Engine
    traits: Traits
    tuned: bool = False

    def run(self, problem: Gemm) -> None:
        """For the GEMM that it was chosen for, or one that differs in its rows alone."""
        is_degenerate = key_of(problem, None, None) is None
        (degenerate.ENGINE if is_degenerate else self.engine).run(problem, self.traits)


@dataclass(slots=True)
class Entry:
    plan: Plan
    # Of a plan tuned with counts on the host: the fastest that could do without them.
    static_plan: Plan | None = None
    used: int = 0


class PlanCache:
    """Thread-safe. The least recently used plan goes first."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._entries: dict[Key, Entry] = {}
        self._lock = threading.Lock()
        self._clock = 0  # stamps are cheaper than reordering, which hashes the key again
        self.hits = self.misses = self.timings = 0

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, key: Key, only_tuned: bool) -> Plan | None:
        with self._lock:
            entry = self._entries.get(key)
            if entry is None or (only_tuned and not entry.plan.tuned):
                return None
            self.hits += 1
            entry.used = self._clock = self._clock + 1
            return entry.plan

    def put(self, key: Key, entry: Entry) -> None:
        with self._lock:
            entry.used = self._clock = self._clock + 1
            self._entries[key] = entry
            if len(self._entries) > self._capacity:
                del self._entries[min(self._entries.items(), key=lambda item: item[1].used)[0]]

    def latest_static_plan(self, key: Key) -> Plan | None:
        """What the last warm-up found, for a GEMM that is being captured.

        A layer is static only under capture unless told otherwise. Its warm-up then has the real
        rows and counts on the host, and so another key than the capture, which has a capacity.
        """
        capacity, _, rest = key
        with self._lock:
            alike = [
                entry
                for (rows, on_host, other), entry in self._entries.items()
                if on_host and rows <= capacity and other == rest
            ]
        return max(alike, key=lambda entry: entry.used).static_plan if alike else None

    def drop_plans(self) -> None:
        with self._lock:
            self._entries.clear()

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
            self.hits = self.misses = self.timings = 0
