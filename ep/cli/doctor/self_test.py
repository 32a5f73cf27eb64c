"""Runs all the cases, whatever becomes of each, and keeps the report up to date."""

import functools
import ipaddress
import re
import signal
import sys
import time
from pathlib import Path
from typing import Any

import ep
from ep import _core
from ep._base.errors import require_int
from ep.cli import output
from ep.cli.doctor import facts, session
from ep.cli.doctor.cases import CASES
from ep.cli.doctor.findings import Findings, Status, merge
from ep.cli.mps import private_mps
from ep.cli.ranks import EXIT_ERROR, EXIT_WRONG, gather, run_on_ranks
from ep.comm import launchers

CASE_SECONDS = 180.0
TOTAL_SECONDS = 900.0
_PASSED = (Status.OK, Status.SKIPPED)
_ADDRESS = re.compile(r"(?<![\w.:-])(\d+(\.\d+){3}|[\da-f]+(::?[\da-f]+){1,7})(?![\w-]|\.\d)")


class Report:
    """Written after every step, so that it outlives a machine that freezes."""

    def __init__(self, path: Path | None) -> None:
        self._path = path  # None on all ranks but the first
        self._results: dict[str, dict[str, Any]] = {
            name: {"test": name, "status": Status.NOT_RUN} for name in CASES
        }
        self._contents: dict[str, Any] = {"software": facts.software()}
        self._contents |= {"settings": facts.settings(), "set_up": []}
        self._save()

    def set_up(self, step: str, findings: Findings) -> None:
        self._contents |= findings.figures
        if findings.status is not Status.OK or findings.output:
            result = {"step": step, "status": findings.status, "notes": findings.notes}
            self._contents["set_up"].append(result | {"output": findings.output})
            self._show(step, findings)
        self._save()

    def add(self, name: str, findings: Findings, seconds: float) -> None:
        result: dict[str, Any] = {"status": findings.status, "seconds": round(seconds, 1)}
        result |= {"notes": findings.notes, "output": findings.output}
        self._results[name] |= result | {"figures": findings.figures}
        self._show(name, findings)
        self._save()

    def finish(self) -> int:
        statuses = [Status(result["status"]) for result in self._results.values()]
        if self._path is not None:
            counts = (f"{statuses.count(each)} {each}" for each in Status if each in statuses)
            print(f"\n{', '.join(counts)}. The report is {self._path}")
        if Status.WRONG in statuses:
            return EXIT_WRONG
        return 0 if all(status in _PASSED for status in statuses) else EXIT_ERROR

    def _show(self, name: str, findings: Findings) -> None:
        if self._path is not None:
            figures = findings.figures.items()
            words = [f"{key}: {value:,.1f}" for key, value in figures if isinstance(value, float)]
            if findings.notes:  # of a traceback, only who raised what
                lines = findings.notes[0].splitlines() or [""]
                said = next((line for line in lines[1:] if not line.startswith(" ")), "")
                words.insert(0, re.sub("Traceback .*", "", lines[0]) + said)
            print(f"{findings.status:<10} {name:<32} {'; '.join(words)}".rstrip(), flush=True)

    def _save(self) -> None:
        results = list(self._results.values())
        right = all(result["status"] in _PASSED for result in results)
        output.write_json(
            self._path, _anonymous({"right": right, **self._contents, "self_test": results})
        )


def _anonymous(value: Any) -> Any:
    """Without the home folder's name, or IP addresses other than loopback."""

    def hidden(match: re.Match[str]) -> str:
        try:
            return match[0] if ipaddress.ip_address(match[0]).is_loopback else "(an address)"
        except ValueError:
            return match[0]

    if isinstance(value, dict):
        return {key: _anonymous(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_anonymous(item) for item in value]
    if isinstance(value, str):
        return _ADDRESS.sub(hidden, value.replace(f"{Path.home()}/", "~/"))
    return value


def run(device: str, ranks: int | None, default_ranks: int, path: Path) -> int:
    if launchers.find_launcher() is not None and launchers.join_launcher().size > 1:
        return run_on_ranks(functools.partial(_on_launched_ranks, path), device, ranks, 1)
    ranks = require_int("--ranks", ranks or default_ranks, 1, _core.MAX_RANKS)
    report, left = Report(path), list(CASES)
    deadline = time.monotonic() + TOTAL_SECONDS
    print(f"{len(left)} cases on {ranks} {device} ranks", flush=True)
    # As an exception, SIGTERM still stops the ranks and the MPS daemon.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with private_mps(ranks if device == "cuda" else 0):
        while left and time.monotonic() < deadline:
            with session.Session(device, ranks) as running:
                if not _set_up(running, report):
                    break
                while left and running.is_usable and (began := time.monotonic()) < deadline:
                    name = left.pop(0)
                    report.add(name, running.run(name, CASE_SECONDS), time.monotonic() - began)
    return report.finish()


def _set_up(running: session.Session, report: Report) -> bool:
    for step in (session.SURVEY, session.JOIN):
        report.set_up(step, running.run(step, CASE_SECONDS))
        if not running.is_usable:
            return False
    return True


def _on_launched_ranks(path: Path, group: ep.Group) -> bool:
    """These cannot be started again, so a crash ends the run."""
    report = Report(path if group.rank == 0 else None)
    report.set_up(session.SURVEY, session.survey(group.device))
    report.set_up(session.JOIN, session.describe_ranks(group))
    deadline = time.monotonic() + TOTAL_SECONDS
    for name, case in CASES.items():
        began = time.monotonic()
        own = session.attempt(case, group)
        if not own.in_step:  # the others may never come to hear of it
            print(f"rank {group.rank}, {name}: {own.notes[-1]}", file=sys.stderr)
        report.add(name, merge(gather(own)), time.monotonic() - began)
        if any(gather(time.monotonic() > deadline)):
            break
    if (status := report.finish()) == EXIT_ERROR:
        raise ep.Error("some cases of the self-test did not finish")
    return status == 0
