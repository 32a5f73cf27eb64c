"""Runs all the cases, whatever becomes of each, and gives each step's name and findings."""

import faulthandler
import os
import signal
import sys
import time
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import ep
from ep.testing import facts, gloo
from ep.testing.launch import supervising
from ep.testing.ranks import Exit, Rank, Ranks
from ep.testing.self_test.cases import CASES, PAIRS
from ep.testing.self_test.findings import Findings, Status, attempt, merge

CASE_SECONDS = 180.0
TOTAL_SECONDS = 900.0
GRACE_SECONDS = 10.0
# The steps before any case. The first one's findings tell why the second fails.
SURVEY, JOIN = "looking at the machine", "making the group"
_LOG_CHARACTERS = 3000


def run_on_launched_ranks(group: ep.Group) -> Iterator[tuple[str, Findings]]:
    """These cannot be started again, so a crash ends the run."""
    yield JOIN, _describe_ranks(group)
    deadline = time.monotonic() + TOTAL_SECONDS
    for name, case in CASES.items():
        began = time.monotonic()
        own = attempt(case, group)
        if not own.in_step:  # the others may never come to hear of it
            print(f"rank {group.rank}, {name}: {own.notes[-1]}", file=sys.stderr)
        merged = merge(gloo.gather(own))
        merged.seconds = time.monotonic() - began
        yield name, merged
        if name == PAIRS and merged.status is Status.ERROR:
            return  # each further case would only wait for the same path
        if any(gloo.gather(time.monotonic() > deadline)):
            return


def run_on_new_ranks(device: str, size: int) -> Generator[tuple[str, Findings], None, None]:
    """Watches them from this process, which touches no GPU, and restarts them after a failure."""
    left, deadline = list(CASES), time.monotonic() + TOTAL_SECONDS
    with supervising(device, size):
        while left and time.monotonic() < deadline:
            with Ranks(size, _serve, device, grace=GRACE_SECONDS) as ranks:
                for step in (SURVEY, JOIN):
                    yield step, (found := _take_step(ranks, step))
                    if not found.in_step:
                        return
                while left and found.in_step and time.monotonic() < deadline:
                    yield left[0], (found := _take_step(ranks, left.pop(0)))


def _take_step(ranks: Ranks, step: str) -> Findings:
    began, found = time.monotonic(), dict[int, Findings]()
    deadline, numbers = began + CASE_SECONDS, range(len(ranks.processes))
    for number in numbers:
        ranks.send(number, step)
    while len(found) < len(numbers) and (message := ranks.receive(deadline)):
        number, own = message
        if isinstance(own, Exit):
            own = Findings(Status.CRASHED, [f"the process {own}"], in_step=False)
        found[number] = own
        if not own.in_step:  # the others may be waiting for that rank
            deadline = min(deadline, time.monotonic() + ranks.grace)
    for number in set(numbers) - found.keys():
        ranks.processes[number].terminate()  # it prints where it is
        ranks.processes[number].join(ranks.grace)
        found[number] = Findings(Status.TIMED_OUT, ["no answer came in time"], in_step=False)
    merged = merge([found[number] for number in numbers])
    merged.seconds, merged.in_step = (
        time.monotonic() - began,
        all(f.in_step for f in found.values()),
    )
    for log in sorted(Path(ranks.folder.name).glob("rank *")):  # drivers report their faults there
        if text := log.read_text(errors="replace").strip():
            is_long = len(text) > 2 * _LOG_CHARACTERS
            cut = f"{text[:_LOG_CHARACTERS]}\n...\n{text[-_LOG_CHARACTERS:]}"
            merged.output[log.name] = cut if is_long else text
            log.write_bytes(b"")
    return merged


def survey(device: torch.device) -> Findings:
    """It does not raise, since the other ranks are waiting."""
    found: dict[str, Any] = {"libraries": facts.libraries(), "rdma_devices": facts.rdma_devices()}
    try:
        found["gpus"] = facts.gpus() if device.type == "cuda" else []
        found["between_nodes"] = facts.network(device)
    except Exception as error:
        return Findings(Status.ERROR, [str(error)], found, in_step=False)
    return Findings(figures=found)


def _describe_ranks(group: ep.Group) -> Findings:
    """Machines may differ in their software, so each one's first rank describes its own."""
    own = None
    if (
        group._network is not None
        and group._machines.index(group._machines[group.rank]) == group.rank
    ):
        own = {"software": facts.software(), "settings": facts.settings()}
        own |= survey(group.device).figures
    nodes = [each for each in gloo.gather(own) if each is not None]
    return Findings(figures={"ranks": gloo.gather(facts.rank(group)), "nodes": nodes})


def _serve(rank: Rank, kind: str) -> None:
    with Path(rank.folder, f"rank {rank.number}").open("ab") as log:
        for descriptor in (1, 2):
            os.dup2(log.fileno(), descriptor)
    faulthandler.enable()
    faulthandler.register(signal.SIGTERM, chain=True)
    device = torch.device(kind)
    if kind == "cuda":  # not by the local rank of a launcher that started only the parent
        device = torch.device(kind, rank.number % max(torch.cuda.device_count(), 1))
    for step in rank.messages():
        try:
            if step == SURVEY:
                findings = survey(device) if rank.number == 0 else Findings()
            elif step == JOIN:
                gloo.join(rank.folder, rank.number, rank.size)
                group = ep.Group(dist.group.WORLD, device)
                if kind == "cuda":
                    torch.cuda.set_device(device)
                findings = _describe_ranks(group)
            else:
                findings = attempt(CASES[step], group)
        except Exception as error:
            findings = Findings(Status.ERROR, [str(error)], in_step=False)
        rank.send(findings)
