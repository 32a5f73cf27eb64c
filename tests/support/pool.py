"""Rank processes that serve many tests, since starting one takes seconds."""

import contextlib
import functools
import inspect
import os
import pickle
import socket
import subprocess
import sys
import tempfile
import time
from multiprocessing.connection import Connection, wait

import pytest

from support import topology
from support.environment import DEVICE, JOB_TIMEOUT, MAX_RANKS, TIMEOUT, WRAPPER
from support.forks import ForkedRank

_GRACE = TIMEOUT + 10  # by then every kernel has given up waiting
_MOST_RESTARTS = 4  # more would spend minutes on what is likely one fault


class Pool:
    """A job on R ranks takes the first R processes. If one of those is gone, all start afresh."""

    def __init__(
        self, size=MAX_RANKS, device=DEVICE, environment=None, *, forked=False, wrappers=None
    ):
        self.size = size
        self._restarts = 0
        self._forked = forked
        # A GPU's checker rejects CPU ranks.
        self._wrappers = wrappers or [WRAPPER if device == DEVICE else []] * size
        self._environment = {"EP_TEST_DEVICE": device, **(environment or {})}
        self._start()

    def run(self, ranks, function, *args, **kwargs):
        """Each rank's `function(group, *args, **kwargs)`; the function must be module-level."""
        __tracebackhide__ = True
        if any(process.poll() is not None for process in self._processes[:ranks]):
            if self._restarts == _MOST_RESTARTS:
                pytest.fail("the ranks keep dying; see the earlier failures", pytrace=False)
            self._restarts += 1
            self._stop()
            self._start()
        job = (ranks, function.__module__, function.__name__, args, kwargs)
        try:
            for rank in range(ranks):
                self._connection(rank).send_bytes(pickle.dumps(job))
            results, failures = self._collect(ranks)
        except BaseException:
            self._stop()
            raise
        if failures:
            pytest.fail(_report(failures), pytrace=False)
        return [results[rank] for rank in range(ranks)]

    def close(self):
        codes = self._stop()
        assert not any(codes.values()), f"exit codes by rank: {codes}"

    def _start(self):
        self._folder = tempfile.TemporaryDirectory(prefix="ep-tests-")
        self._listeners, self._processes, self._connections = [], [], {}
        environment = {
            **os.environ,
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),  # the same ep and tests
            "GLOO_SOCKET_IFNAME": "lo",
            "OMP_NUM_THREADS": "1",
            **self._environment,
        }
        for rank in range(self.size):
            listener = socket.socket(socket.AF_UNIX)
            listener.bind(f"{self._folder.name}/{rank}")
            listener.listen()
            self._listeners.append(listener)
            self._processes.append(self._start_rank(rank, environment))

    def _start_rank(self, rank, environment):
        arguments = (self._folder.name, rank, self.size)
        if self._forked:
            return ForkedRank(arguments, environment)
        worker = [sys.executable, "-P", "-m", "support.worker", *map(str, arguments)]
        return subprocess.Popen(
            [*self._wrappers[rank], *worker],
            env=environment,
            stdin=subprocess.DEVNULL,
            process_group=0,  # a Ctrl-C must not end a rank whose kernels run
        )

    def _connection(self, rank):
        deadline = time.monotonic() + JOB_TIMEOUT
        while rank not in self._connections:
            if wait([self._listeners[rank]], 0.1):
                self._connections[rank] = Connection(self._listeners[rank].accept()[0].detach())
            elif self._processes[rank].poll() is not None or time.monotonic() > deadline:
                pytest.fail(f"rank {rank} did not start; see its output", pytrace=False)
        return self._connections[rank]

    def _collect(self, ranks):
        running = {self._connections[rank]: rank for rank in range(ranks)}
        results, failures, gathered = {}, {}, {}
        deadline = time.monotonic() + JOB_TIMEOUT
        while running:
            ready = wait(running, max(deadline - time.monotonic(), 0))
            if not ready:
                failures.update(dict.fromkeys(running.values(), "did not finish"))
                pytest.fail(_report(failures), pytrace=False)
            for connection in ready:
                rank = running[connection]
                kind, value = _receive(connection)
                if kind == "gather":
                    gathered[rank] = value
                    continue
                del running[connection]
                if kind in ("left", "crashed"):
                    code = self._processes[rank].wait(_GRACE)
                    del self._connections[rank]
                    connection.close()
                if kind in ("done", "left"):
                    results[rank] = value
                else:
                    failures[rank] = value or f"exited with code {code}"
                    deadline = min(deadline, time.monotonic() + _GRACE)
            if gathered and (len(gathered) == ranks or len(running) < ranks):
                reply = [gathered[r] for r in range(ranks)] if len(gathered) == ranks else None
                for rank in gathered:
                    self._connections[rank].send_bytes(pickle.dumps(reply))
                gathered = {}
        return results, failures

    def _stop(self):
        """Ranks exit once their connection closes. Gives the codes of those that were in use."""
        in_use = list(self._connections)
        for channel in (*self._connections.values(), *self._listeners):
            channel.close()
        self._connections = {}
        deadline = time.monotonic() + _GRACE
        for process in self._processes:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(max(deadline - time.monotonic(), 0))
            process.kill()
            process.wait(_GRACE)
        self._folder.cleanup()
        return {rank: self._processes[rank].returncode for rank in in_use}


@contextlib.contextmanager
def nodes_pool(nodes, shuttles="", **more_environment):
    """A pool on the CPU that is cut into those nodes, whatever the other tests run on."""
    environment = {"EP_TEST_NODES": nodes, "EP_TEST_SHUTTLES": shuttles, **more_environment}
    with contextlib.closing(
        Pool(topology.ranks_of(nodes), "cpu", environment, forked=True)
    ) as pool:
        yield pool


def _receive(connection):
    try:
        return pickle.loads(connection.recv_bytes())
    except (EOFError, ConnectionError):
        return "crashed", None


def _report(failures):
    """In order of arrival, since the first failure tends to cause the rest."""
    ranks_by_text = {}
    for rank, text in failures.items():
        ranks_by_text.setdefault(text, []).append(rank)
    return "\n".join(f"--- ranks {ranks} ---\n{text}" for text, ranks in ranks_by_text.items())


def on_ranks(*sizes):
    """Runs a test's body on each rank, once per rank count. Its first argument is the ep.Group."""

    def decorate(body):
        @functools.wraps(body)
        def test(pool, ranks, **arguments):
            __tracebackhide__ = True
            pool.run(ranks, body, **arguments)

        test.body_on_ranks = body  # with its own decorators, which unwrapping would drop
        names = ["pool", "ranks", *list(inspect.signature(body).parameters)[1:]]
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        test.__signature__ = inspect.Signature([inspect.Parameter(name, kind) for name in names])
        return pytest.mark.parametrize("ranks", sizes, ids="R{}".format)(test)

    return decorate
