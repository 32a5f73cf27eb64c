"""The lines and the report of `ep doctor --self-test`."""

import contextlib
import functools
import ipaddress
import re
import traceback
from pathlib import Path
from typing import Any

import torch

import ep
from ep.bench.bench import Report
from ep.cli.output import write_json
from ep.comm import launchers
from ep.testing import facts
from ep.testing.launch import EXIT_ERROR, EXIT_WRONG, run_on_ranks
from ep.testing.self_test import runner
from ep.testing.self_test.cases import CASES
from ep.testing.self_test.findings import Findings, Status

_LAUNCHED = "joining the launcher's ranks"
_ADDRESS = re.compile(r"(?<![\w.:-])(\d+(\.\d+){3}|[\da-f]+(::?[\da-f]+){1,7})(?![\w-]|\.\d)")


def run(device: str, ranks: int | None, default_ranks: int, path: Path) -> int:
    if launchers.find_launcher() is not None and (launched := launchers.join_launcher()).size > 1:
        if launched.rank > 0:
            return run_on_ranks(functools.partial(_on_launched_ranks, None), device, ranks, 1)
        return _lead_launched_ranks(device, ranks, _Reporter(path))
    print(f"{len(CASES)} cases on {ranks or default_ranks} {device} ranks", flush=True)
    reporter = _Reporter(path)
    with contextlib.closing(runner.run_on_new_ranks(device, ranks or default_ranks)) as steps:
        for step in steps:
            reporter.add(*step)
    return reporter.finish()


class _Reporter:
    """The file is written after every step, so that it outlives a machine that freezes."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._results: dict[str, Report] = {n: {"test": n, "status": Status.NOT_RUN} for n in CASES}
        self._report: Report = {"right": False, "software": facts.software()}
        self._report |= {"settings": facts.settings(), "set_up": []}
        self._report["self_test"] = list(self._results.values())
        write_json(path, _anonymous(self._report))

    def add(self, name: str, found: Findings) -> None:
        result: Report = {"status": found.status, "notes": found.notes, "output": found.output}
        is_shown = name in self._results or found.status is not Status.OK or found.output
        if name in self._results:
            result |= {"seconds": round(found.seconds, 1), "figures": found.figures}
            self._results[name] |= result
        else:
            self._report |= found.figures
            self._report["set_up"] += [{"step": name} | result] if is_shown else []
        steps = [*self._report["set_up"], *self._results.values()]
        self._report["right"] = all(r["status"] in (Status.OK, Status.SKIPPED) for r in steps)
        write_json(self._path, _anonymous(self._report))
        if is_shown:
            _show(name, found)

    def finish(self) -> int:
        statuses = [result["status"] for result in self._results.values()]
        counts = ", ".join(f"{statuses.count(each)} {each}" for each in Status if each in statuses)
        is_right = self._report["right"]
        verdict = f"\n{'PASSED' if is_right else 'FAILED'}: {counts}. The report is {self._path}"
        print(verdict, flush=True)
        return 0 if is_right else EXIT_WRONG if Status.WRONG in statuses else EXIT_ERROR


def _lead_launched_ranks(device: str, ranks: int | None, reporter: _Reporter) -> int:
    """The machine is described first, since joining the others is what most often fails."""
    reporter.add(runner.SURVEY, runner.survey(torch.device(device)))
    try:
        return run_on_ranks(functools.partial(_on_launched_ranks, reporter), device, ranks, 1)
    except Exception:
        reporter.add(_LAUNCHED, Findings(Status.ERROR, [traceback.format_exc().strip()]))
        return reporter.finish()


def _on_launched_ranks(reporter: _Reporter | None, group: ep.Group) -> int:
    for step in runner.run_on_launched_ranks(group):
        if reporter is not None:
            reporter.add(*step)
    return 0 if reporter is None else reporter.finish()


def _show(name: str, found: Findings) -> None:
    words = [f"{key}: {value:,.1f}" for key, value in found.figures.items() if type(value) is float]
    if found.notes:  # of a traceback, only who raised what
        first, *rest = found.notes[0].splitlines() or [""]
        said = next((line for line in rest if not line.startswith(" ")), "")
        words.insert(0, re.sub("Traceback .*", "", first) + said)
    print(f"{found.status:<10} {name:<32} {'; '.join(words)}".rstrip(), flush=True)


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
