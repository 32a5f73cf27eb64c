"""Ranks on the CPU that are forked from one process, and so share one import of torch."""

import multiprocessing
import os
import subprocess

_context = multiprocessing.get_context("forkserver")
_PRELOADED = ["torch", "torch._dynamo", "torch.distributed", "ep", "pytest", "hypothesis"]
pipe = _context.Pipe


def fork(function, *args):
    _context.set_forkserver_preload(_PRELOADED)
    process = _context.Process(target=function, args=args)
    process.start()
    return process


class ForkedRank:
    """As much of a Popen as a pool uses."""

    def __init__(self, arguments, environment):
        self._process = fork(_serve, arguments, environment)
        self.kill = self._process.kill

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def wait(self, seconds):
        self._process.join(seconds)
        if self.returncode is None:
            raise subprocess.TimeoutExpired("a rank", seconds)
        return self.returncode


def _serve(arguments, environment):
    os.environ.update(environment)
    from support import worker  # only now, as it reads the environment

    worker.main(*arguments)
