"""Rank processes that serve many tests, since starting one takes seconds."""

import contextlib
import functools
import inspect
import os
import sys
import time

import pytest

from ep.testing.ranks import Exit, Ranks
from support import topology
from support.environment import DEVICE, JOB_TIMEOUT, MAX_RANKS, TIMEOUT, WRAPPER

_GRACE = TIMEOUT + 10  # by then every kernel has given up waiting
_MOST_RESTARTS = 4  # more would spend minutes on what is likely one fault


class Pool:
    """A job on R ranks takes the first R processes. If one of those is gone, all start afresh.

    Ranks on the CPU are forked, unless `forked` is false or they have `wrappers`: the commands
    to put before each one's. Other ranks are new interpreters.
    """

    def __init__(
        self, size=MAX_RANKS, device=DEVICE, environment=None, *, forked=True, wrappers=None
    ):
        self.size = size
        self._restarts = 0
        # A GPU's checker rejects CPU ranks.
        self._wrappers = wrappers or [WRAPPER if device == DEVICE else []] * size
        if forked and device == "cpu" and not any(self._wrappers):
            self._wrappers = None
        self._environment = {
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),  # the same ep and tests
            "GLOO_SOCKET_IFNAME": "lo",
            "OMP_NUM_THREADS": "1",
            "EP_TEST_DEVICE": device,
            **(environment or {}),
        }
        self._start()

    def run(self, ranks, function, *args, **kwargs):
        """Each rank's `function(group, *args, **kwargs)`; the function must be module-level."""
        __tracebackhide__ = True
        if not all(process.is_alive() for process in self._ranks.processes[:ranks]):
            if self._restarts == _MOST_RESTARTS:
                pytest.fail("the ranks keep dying; see the earlier failures", pytrace=False)
            self._restarts += 1
            self._stop()
            self._start()
        self._in_use.update(range(ranks))
        try:
            for rank in range(ranks):
                self._ranks.send(
                    rank, (ranks, function.__module__, function.__name__, args, kwargs)
                )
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
        self._in_use = set()
        self._ranks = Ranks(
            self.size, _become_worker, self._wrappers, environment=self._environment, grace=_GRACE
        )

    def _collect(self, ranks):
        running, results, failures, gathered = set(range(ranks)), {}, {}, {}
        deadline = time.monotonic() + JOB_TIMEOUT
        while running:
            if (received := self._ranks.receive(deadline)) is None:
                failures.update(dict.fromkeys(running, "did not finish"))
                pytest.fail(_report(failures), pytrace=False)
            rank, message = received
            if isinstance(message, Exit):
                if rank not in running:
                    continue  # a rank that is in use and exits badly fails `close`
                self._in_use.discard(rank)
                message = ("done", None) if rank in results else ("failed", str(message))
            kind, value = message
            if kind == "gather":
                gathered[rank] = value
            elif kind == "failed":
                failures[rank] = value
                deadline = min(deadline, time.monotonic() + _GRACE)
            else:
                results[rank] = value
            if kind in ("done", "failed"):  # one that is "leaving" is done once it has exited
                running.remove(rank)
            if gathered and (len(gathered) == ranks or results or failures):
                reply = [gathered[r] for r in range(ranks)] if len(gathered) == ranks else None
                for waiting in gathered:
                    self._ranks.send(waiting, reply)
                gathered = {}
        return results, failures

    def _stop(self):
        """Gives the exit codes of the ranks that were in use."""
        self._ranks.close()
        in_use, self._in_use = self._in_use, set()
        return {rank: self._ranks.processes[rank].exitcode for rank in in_use}


def _become_worker(rank, wrappers):
    if wrappers is None:
        from support import worker

        return worker.main(rank)
    os.set_inheritable(rank.parent.fileno(), True)
    os.setpgid(0, 0)  # a Ctrl-C must not end a rank whose kernels run
    arguments = map(str, (*rank[:3], rank.parent.fileno()))
    command = [*wrappers[rank.number], sys.executable, "-P", "-m", "support.worker", *arguments]
    os.execvp(command[0], command)


@contextlib.contextmanager
def nodes_pool(nodes, staging="", **more_environment):
    """A pool on the CPU that is cut into those nodes, whatever the other tests run on."""
    environment = {"EP_TEST_NODES": nodes, "EP_TEST_STAGING": staging, **more_environment}
    with contextlib.closing(Pool(topology.ranks_of(nodes), "cpu", environment)) as pool:
        yield pool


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
