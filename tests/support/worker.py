"""One rank of a pool: runs jobs until pytest hangs up."""

import contextlib
import datetime
import faulthandler
import gc
import importlib
import os
import signal
import sys
import traceback
import warnings
from multiprocessing.connection import Connection

import torch
import torch.distributed as dist

import ep
from ep.testing.ranks import Rank
from support import emulation, job, topology
from support.environment import EMULATED, JOB_TIMEOUT, MAX_RANKS, NODES, ON_GPU, STAGING


def main(own):
    rank, size, folder, _ = job.rank = own
    faulthandler.enable()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # background shells ignore it
    torch.set_num_threads(1)
    topology.impose(NODES)
    emulation.impose(EMULATED)
    device = torch.device("cpu")
    if ON_GPU:
        device = torch.device("cuda", rank % torch.cuda.device_count())
        torch.cuda.set_device(device)
        torch.ones(1, device=device).sum().item()  # all ranks make their contexts at once

    timeout = datetime.timedelta(seconds=JOB_TIMEOUT)
    store = dist.FileStore(f"{folder}/store", size)
    backend = os.environ.get("EP_TEST_BACKEND", "gloo")
    if "nccl" in backend:  # it shares a GPU only between ranks that it takes for different machines
        os.environ.update(NCCL_HOSTID=str(rank), NCCL_SOCKET_IFNAME="lo", NCCL_NET="Socket")
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
    for ranks in range(1 if size <= MAX_RANKS else size - 1, size):  # each costs threads
        job.subgroups[ranks] = dist.new_group(list(range(ranks)), timeout=timeout)
    job.subgroups[size] = dist.group.WORLD
    gc.freeze()  # makes the collection after each job cheap

    for message in own.messages():
        own.send(serve(device, *message))
    job.subgroups.clear()
    dist.destroy_process_group()


def serve(device, ranks, module, name, args, kwargs):
    faulthandler.dump_traceback_later(JOB_TIMEOUT - 5)
    try:
        function = getattr(importlib.import_module(module), name)
        function = getattr(function, "body_on_ranks", function)
        with job.cleanup, topology.staging(STAGING), warnings.catch_warnings():
            warnings.filterwarnings("error", "ep: the arena is full")
            # A group for each job, so that one that fails cannot leave the next out of step.
            result = function(ep.Group(job.subgroups[ranks], device), *args, **kwargs)
            if ON_GPU:
                torch.cuda.synchronize()
        outcome = "done", result
    except BaseException as error:
        outcome = "failed", describe(error)
    faulthandler.cancel_dump_traceback_later()
    gc.collect()
    return outcome


def describe(error):
    """pytest does not rewrite a rank's asserts, so the innermost frame's values stand in."""
    lines = traceback.format_exception(error)
    if isinstance(error, AssertionError) and not error.args:
        frame, _ = list(traceback.walk_tb(error.__traceback__))[-1]
        for name, value in frame.f_locals.items():
            with contextlib.suppress(Exception):
                lines.append(f"    {name} = {value!r:.300}\n")
    return "".join(lines)


if __name__ == "__main__":
    number, size, folder, descriptor = sys.argv[1:]
    main(Rank(int(number), int(size), folder, Connection(int(descriptor))))
