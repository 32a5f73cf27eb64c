"""ep.init_process_group chooses its backend by the ranks' devices, and not by the launcher's."""

import atexit
import copy
import os

import pytest
import torch
import torch.distributed as dist
from support import job
from support.pool import on_ranks
from support.trips import make_exchange

import ep
from ep import _core


@pytest.mark.parametrize(
    ("device", "sharing", "backend"),
    [("cuda", 1, "nccl"), ("cuda", 2, "nccl"), ("cpu", 2, "gloo")],
)
@on_ranks(2)
def test_the_backend(group, device, sharing, backend):
    pretended, calls = copy.copy(group), []
    pretended.device = torch.device(device)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ep.Group, "_ranks_on_device", sharing)
        patch.setattr(os, "environ", environment := {})
        patch.setattr(atexit, "register", lambda function: None)
        patch.setattr(dist, "is_initialized", lambda: False)
        patch.setattr(
            dist, "init_process_group", lambda *args, **options: calls.append((args, options))
        )
        ep.init_process_group(pretended)
    ((args, options),) = calls
    assert (args, options["rank"], options["world_size"]) == ((backend,), group.rank, 2)
    assert options["store"].host == "127.0.0.1"
    hosts = set(job.gather(environment.get("NCCL_HOSTID")))
    assert len(hosts) == 2 if (device, sharing) == ("cuda", 2) else hosts == {None}


@pytest.mark.parametrize(("backend", "leaving_room"), [(None, 2), ("nccl", 2), ("gloo", 1)])
@on_ranks(1)
def test_an_exchange_leaves_room_for_a_process_group_to_come(group, backend, leaving_room):
    made, config = {}, _core.EndpointConfig
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist, "is_initialized", lambda: backend is not None)
        patch.setattr(dist, "get_backend_config", lambda: f"cuda:{backend}")
        patch.setattr(ep.Group, "_ranks_on_device", 2)
        patch.setattr(_core, "EndpointConfig", lambda *a, **k: made.update(k) or config(*a, **k))
        make_exchange(group, num_sms=1)
    assert made["ranks_on_device"] == leaving_room
