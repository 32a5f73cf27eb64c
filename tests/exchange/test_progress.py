"""What shows where a call is: the error of a wait that runs out, and the profiler's ranges."""

import os
import signal
import time

import pytest
import torch
from support import job
from support.environment import SLOWDOWN, cpu_only
from support.pool import on_ranks
from support.trips import Trip, make_case, make_exchange

import ep


def time_out_without_rank_1(group, exchange, call):
    """The lines of the error that follow its first."""
    lines = None
    if group.rank != 1:
        with pytest.raises(ep.PeerError, match=r"^rank 1 did not reach") as caught:
            call()
            exchange.check()
        lines = [line.strip() for line in str(caught.value).splitlines()[1:]]
    job.barrier()
    return lines


@pytest.mark.parametrize("static", [False, True])
@on_ranks(3)
def test_a_timeout_shows_each_ranks_call_and_phase(group, static):
    warm = make_exchange(group)  # first uses are slow, and the timeout here is short
    Trip(warm, make_case(warm)).run()
    job.barrier()
    exchange = make_exchange(group, timeout=3 * SLOWDOWN, max_tokens=9)
    # The first dispatch is launched several times, and each combine counts.
    trip = Trip(exchange, make_case(exchange), static=static)
    trip.combine(batch := trip.dispatch())
    trip.combine(batch)
    lines = time_out_without_rank_1(group, exchange, trip.dispatch)
    if group.rank != 1:
        assert lines == ["ranks 0, 2: call 4, dispatch", "rank 1: last seen in call 3, combine"]


@on_ranks(2)
def test_a_timeout_in_the_first_call(group):
    exchange = make_exchange(group, timeout=3 * SLOWDOWN)
    lines = time_out_without_rank_1(group, exchange, Trip(exchange, make_case(exchange)).dispatch)
    if group.rank != 1:
        assert lines == ["rank 0: call 1, dispatch", "rank 1: before the first call"]


@cpu_only
@on_ranks(2)
@torch.no_grad()
def test_a_rank_that_wakes_too_late_does_not_take_rows_that_have_changed(group):
    exchange = make_exchange(group, timeout=3)
    trip = Trip(exchange, make_case(exchange), "rank")
    batch = trip.run()
    y, sleeper = trip.visible_y(batch), job.gather(os.getpid())[1]
    if group.rank == 1:
        with pytest.raises(ep.PeerError) as caught:
            trip.combine(batch, y=y)
        assert caught.value.ranks == (1,)  # as rank 0 has told it
        return
    time.sleep(1)  # until rank 1 has sent its header
    os.kill(sleeper, signal.SIGSTOP)
    try:
        with pytest.raises(ep.PeerError, match=r"rank 1: last seen in call [34], combine"):
            trip.combine(batch, y=y)
        y.zero_()
    finally:
        os.kill(sleeper, signal.SIGCONT)


@on_ranks(2)
def test_phases_are_ranges_in_the_profiler(group):
    exchange = make_exchange(group, max_tokens=9)
    trip = Trip(exchange, make_case(exchange))
    experts = ep.Experts(exchange, 32)

    def ranges_of(step):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            step()
        return [event.name for event in profile.events() if event.name.startswith("ep.")]

    def step():
        experts(trip.x, trip.ids, trip.weights).sum().backward()
        exchange.dispatch(trip.x.repeat(30, 1), trip.ids.repeat(30, 1))  # for which memory grows

    assert set(ranges_of(step)) == {
        *("ep.dispatch", "ep.dispatch.plan", "ep.dispatch.transfer", "ep.share_memory"),
        *("ep.experts", "ep.combine", "ep.combine.backward", "ep.redispatch"),
        *("ep.experts.backward", "ep.dispatch.backward"),
    }
    static = Trip(exchange, make_case(exchange), static=True)
    with torch.no_grad():
        for _ in range(2):  # the second time takes a shorter way
            found = ranges_of(lambda: static.combine(static.dispatch()))
            assert found == ["ep.dispatch", "ep.combine"]
