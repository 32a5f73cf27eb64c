"""No kernel waits for NCCL's, which hold their multiprocessors until their peers come.

NCCL takes two ranks on one GPU for two machines if their host ids differ. Without MPS each process
has all the multiprocessors in its turn, as it would on a GPU of its own.
"""

import json
import os
import time
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.crowd import Crowd
from support.environment import PLATFORM
from support.trips import Trip, make_case, make_exchange

import ep

pytestmark = pytest.mark.skipif(PLATFORM != "cuda", reason="needs an NVIDIA GPU")


def blocks_of_nccl(call, trace):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
        torch.cuda.synchronize()
    profile.export_chrome_trace(trace)
    events = json.loads(Path(trace).read_text())["traceEvents"]
    return max(e["args"]["grid"][0] for e in events if e["name"].startswith("ncclDevKernel"))


def every_kind_of_call(group):
    exchange = make_exchange(group, hidden=2048, max_tokens=40, timeout=10)
    assert exchange.num_sms == torch.cuda.get_device_properties().multi_processor_count
    warnings.filterwarnings("ignore", "ep: a rank's .* bytes of scratch")
    small = make_exchange(group, exact=True, max_tokens=40, scratch_allowance=0, timeout=10)
    trips = [Trip(exchange, make_case(exchange, 40), static=static) for static in (False, True)]
    chunks = Trip(small, make_case(small, ids=[[0] * 160] * 2))
    layer = ep.MoE(exchange, intermediate=256)

    def run(tokens):
        for trip in trips:
            trip.run()
            trip.check_gradients()
            trip.check_fp8(ep.FP8())
        chunks.run()
        layer(trips[0].x).sum().backward()
        Trip(exchange, make_case(exchange, tokens), "rank").run()  # the arena and the scratch grow

    return run


def exchange_while_nccl_waits(rank, folder):
    os.environ["NCCL_HOSTID"] = f"host {rank}"
    torch.cuda.set_device(0)
    dist.init_process_group("nccl")
    with mock.patch("ep.comm.group.device_identity", return_value=f"GPU {rank}"):
        run = every_kind_of_call(ep.Group(dist.new_group(backend="gloo")))
    ones = torch.ones(16 << 20, device="cuda")
    blocks = blocks_of_nccl(lambda: dist.all_reduce(ones.clone()), f"{folder}/{rank}.json")
    for _ in range(2):  # loading a kernel waits for the device, and the second pass adds gradients
        run(200)
    torch.cuda.synchronize()
    # Rank 0 issues the all-reduce first and rank 1 last, as FSDP's prefetch allows.
    work = dist.all_reduce(ones, async_op=True) if rank == 0 else None
    time.sleep(0.2)
    try:
        run(2000)
    finally:
        (work or dist.all_reduce(ones, async_op=True)).wait()
        torch.cuda.synchronize()
    assert ones.eq(2).all()
    dist.destroy_process_group()
    return blocks


@pytest.mark.parametrize("channels", [2, 64])
def test_calls_run_while_an_all_reduce_waits_for_its_peer(tmp_path, channels):
    environment = {
        "CUDA_MPS_PIPE_DIRECTORY": str(tmp_path),  # no daemon listens there
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_IB_DISABLE": "1",
        "NCCL_MIN_NCHANNELS": str(channels),
        "NCCL_MAX_NCHANNELS": str(channels),
    }
    with Crowd(2, exchange_while_nccl_waits, str(tmp_path), environment=environment) as ranks:
        assert ranks.results([0, 1]) == [channels] * 2
