"""Many calls on one exchange, with ranks that drift apart."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import job
from support.pool import on_ranks
from support.trips import (
    LAYOUTS,
    Trip,
    assert_same,
    check_both_layouts,
    make_case,
    make_exchange,
)


def jitter(dice):
    if dice.random() < 0.2:
        time.sleep(dice.random() / 1000)


def run_rounds(group, rounds):
    exchange = make_exchange(group, hidden=8, top_k=3, dtype=torch.float32)
    shared_dice, own_dice = random.Random(0), random.Random(1 + group.rank)
    trips = []
    for number in range(rounds):
        if number % 4 == 0:
            tokens = [shared_dice.randrange(24) for _ in range(group.size)]
        case = make_case(exchange, tokens, seed=number, bias=False)
        for rank, x in enumerate(case.x):
            x[:, 0], x[:, 1], x[:, 2] = number, rank, torch.arange(len(x))
        trips.append(Trip(exchange, case, shared_dice.choice(LAYOUTS)))

    # Checking later keeps the device busy, and copies let every round reuse the same blocks.
    seen = []
    for trip in trips:
        jitter(own_dice)
        batch = trip.dispatch()
        rows = batch.x.clone()
        jitter(own_dice)
        y = batch.x.copy_(trip.y) if own_dice.random() < 0.5 else trip.y
        seen.append((rows, batch.weights, trip.combine(batch, y=y)))
        del batch, y

    for number, (trip, (rows, weights, result)) in enumerate(zip(trips, seen, strict=True)):
        with job.noting(f"round {number}"):
            assert_same(rows, trip.arrival.x, "batch.x")
            assert_same(weights, trip.arrival.weights, "batch.weights")
            trip.check_result(result)


@pytest.mark.parametrize(("ranks", "rounds"), [(2, 200), (4, 1000), (8, 200)])
def test_rounds_with_no_barrier(pool, ranks, rounds):
    pool.run(ranks, run_rounds, rounds)


@on_ranks(2, 8)
def test_the_same_input_gives_the_same_bits_under_jitter(group):
    exchange = make_exchange(group, hidden=16, num_sms=3)
    dice = random.Random(group.rank)
    for layout in LAYOUTS:
        trip = Trip(exchange, make_case(exchange, 300), layout)
        for _ in range(50):
            jitter(dice)
            batch = trip.dispatch()
            jitter(dice)
            trip.check_result(trip.combine(batch))
            trip.check_batch(batch)


@on_ranks(2, 4, 8)
def test_routes_combine_in_any_order_and_many_times(group):
    exchange = make_exchange(group)
    for layouts in (["expert"] * 3, ["rank"] * 3, ["rank", "expert", "rank"]):
        trips = [
            Trip(exchange, make_case(exchange, tokens, seed=tokens), layout)
            for tokens, layout in zip((7, 90, 20), layouts, strict=True)
        ]
        batches = [trip.dispatch() for trip in trips]
        results = [(i, trips[i].combine(batches[i])) for i in (2, 0, 1, 0, 2)]
        for i, result in results:
            trips[i].check_batch(batches[i])
            trips[i].check_result(result)


@on_ranks(2)
def test_a_route_does_not_depend_on_the_inputs_staying(group):
    exchange = make_exchange(group)
    for layout in LAYOUTS:
        trip = Trip(exchange, make_case(exchange), layout)
        batch = trip.dispatch()
        for tensor in (trip.x, trip.ids, trip.weights):
            tensor.zero_()
        trip.check_batch(batch)
        trip.check_result(trip.combine(batch))


@on_ranks(2, 4)
def test_several_exchanges_interleave(group):
    first = make_exchange(group)
    second = make_exchange(group)
    third = make_exchange(group, hidden=7, top_k=2, num_experts=5, dtype=torch.float32)
    trips = [Trip(e, make_case(e, seed=seed)) for seed, e in enumerate((first, second, third))]
    batches = [trip.dispatch() for trip in trips]
    for trip, batch in reversed(list(zip(trips, batches, strict=True))):
        trip.check_batch(batch)
        trip.check_result(trip.combine(batch))
    # To the second exchange, the first one's arena is ordinary memory.
    y = first.empty(batches[0].route)
    same_route = Trip(second, make_case(second, seed=0))
    same_route.check_result(same_route.combine(same_route.dispatch(), y=y.copy_(same_route.y)))
    first.close()
    check_both_layouts(second, make_case(second))


@on_ranks(2)
def test_calls_match_whatever_their_thread(group):
    exchange = make_exchange(group)
    trip = Trip(exchange, make_case(exchange))
    with ThreadPoolExecutor(1) as thread:
        batch = thread.submit(trip.dispatch).result() if group.rank else trip.dispatch()
        result = trip.combine(batch) if group.rank else thread.submit(trip.combine, batch).result()
    trip.check_batch(batch)
    trip.check_result(result)


@on_ranks(2, 4)
def test_deterministic_mode(group):
    """It fills new tensors with NaN, which must not land on rows that a peer has written."""
    torch.set_deterministic_debug_mode("error")
    job.cleanup.callback(torch.set_deterministic_debug_mode, "default")
    assert torch.empty(4, device=group.device).isnan().all()
    exchange = make_exchange(group)
    for seed, tokens in enumerate((30, 30, 31, 200, 0)):
        check_both_layouts(exchange, make_case(exchange, tokens, seed=seed), align=4)


@on_ranks(2)
def test_inference_mode(group):
    exchange = make_exchange(group)
    with torch.inference_mode():
        check_both_layouts(exchange, make_case(exchange))
        trip = Trip(exchange, make_case(exchange, seed=1))
        trip.check_result(trip.combine(trip.dispatch(), out=torch.empty_like(trip.x)))
    check_both_layouts(exchange, make_case(exchange, seed=2))
