"""What tuning found, here or in the processes that wrote a plan file. It outlives the cache."""

import dataclasses
import json
import os
from collections.abc import Iterable
from pathlib import Path

import torch

from ep._base.errors import InputError
from ep.gemm.engine import Traits
from ep.gemm.planning import machine, plan_file, records, registry, settings
from ep.gemm.planning.plan_file import Entries, Record, place_of
from ep.gemm.planning.registry import Plan
from ep.gemm.problems import Gemm

# An entry is in one of the two, whichever it came by last.
tuned: Entries = {}
loaded: Entries = {}
generation = 0  # rises when entries come or go, other than by tuning


def recall(problem: Gemm, forced: str | None, requested: Traits) -> Plan | None:
    """The plan for this kind of GEMM, if its engine accepts it for this one."""
    if not tuned and not loaded:
        return None
    key = records.describe(problem, forced, requested)
    place = place_of(machine.identity(problem.out.device), "plans", key)
    record = tuned.get(place) or loaded.get(place)
    if record is None or (plan := _restore(record, problem, forced)) is None:
        return None
    static = _restore(record["static"], problem, forced) if "static" in record else None
    return dataclasses.replace(plan, static=static)


def remember(problem: Gemm, forced: str | None, requested: Traits, plan: Plan) -> None:
    key = records.describe(problem, forced, requested)
    add(problem.out.device, "plans", [{"product": key, **records.choice_record(plan)}])


def algorithms(device: torch.device) -> list[Record]:
    return [
        record
        for (own, table, _), record in (loaded | tuned).items()
        if table == "algorithms" and json.loads(own) == machine.identity(device)
    ]


def add(device: torch.device, table: str, found: Iterable[Record]) -> None:
    with settings.lock:
        for record in found:
            place = place_of(machine.identity(device), table, record["product"])
            tuned[place] = record
            loaded.pop(place, None)
        if settings.file is not None:
            try:
                save(settings.file)
            except InputError as error:
                settings.warn_once(f"EP_GEMM_PLANS: {error}")


def save(path: Path) -> int:
    with settings.lock:
        plan_file.merge(path, newer=tuned, older=loaded)
        return len(tuned) + len(loaded)


def load(path: Path) -> int:
    global generation
    try:
        entries = plan_file.read(path)
    except OSError as error:
        raise InputError(f"cannot read plans from {path}: {error.strerror or error}") from error
    except (plan_file.Foreign, plan_file.Damaged) as error:
        settings.warn(f"{path} is ignored, since {error}")
        return 0
    if not entries:
        settings.warn(f"{path} holds no plans")
    machines = {own for own, _, _ in entries}
    local = {own for own in sorted(machines) if _is_local(json.loads(own), path)}
    own_entries, causes = {place: e for place, e in entries.items() if place[0] in local}, []
    for place, record in own_entries.items():
        try:
            records.check(place[1], record)
        except ValueError as error:
            causes.append(error)
        else:
            loaded[place] = record
            tuned.pop(place, None)
    generation += 1
    if causes:
        settings.warn(f"{path}: ignoring {len(causes)} of its entries, the first since {causes[0]}")
    return len(own_entries) - len(causes)


def load_named_file() -> None:
    """That of EP_GEMM_PLANS, which tuning will create if need be."""
    if settings.file is not None and (os.path.lexists(settings.file) or not settings.is_tuning()):
        try:
            load(settings.file)
        except InputError as error:
            settings.warn(f"EP_GEMM_PLANS: {error}")


def clear() -> None:
    global generation
    tuned.clear()
    loaded.clear()
    generation += 1


def _restore(record: Record, problem: Gemm, forced: str | None) -> Plan | None:
    name, traits = records.read_choice(record)
    allowed = registry.allowed_names(problem, forced)
    offer = registry.offer_of(name, problem, traits) if name in allowed else None
    if isinstance(offer, Plan):
        return dataclasses.replace(offer, tuned=True)
    cause = offer or f"its engine, {name!r}, is not one of {', '.join(map(repr, allowed))}"
    settings.warn_once(f"a tuned plan is ignored, since {cause}")
    return None


def _is_local(other: Record, path: Path) -> bool:
    """If not, a warning says how it differs from the local device that is most like it."""
    local = machine.local_identities(like=other)
    if other in local:
        return True
    own = max(local, key=lambda own: sum(other.get(name) == own[name] for name in own))
    names = [name for name in {**own, **other} if own.get(name) != other.get(name)]
    contrast = ", ".join(f"{name} {other.get(name)} (here {own.get(name)})" for name in names)
    if "device" in names:
        contrast = f"another device, {other.get('device')}"
    settings.warn(f"{path}: ignoring the plans for {contrast}")
    return False
