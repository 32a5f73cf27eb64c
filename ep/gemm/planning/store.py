"""What tuning found, here or in the processes that wrote a plan file. It outlives the cache."""

import dataclasses
import os
import threading
from collections.abc import Iterable
from pathlib import Path

import torch

from ep._base.errors import InputError
from ep.gemm.engine import Traits
from ep.gemm.planning import machine, notes, plan_file, records, registry, rule
from ep.gemm.planning.cache import Entry, Plan
from ep.gemm.planning.keys import describe
from ep.gemm.planning.plan_file import Record, Section, canonical
from ep.gemm.planning.settings import settings
from ep.gemm.problems import Gemm


class Store:
    """Thread-safe. An entry is in `_tuned` or in `_loaded`, whichever it came by last."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._tuned: dict[str, Section] = {}
        self._loaded: dict[str, Section] = {}
        self.generation = 0  # rises when entries come or go, other than by tuning

    @property
    def tuned(self) -> int:
        return sum(len(section.entries) for section in list(self._tuned.values()))

    @property
    def loaded(self) -> int:
        return sum(len(section.entries) for section in list(self._loaded.values()))

    def recall(self, problem: Gemm, forced: str | None, requested: Traits) -> Entry | None:
        """The plan for this kind of GEMM, if its engine accepts it for this one."""
        if not self._tuned and not self._loaded:
            return None
        key = ("plans", canonical(describe(problem, forced, requested)))
        if (record := self._entries(problem.out.device).get(key)) is None:
            return None
        if (plan := _restore(record, problem, forced)) is None:
            return None
        return Entry(
            plan, _restore(record["static"], problem, forced) if "static" in record else None
        )

    def remember(self, problem: Gemm, forced: str | None, requested: Traits, entry: Entry) -> None:
        record = records.plan_record(describe(problem, forced, requested), entry)
        self.add(problem.out.device, "plans", [record])

    def algorithms(self, device: torch.device) -> list[Record]:
        if not self._tuned and not self._loaded:
            return []
        return [entry for key, entry in self._entries(device).items() if key[0] == "algorithms"]

    def add(self, device: torch.device, table: str, tuned: Iterable[Record]) -> None:
        entries = {(table, canonical(record["product"])): record for record in tuned}
        self._take(Section(machine.identity(device), entries), self._tuned, self._loaded)
        if settings.file is not None:
            try:
                self.save(settings.file)
            except InputError as error:
                notes.note_once(f"EP_GEMM_PLANS: {error}")

    def save(self, path: Path) -> int:
        with self._lock:
            plan_file.merge(path, list(self._tuned.values()), list(self._loaded.values()))
            return self.tuned + self.loaded

    def load(self, path: Path) -> int:
        try:
            sections = plan_file.read(path)
        except OSError as error:
            raise InputError(f"cannot read plans from {path}: {error.strerror or error}") from error
        except (plan_file.Foreign, plan_file.Damaged) as error:
            notes.note(f"{path} is ignored, since {error}")
            return 0
        if not sections:
            notes.note(f"{path} holds no plans")
        taken = 0
        for section in sections.values():
            local = machine.local_identities(like=section.machine)
            if canonical(section.machine) in map(canonical, local):
                _drop_malformed(section, path)
                self._take(section, self._loaded, self._tuned)
                taken += len(section.entries)
            else:
                notes.note(f"{path}: ignoring the plans for {_contrast(section.machine, local)}")
        self.generation += 1
        return taken

    def load_named_file(self) -> None:
        """That of EP_GEMM_PLANS, which tuning will create if need be."""
        if settings.file is None or (settings.tuning and not os.path.lexists(settings.file)):
            return
        try:
            self.load(settings.file)
        except InputError as error:
            notes.note(f"EP_GEMM_PLANS: {error}")

    def clear(self) -> None:
        with self._lock:
            self._tuned.clear()
            self._loaded.clear()
            self.generation += 1

    def _entries(self, device: torch.device) -> dict[tuple[str, str], Record]:
        name = canonical(machine.identity(device))
        with self._lock:
            sections = [kept[name] for kept in (self._loaded, self._tuned) if name in kept]
            return {key: entry for section in sections for key, entry in section.entries.items()}

    def _take(self, section: Section, into: dict[str, Section], other: dict[str, Section]) -> None:
        name = canonical(section.machine)
        with self._lock:
            into.setdefault(name, Section(section.machine)).entries.update(section.entries)
            if name in other:
                for key in section.entries:
                    other[name].entries.pop(key, None)


store = Store()


def _restore(record: Record, problem: Gemm, forced: str | None) -> Plan | None:
    name, traits = records.read_choice(record)
    allowed = list(rule.preferred_names(problem, forced))
    if forced is None:
        allowed += registry.registered_names()
    offer = rule.offer_of(name, problem, traits) if name in allowed else None
    if isinstance(offer, Plan):
        return dataclasses.replace(offer, tuned=True)
    cause = offer or f"its engine, {name!r}, is not one of {', '.join(map(repr, allowed))}"
    notes.note_once(f"a tuned plan is ignored, since {cause}")
    return None


def _drop_malformed(section: Section, path: Path) -> None:
    causes = []
    for key, entry in list(section.entries.items()):
        try:
            records.check(key[0], entry)
        except ValueError as error:
            del section.entries[key]
            causes.append(error)
    if causes:
        notes.note(f"{path}: ignoring {len(causes)} of its entries, the first since {causes[0]}")


def _contrast(other: Record, local: list[Record]) -> str:
    """Against the local device that is most like it."""
    own = max(local, key=lambda own: sum(other.get(name) == own[name] for name in own))
    if own["device"] != other.get("device"):
        return f"another device, {other.get('device')}"
    names = [name for name in {**own, **other} if own.get(name) != other.get(name)]
    return ", ".join(f"{name} {other.get(name)} (here {own.get(name)})" for name in names)
