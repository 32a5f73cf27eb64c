"""Static calls on both sides of the limits of the low-latency kernels, which only GPUs have."""

import time
from dataclasses import replace

import pytest
import torch
from support import job
from support.chains import ALL_LAYOUTS
from support.environment import gpu_only
from support.pool import on_ranks
from support.trips import Trip, make_case, make_exchange

import ep

SHAPES = {
    "a thread for each slot": {"tokens": 128, "top_k": 8, "num_experts": 256},
    "one token more": {"tokens": 129, "top_k": 8, "num_experts": 256},
    "tokens that leave lanes spare": {"tokens": 37, "top_k": 7, "align": 8},
    "top-1": {"tokens": 70, "top_k": 1},
    "top-30": {"tokens": 9, "top_k": 30},
    "top-31": {"tokens": 9, "top_k": 31},
    "more experts than lanes": {"tokens": 20, "num_experts": 700, "align": 2},
    "too many for a block's memory": {"tokens": 128, "top_k": 8, "num_experts": 1000},
    "a rank without experts": {"tokens": 20, "num_experts": 5, "placement": [0, 0, 0, 0, 0]},
    "rows with a short last piece": {"tokens": 40, "hidden": 2056, "dtype": torch.float32},
    "exact": {"tokens": 20, "top_k": 3, "exact": True},
    "exact, with masks": {"tokens": 20, "exact": True, "on_failure": "mask"},
    "masks": {"tokens": 37, "top_k": 7, "on_failure": "mask"},
}


def static_trips(group, tokens, align=1, **settings):
    """The ranks differ in their tokens, and so in their kernels."""
    exchange = make_exchange(group, max_tokens=tokens, num_sms=4, **settings)
    case = make_case(exchange, [(tokens, tokens // 3, 0)[rank % 3] for rank in range(group.size)])
    busiest = int(torch.cat(case.ids).flatten().add(1).bincount()[1:].max())
    for layout in ("expert", "padded") if exchange.exact else ALL_LAYOUTS:
        options = {"align": 1 if layout == "rank" else align}
        if layout == "padded":
            options["capacity"] = -(-busiest // align) * align
        Trip(exchange, case, layout, static=True, **options).check_fp8(ep.FP8(block=32))
        for each in (case, replace(case, weights=None)):
            Trip(exchange, each, layout, static=True, **options).run()
    exchange.check()


@pytest.mark.parametrize("shape", SHAPES)
@on_ranks(3, 8)
def test_shapes(group, shape):
    static_trips(group, **SHAPES[shape])


@gpu_only
@pytest.mark.parametrize("tokens", [512, 513])
@on_ranks(4)
def test_the_largest_batch(group, tokens):
    static_trips(group, tokens, hidden=8192, top_k=2)


@on_ranks(3)
def test_traffic_is_that_of_planned_calls(group):
    exchange = make_exchange(group, hidden=2048, max_tokens=9, num_sms=4)
    case, totals = make_case(exchange), [torch.zeros(2, dtype=torch.int64)]
    for layout in ("rank", "expert"):
        for static in (False, True):
            trip = Trip(exchange, case, layout, static=static)
            trip.combine(trip.dispatch())
            totals.append(torch.tensor(job.gather(tuple(exchange.traffic()))).sum(0))
    calls = torch.stack(totals).diff(dim=0)
    assert calls.min() > 0 and calls.eq(calls[0]).all(), calls


@on_ranks(3)
def test_a_late_peer(group):
    """The others go on in the general way, once they have polled for a while."""
    exchange = make_exchange(group, max_tokens=9, num_sms=4)
    trip = Trip(exchange, make_case(exchange), static=True)
    time.sleep(0.5 * (group.rank == 1))
    batch = trip.dispatch()
    trip.check_batch(batch)
    time.sleep(0.5 * (group.rank == 2))
    trip.check_result(trip.combine(batch))
    assert exchange.wait_times()[2 if group.rank != 2 else 1] > 0.2


@gpu_only
@on_ranks(2)
def test_a_small_round_trip_takes_them(group):
    exchange = make_exchange(group, max_tokens=9)
    trip = Trip(exchange, make_case(exchange), static=True)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        trip.combine(trip.dispatch())
        torch.cuda.synchronize()
    names = [event.name for event in profile.events() if "ep::platform::kernel" in event.name]
    assert len(names) == 4 and all("low_latency" in name for name in names), names
