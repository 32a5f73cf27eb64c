"""Ranks that take one step at a time, watched from a process that touches no GPU."""

import faulthandler
import multiprocessing
import os
import signal
import tempfile
import time
import traceback
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Self

import torch
import torch.distributed as dist

import ep
from ep.cli import gloo
from ep.cli.doctor import facts
from ep.cli.doctor.cases import CASES
from ep.cli.doctor.findings import Case, Findings, Status, merge

# The steps before any case. The first one's findings tell why the second fails.
SURVEY, JOIN = "looking at the machine", "making the group"
_GRACE_SECONDS = 10.0
_LOG_CHARACTERS = 3000


def attempt(case: Case, group: ep.Group) -> Findings:
    findings = Findings()
    try:
        with torch.no_grad():
            case(group, findings)
    except Exception as error:
        findings.blames_peer = isinstance(error, ep.PeerError)
        findings.notes.append(traceback.format_exc().strip())
        if findings.status is not Status.WRONG:
            findings.status = Status.ERROR
        findings.in_step = False
    return findings


def survey(device: torch.device) -> Findings:
    gpus = facts.gpus() if device.type == "cuda" else []
    found = {"libraries": facts.libraries(), "between_nodes": facts.network(device), "gpus": gpus}
    return Findings(figures=found)


def describe_ranks(group: ep.Group) -> Findings:
    return Findings(figures={"ranks": gloo.gather(facts.rank(group))})


class Session:
    def __init__(self, device: str, ranks: int) -> None:
        self.is_usable = True
        self._folder = tempfile.TemporaryDirectory(prefix="ep-")
        self._processes: list[BaseProcess] = []
        self._pipes: list[Connection] = []
        self._logs = [Path(self._folder.name, f"{rank}.log") for rank in range(ranks)]
        self._logged = [0] * ranks
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["ep.cli.main"])
        for rank, log in enumerate(self._logs):
            log.touch()
            near, far = context.Pipe()
            process = context.Process(target=_serve, args=(far, device, rank, ranks, log))
            with far:
                process.start()
            self._processes.append(process)
            self._pipes.append(near)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for pipe in self._pipes:
            pipe.close()  # an idle rank then leaves by itself
        deadline = time.monotonic() + _GRACE_SECONDS
        for process in self._processes:
            process.join(max(deadline - time.monotonic(), 0))
            process.kill()
        for process in self._processes:
            process.join(_GRACE_SECONDS)
        self._folder.cleanup()

    def run(self, step: str, seconds: float) -> Findings:
        deadline = time.monotonic() + seconds
        found: dict[int, Findings] = {}
        waiting = {pipe: rank for rank, pipe in enumerate(self._pipes)}
        for pipe, rank in list(waiting.items()):
            try:
                pipe.send(step)
            except OSError:
                found[waiting.pop(pipe)] = self._crash(rank)
        while waiting and (left := deadline - time.monotonic()) > 0:
            ready = wait(list(waiting), left)
            for pipe in [each for each in waiting if each in ready]:
                rank = waiting.pop(pipe)
                try:
                    found[rank] = pipe.recv()
                except (EOFError, OSError):
                    found[rank] = self._crash(rank)
                self.is_usable &= found[rank].in_step
                if not self.is_usable:  # the others may be waiting for that rank
                    deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
        for rank in waiting.values():
            found[rank] = self._hang(rank)
        merged = merge([found[rank] for rank in range(len(found))])
        merged.output = self._new_output()
        return merged

    def _crash(self, rank: int) -> Findings:
        self.is_usable = False
        self._processes[rank].join(_GRACE_SECONDS)
        code = self._processes[rank].exitcode or 0
        how = f"was ended by {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"
        return Findings(Status.CRASHED, [f"the process {how}"])

    def _hang(self, rank: int) -> Findings:
        self.is_usable = False
        self._processes[rank].terminate()  # it prints where it is
        self._processes[rank].join(_GRACE_SECONDS)
        return Findings(Status.TIMED_OUT, ["no answer came in time"])

    def _new_output(self) -> dict[str, str]:
        """What the ranks have printed since the last step: drivers report their faults there."""
        output = {}
        for rank, log in enumerate(self._logs):
            whole = log.read_bytes()
            text = whole[self._logged[rank] :].decode(errors="replace").strip()
            self._logged[rank] = len(whole)
            if len(text) > 2 * _LOG_CHARACTERS:
                text = f"{text[:_LOG_CHARACTERS]}\n...\n{text[-_LOG_CHARACTERS:]}"
            if text:
                output[f"rank {rank}"] = text
        return output


def _serve(pipe: Connection, kind: str, rank: int, ranks: int, log: Path) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends the ranks
    with log.open("ab") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    faulthandler.enable()
    faulthandler.register(signal.SIGTERM, chain=True)
    torch.set_num_threads(max(len(os.sched_getaffinity(0)) // ranks, 1))
    device = torch.device(kind)
    if kind == "cuda":  # not by the local rank of a launcher that started only the parent
        device = torch.device(kind, rank % max(torch.cuda.device_count(), 1))
    try:
        while True:
            step = pipe.recv()
            try:
                if step == SURVEY:
                    findings = survey(device) if rank == 0 else Findings()
                elif step == JOIN:
                    gloo.meet_in_folder(str(log.parent), rank, ranks)
                    group = ep.Group(dist.group.WORLD, device)
                    if kind == "cuda":
                        torch.cuda.set_device(device)
                    findings = describe_ranks(group)
                else:
                    findings = attempt(CASES[step], group)
            except Exception as error:
                findings = Findings(Status.ERROR, [str(error)], in_step=False)
            pipe.send(findings)
    except (EOFError, BrokenPipeError):
        return
