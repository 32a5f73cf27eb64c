"""Ranks that last for one test, meet through `ep.init`, and may be killed or stopped."""

import atexit
import ctypes
import faulthandler
import os
import signal
import socket
import struct
import sys
import time
import traceback
from pathlib import Path

import pytest
import torch

from ep.testing.ranks import Exit, Ranks
from support import job, topology
from support.environment import ON_GPU, TIMEOUT

LIMIT = 150.0  # for anything that a crowd is waited for
kept = []  # what a rank holds until its process ends


def chaos_seeds(runs):
    """Those that EP_TEST_CHAOS asks for, or else so many."""
    first, _, last = os.environ.get("EP_TEST_CHAOS", str(runs)).partition("-")
    return range(int(first), int(last) + 1) if last else range(int(first))


class Crowd(Ranks):
    """Runs `function(rank, *args)` in each process. What they `note` collects in `notes`."""

    def __init__(self, size, function, *args, nodes="", environment=None):
        with socket.create_server(("127.0.0.1", 0)) as server:
            port = server.getsockname()[1]
        common = {
            "WORLD_SIZE": str(size),
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(port),
            "GLOO_SOCKET_IFNAME": "lo",
            "EP_RANKS_PER_NODE": "",
            **(environment or {}),
        }
        self.notes, self._ended = [[] for _ in range(size)], set()
        grace = TIMEOUT if ON_GPU else 0  # until its kernels have given up
        super().__init__(size, _serve, nodes, function, args, environment=common, grace=grace)

    def values(self, rank, kind):
        return [value for each, value in self.notes[rank] if each == kind]

    def await_note(self, kind, ranks):
        self._await(lambda: all(self.values(r, kind) or r in self._ended for r in ranks))
        assert all(self.values(rank, kind) for rank in ranks), self.describe()

    def await_exit(self, ranks):
        self._await(lambda: self._ended.issuperset(ranks))

    def results(self, ranks):
        """Of ranks that must return, and exit with 0."""
        __tracebackhide__ = True
        self.await_exit(ranks)
        if any(self.processes[r].exitcode != 0 or not self.values(r, "done") for r in ranks):
            pytest.fail(self.describe(), pytrace=False)
        return [self.values(rank, "done")[0] for rank in ranks]

    def wake(self, rank):
        """Once it has stopped."""
        process, deadline = self.processes[rank], time.monotonic() + LIMIT
        while process.is_alive() and ") T " not in Path(f"/proc/{process.pid}/stat").read_text():
            assert time.monotonic() < deadline, self.describe()
            time.sleep(0.01)
        os.kill(process.pid, signal.SIGCONT)

    def describe(self):
        return "\n".join(
            f"--- rank {rank}, exit code {process.exitcode} ---\n"
            + "\n".join(f"{kind}: {value}" for kind, value in self.notes[rank][-8:])
            for rank, process in enumerate(self.processes)
        )

    def _await(self, is_over):
        deadline = time.monotonic() + LIMIT
        while not is_over():
            if (received := self.receive(deadline)) is None:
                pytest.fail(f"a rank hangs\n{self.describe()}", pytrace=False)
            rank, message = received
            if isinstance(message, Exit):
                self._ended.add(rank)
            else:
                self.notes[rank].append(message)


def note(kind, value=None):
    job.rank.send((kind, value))


def suffer(number, seconds=0.0):
    """This process gets the signal then. The kernel sends it, so it can strike anywhere."""
    if not seconds:
        return os.kill(os.getpid(), number)
    system, timer = ctypes.CDLL("librt.so.1", use_errno=True), ctypes.c_void_p()
    event = struct.pack("Pii", 0, number, 0).ljust(64, b"\0")  # a sigevent with SIGEV_SIGNAL
    when = struct.pack("4l", 0, 0, *divmod(max(int(seconds * 1e9), 1), 10**9))
    assert system.timer_create(time.CLOCK_MONOTONIC, event, ctypes.byref(timer)) == 0
    assert system.timer_settime(timer, 0, when, None) == 0


def die():
    """With no clean-up. A rank that dies with kernels in flight can fault all who share its GPU."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
        os._exit(1)
    suffer(signal.SIGKILL)


def stop():
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    suffer(signal.SIGSTOP)


def _serve(rank, nodes, function, args):
    job.rank, os.environ["RANK"] = rank, str(rank.number)
    faulthandler.dump_traceback_later(LIMIT - 5, file=sys.__stderr__)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    torch.set_num_threads(1)
    topology.impose(nodes)
    try:
        with job.cleanup:
            result = function(rank.number, *args)
        note("done", result)
    except BaseException:
        note("failed", traceback.format_exc())
        sys.exit(1)
    finally:
        atexit._run_exitfuncs()  # as a program's end does, but a forked process's does not
