"""Peers that are late, gone, or in another call."""

import os
import signal
import threading
import time

import pytest
from support import job
from support.environment import SLOWDOWN, cpu_only
from support.pool import on_ranks
from support.trips import Trip, check_both_layouts, make_case, make_exchange

import ep

GONE = "exited, closed or gave up"


def assert_finished(exchange, trip, error):
    """Every later call raises the same error."""
    for call in (trip.dispatch, exchange.check, exchange.traffic):
        with pytest.raises(ep.PeerError) as again:
            call()
        assert (str(again.value), again.value.ranks) == (str(error), error.ranks)


def assert_a_new_exchange_works(group):
    exchange = make_exchange(group)
    check_both_layouts(exchange, make_case(exchange))


@on_ranks(4)
def test_a_late_peer_is_waited_for(group):
    wait_for_a_late_peer(group, 0.3)


def wait_for_a_late_peer(group, seconds):
    exchange = make_exchange(group)
    trip = Trip(exchange, make_case(exchange))
    delay = seconds if group.rank == 1 else 0
    time.sleep(delay)
    batch = trip.dispatch()
    time.sleep(min(delay, 0.3))
    trip.check_result(trip.combine(batch))
    trip.check_batch(batch)


@pytest.mark.parametrize("phase", ["dispatch", "combine"])
@on_ranks(3)
def test_a_static_call_whose_peer_has_left_gives_no_result(group, phase):
    exchange = make_exchange(group, max_tokens=9)
    trip = Trip(exchange, make_case(exchange), static=True)
    batch = trip.run()
    if group.rank == 1:
        job.barrier()
        time.sleep(0.5 * SLOWDOWN)  # until the others are in their call
        exchange.close()
        job.barrier()
    else:
        job.barrier()
        if phase == "dispatch":
            batch = trip.dispatch()
            assert not batch.counts.any() and not batch.weights.any()
        else:
            assert trip.combine(batch).isnan().all()
        with pytest.raises(ep.PeerError, match=GONE) as caught:
            exchange.check()
        assert 1 in caught.value.ranks
        assert_finished(exchange, trip, caught.value)
        job.barrier()
    assert_a_new_exchange_works(group)


@pytest.mark.parametrize("phase", ["dispatch", "combine"])
@on_ranks(3)
def test_a_peer_later_than_the_timeout(group, phase):
    assert_a_new_exchange_works(group)  # first uses are slow, and the timeout here is short
    job.barrier()
    timeout = 1.5 * SLOWDOWN
    exchange = make_exchange(group, timeout=timeout)
    trip = Trip(exchange, make_case(exchange))
    batch = trip.dispatch()
    call = trip.dispatch if phase == "dispatch" else lambda: trip.combine(batch)
    if group.rank == 1:
        job.barrier()
    with pytest.raises(ep.PeerError) as caught:
        call()
        exchange.check()  # a GPU may learn of it only after the call has returned
    if group.rank != 1:
        job.barrier()
        assert str(caught.value).startswith(f"rank 1 did not reach {phase} within {timeout:g} s\n")
        assert caught.value.ranks == (1,)
    assert_finished(exchange, trip, caught.value)
    assert_a_new_exchange_works(group)


@pytest.mark.parametrize(
    ("mistake", "text"),
    [
        ("call", r"dispatch.*combine|combine.*dispatch"),
        ("route", r"route \d+.*route \d+"),
        ("layout", r"rank layout"),
        ("dispatch weights", r"dispatch \(expert layout, no weights"),
        ("combine weights", r"combine \(expert layout, no weights"),
    ],
    ids=["call", "route", "layout", "dispatch weights", "combine weights"],
)
@on_ranks(3)
def test_a_peer_in_another_call(group, mistake, text):
    exchange = make_exchange(group)
    trip = Trip(exchange, make_case(exchange))
    first, second = trip.dispatch(), trip.dispatch()
    usual, other = {
        "call": (trip.dispatch, lambda: trip.combine(first)),
        "route": (lambda: trip.combine(second), lambda: trip.combine(first)),
        "layout": (trip.dispatch, lambda: trip.dispatch(layout="rank")),
        "dispatch weights": (trip.dispatch, lambda: trip.dispatch(topk_weights=None)),
        "combine weights": (lambda: trip.combine(first), lambda: trip.combine(first, weights=None)),
    }[mistake]
    with pytest.raises(ep.PeerError, match=f"made another call.*({text})") as caught:
        (other if group.rank == 1 else usual)()
    assert caught.value.ranks == ((0, 2) if group.rank == 1 else (1,))
    assert_finished(exchange, trip, caught.value)
    trip.check_batch(first)


def lose_a_peer(group, victim, phase, leave):
    """The survivors must hear that the victim is gone, rather than run into their timeout."""
    exchange = make_exchange(group)
    trip = Trip(exchange, make_case(exchange))
    batch = trip.run()
    job.barrier()
    if group.rank == victim:
        leave(exchange)
        return
    calls = {
        "set-up": lambda: make_exchange(group),
        "dispatch": trip.dispatch,
        "combine": lambda: trip.combine(batch),
    }
    text = f"^rank {victim} {GONE} during {phase}(, or cannot be reached .*)?$"
    with pytest.raises(ep.PeerError, match=text) as caught:
        calls[phase]()
    assert caught.value.ranks == (victim,)
    if phase != "set-up":
        assert_finished(exchange, trip, caught.value)
    trip.check_batch(batch)


@pytest.mark.parametrize("phase", ["dispatch", "combine"])
@on_ranks(4)
def test_a_peer_that_has_closed(group, phase):
    lose_a_peer(group, 2, phase, ep.Exchange.close)
    assert_a_new_exchange_works(group)


def lose_the_last_rank(group, phase):
    lose_a_peer(group, group.size - 1, phase, lambda exchange: job.die())
    assert_a_new_exchange_works(ep.Group(job.subgroups[group.size - 1], group.device))


@pytest.mark.ends_a_rank
@pytest.mark.parametrize(("ranks", "phase"), [(5, "set-up"), (4, "dispatch"), (3, "combine")])
def test_a_peer_that_has_died(pool, ranks, phase):
    pool.run(ranks, lose_the_last_rank, phase)


@cpu_only
@pytest.mark.parametrize("num_sms", [1, 3])
@on_ranks(2)
def test_ctrl_c_ends_a_wait(group, num_sms):
    exchange = make_exchange(group, num_sms=num_sms)
    trip = Trip(exchange, make_case(exchange))
    batch = trip.run()
    if group.rank == 0:
        timer = threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT))
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            trip.combine(batch)
        timer.join()
        with pytest.raises(ep.PeerError, match=r"interrupted|KeyboardInterrupt"):
            trip.dispatch()
        assert exchange._communicator.endpoint.failure().status.name == "INTERRUPTED"
    job.barrier()
    if group.rank == 1:
        with pytest.raises(ep.PeerError, match=f"rank 0 {GONE}"):
            trip.combine(batch)
    assert_a_new_exchange_works(group)
