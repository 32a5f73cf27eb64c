"""What a test's body can use while it runs on a rank."""

import contextlib
import os
import signal

import torch

from support.environment import ON_GPU

# The worker fills these in.
rank = None  # an ep.testing.ranks.Rank
subgroups = {}  # by size: the gloo group of the first ranks

cleanup = contextlib.ExitStack()  # unwound after each job


def gather(value):
    """Every rank's value. It goes through pytest, so it works when the exchange does not."""
    rank.send(("gather", value))
    values = next(rank.messages(), None)
    if values is None:
        raise RuntimeError("another rank has already ended this test")
    return values


def barrier():
    gather(None)


def die():
    """Ends this rank with no clean-up. The test must be marked `ends_a_rank`."""
    if ON_GPU:
        torch.cuda.synchronize()  # dying with kernels in flight can fault all who share the GPU
    rank.send(("leaving", None))
    if ON_GPU:
        os._exit(0)
    os.kill(os.getpid(), signal.SIGKILL)


@contextlib.contextmanager
def noting(label):
    """Names the case of a loop in its failure."""
    try:
        yield
    except BaseException as error:
        error.add_note(f"in case: {label}")
        raise
