"""Closing an exchange, and what it leaves behind."""

import gc
import time

import pytest
from support import job
from support.environment import ON_GPU, TIMEOUT
from support.pool import on_ranks
from support.resources import held
from support.trips import LAYOUTS, Trip, assert_same, make_case, make_exchange

import ep


@on_ranks(1, 2)
def test_a_closed_exchange_refuses_calls(group):
    with make_exchange(group) as exchange:
        trip = Trip(exchange, make_case(exchange))
        batch = trip.run()
        exchange.check(wait=False)
    exchange.close()
    calls = [trip.dispatch, lambda: trip.combine(batch), lambda: exchange.empty(batch.route)]
    for call in (*calls, exchange.check, exchange.traffic):
        with pytest.raises(ep.InputError, match="the exchange is closed"):
            call()


@on_ranks(2, 8)
def test_results_outlive_the_exchange(group):
    kept = []
    with make_exchange(group) as exchange:
        for layout in LAYOUTS:
            trip = Trip(exchange, make_case(exchange), layout)
            batch = trip.dispatch()
            y = trip.visible_y(batch)
            kept.append((trip, batch, y, trip.combine(batch, y=y)))
    gc.collect()
    job.barrier()
    successor = make_exchange(group)
    Trip(successor, make_case(successor, seed=1)).run()
    for trip, batch, y, result in kept:
        trip.check_batch(batch)
        trip.check_result(result)
        assert_same(y, trip.arrival.y)
        assert y.fill_(3).eq(3).all()


@pytest.mark.parametrize("ending", ["close", "drop"])
@on_ranks(2)
def test_cycles_leave_nothing_behind(group, ending):
    run_cycles(group, ending, 10 if ON_GPU else 50)


def run_cycles(group, ending, cycles):
    def cycle():
        exchange = ep.Exchange(group, num_experts=8, hidden=64, top_k=2, num_sms=2, timeout=TIMEOUT)
        Trip(exchange, make_case(exchange)).run()
        with pytest.raises(ep.InputError):
            ep.Exchange(group, num_experts=8, hidden=1 + group.rank, top_k=2, timeout=TIMEOUT)
        if ending == "close":
            exchange.close()

    cycle()  # the first one loads libraries
    before = held()
    for _ in range(cycles):
        cycle()
    # The system lists a thread for a moment after it has been joined.
    for _ in range(50):
        after = held()
        if all(after[name] <= before[name] for name in before):
            break
        time.sleep(0.1)
    else:
        raise AssertionError(f"held {before} before the cycles, and {after} after")
