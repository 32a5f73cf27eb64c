"""Small static calls across nodes, whose tokens go with their headers."""

import pytest
import torch
from support import job, topology
from support.environment import gpu_only
from support.pool import on_ranks
from support.trips import Trip, make_case, make_exchange
from test_low_latency import static_trips

SHAPES = {
    "the most tokens": {"tokens": 256, "top_k": 8, "hidden": 32},
    "one token more": {"tokens": 257, "top_k": 8, "hidden": 32},
    "tokens that leave lanes spare": {"tokens": 37, "top_k": 7, "align": 8},
    "more slots than lanes": {"tokens": 9, "top_k": 70, "num_experts": 99},
    "more counts than a batch of loads": {"tokens": 20, "num_experts": 1001},
    "a node without experts": {"tokens": 20, "num_experts": 5, "placement": [0, 0, 0, 0, 0]},
    "rows with a short last piece": {"tokens": 20, "hidden": 2056, "dtype": torch.float32},
    "rows that are no vectors": {"tokens": 9, "hidden": 131},
    "exact": {"tokens": 20, "top_k": 3, "exact": True},
}


def trips_across(group, nodes, **shape):
    static_trips(topology.regroup(group, nodes), **shape)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("nodes", ["2x2", "4x1", "0,1,1,1"])
@on_ranks(4)
def test_shapes(group, nodes, shape):
    trips_across(group, nodes, **SHAPES[shape])


@gpu_only
@on_ranks(4)
def test_a_small_round_trip_takes_their_kernels(group):
    exchange = make_exchange(topology.regroup(group, "2x2"), max_tokens=9)
    trip = Trip(exchange, make_case(exchange), static=True)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        job.barrier()
        trip.check_result(trip.combine(trip.dispatch()))
    names = " ".join(event.name for event in profile.events())
    assert "InlineTokensKernel" in names and "InlineSumsKernel" in names
