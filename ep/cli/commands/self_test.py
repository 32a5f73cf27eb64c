"""The lines and the report of `ep doctor --self-test`."""

import contextlib
import functools
import ipaddress
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import ep
from ep.bench.bench import Report
from ep.cli.output import write_json
from ep.comm import launchers
from ep.testing import facts
from ep.testing.launch import EXIT_ERROR, EXIT_WRONG, run_on_ranks
from ep.testing.self_test import runner
from ep.testing.self_test.cases import CASES
from ep.testing.self_test.findings import Findings, Status

_ADDRESS = re.compile(r"(?<![\w.:-])(\d+(\.\d+){3}|[\da-f]+(::?[\da-f]+){1,7})(?![\w-]|\.\d)")


def run(device: str, ranks: int | None, default_ranks: int, path: Path) -> int:
    if launchers.find_launcher() is not None and launchers.join_launcher().size > 1:
        return run_on_ranks(functools.partial(_on_launched_ranks, path), device, ranks, 1)
    print(f"{len(CASES)} cases on {ranks or default_ranks} {device} ranks", flush=True)
    with contextlib.closing(runner.run_on_new_ranks(device, ranks or default_ranks)) as steps:
        return _report(steps, path)


def _on_launched_ranks(path: Path, group: ep.Group) -> int:
    steps = runner.run_on_launched_ranks(group)
    if group.rank == 0:
        return _report(steps, path)
    list(steps)
    return 0


def _report(steps: Iterable[tuple[str, Findings]], path: Path) -> int:
    """The file is written after every step, so that it outlives a machine that freezes."""
    results: dict[str, Report] = {name: {"test": name, "status": Status.NOT_RUN} for name in CASES}
    report: Report = {"right": False, "software": facts.software(), "settings": facts.settings()}
    report |= {"set_up": [], "self_test": list(results.values())}
    write_json(path, _anonymous(report))
    for name, found in steps:
        result = {"status": found.status, "notes": found.notes, "output": found.output}
        if name in results:
            results[name] |= result | {"seconds": round(found.seconds, 1), "figures": found.figures}
            _show(name, found)
        else:
            report |= found.figures
            if found.status is not Status.OK or found.output:
                report["set_up"].append({"step": name} | result)
                _show(name, found)
        report["right"] = all(r["status"] in (Status.OK, Status.SKIPPED) for r in results.values())
        write_json(path, _anonymous(report))
    statuses = [result["status"] for result in results.values()]
    counts = ", ".join(f"{statuses.count(each)} {each}" for each in Status if each in statuses)
    print(f"\n{'PASSED' if report['right'] else 'FAILED'}: {counts}. The report is {path}")
    return 0 if report["right"] else EXIT_WRONG if Status.WRONG in statuses else EXIT_ERROR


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
