"""Starts ranks on this machine, and passes messages between them and their parent."""

import contextlib
import multiprocessing
import os
import pickle
import signal
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple, Self

import torch

# Ranks are forked from a server that has imported these, and that never touches a GPU.
PRELOADED = ["ep"]
_EXIT_SECONDS = 60  # for a process that has closed its files


class Rank(NamedTuple):
    """What a rank's function gets."""

    number: int
    size: int
    folder: str  # shared by the ranks, and closed to other users
    parent: Connection

    def send(self, message: object) -> None:
        _send(self.parent, message)

    def messages(self) -> Iterator[Any]:
        """They end when the parent closes the ranks."""
        with contextlib.suppress(EOFError, ConnectionError):
            while True:
                yield pickle.loads(self.parent.recv_bytes())


class Exit(NamedTuple):
    """A rank's last message."""

    code: int

    def __str__(self) -> str:
        if self.code < 0:
            return f"was ended by {signal.Signals(-self.code).name}"
        return f"exited with code {self.code}"


class Ranks:
    """Runs `function(rank, *args)` in `size` processes, with this one's output and environment.

    They leave Ctrl-C to this process, and have `grace` seconds to end when it closes them: a rank
    that is killed while its kernels run can fault all who share its GPU.
    """

    def __init__(
        self,
        size: int,
        function: Callable[..., object],
        *args: object,
        environment: Mapping[str, str] | None = None,
        grace: float = 20,
    ) -> None:
        self.grace, self.folder = grace, tempfile.TemporaryDirectory(prefix="ep-")
        self.processes: list[BaseProcess] = []
        self._connections: dict[int, Connection] = {}  # of the ranks that have not exited
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(PRELOADED)
        task, variables = pickle.dumps((function, args)), {**os.environ, **(environment or {})}
        with (
            contextlib.ExitStack() as undo,
            Connection(os.dup(1)) as out,
            Connection(os.dup(2)) as errors,
        ):
            undo.callback(self.close)
            for number in range(size):
                self._connections[number], far = context.Pipe()
                rank = Rank(number, size, self.folder.name, far)
                process = context.Process(target=_main, args=(rank, variables, out, errors, task))
                with far:
                    process.start()
                self.processes.append(process)
            undo.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def send(self, number: int, message: object) -> None:
        if number in self._connections:
            _send(self._connections[number], message)

    def receive(self, deadline: float | None = None) -> tuple[int, Any] | None:
        """A rank's number and message. None if all have exited, or at the monotonic `deadline`."""
        seconds = None if deadline is None else max(deadline - time.monotonic(), 0)
        ready = wait(self._connections.values(), seconds) if self._connections else []
        for number, connection in self._connections.items():
            if connection in ready:
                with contextlib.suppress(EOFError, ConnectionError):
                    return number, pickle.loads(connection.recv_bytes())
                self._connections.pop(number).close()
                return number, Exit(_end(self.processes[number], _EXIT_SECONDS))
        return None

    def close(self) -> None:
        while self._connections:
            self._connections.popitem()[1].close()
        deadline = time.monotonic() + self.grace
        for process in self.processes:
            _end(process, max(deadline - time.monotonic(), 0))
        self.folder.cleanup()


def _send(connection: Connection, message: object) -> None:
    with contextlib.suppress(ConnectionError):  # the next read tells that the other end is gone
        connection.send_bytes(pickle.dumps(message))  # its `send` puts tensors in shared memory


def _end(process: BaseProcess, grace: float) -> int:
    process.join(grace)
    process.kill()
    process.join(10)  # one that is stuck in a driver outlives even that
    return -signal.SIGKILL if process.exitcode is None else process.exitcode


def _main(
    rank: Rank, variables: dict[str, str], out: Connection, errors: Connection, task: bytes
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.environ.clear()
    os.environ.update(variables)
    with out, errors:
        os.dup2(out.fileno(), 1)
        os.dup2(errors.fileno(), 2)
    torch.set_num_threads(max(len(os.sched_getaffinity(0)) // rank.size, 1))
    function, args = pickle.loads(task)  # only now, since its module may read the environment
    function(rank, *args)


@contextlib.contextmanager
def variable(name: str, value: str | None) -> Iterator[None]:
    """Sets or unsets an environment variable for a while."""
    saved = os.environ.pop(name, None)
    if value is not None:
        os.environ[name] = value
    try:
        yield
    finally:
        os.environ.pop(name, None)
        if saved is not None:
            os.environ[name] = saved
