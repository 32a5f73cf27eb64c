"""Calls with async_op=True, and static calls that leave the host free."""

import functools
import random
import time

import pytest
import torch
from support import job
from support.capture import capture, copied, load
from support.chains import ALL_LAYOUTS, Chain, experts, make_small_exchange
from support.environment import gpu_only
from support.pool import on_ranks
from support.trips import Trip, assert_same, make_case, make_exchange

import ep

static_or_not = pytest.mark.parametrize("static", [False, True], ids=["planned", "static"])


def micro_batches(exchange, count, static, seed=0):
    return [
        Trip(exchange, make_case(exchange, seed=seed + n), ALL_LAYOUTS[n % 3], static=static)
        for n in range(count)
    ]


def wait_for_all(pending, dice):
    results = {n: pending[n].wait() for n in dice.sample(range(len(pending)), len(pending))}
    return [results[n] for n in range(len(pending))]


def let_rank_1_lag(group):
    """The others' static calls then queue up on their devices."""
    job.barrier()
    time.sleep(0.05 if group.rank == 1 else 0)


@static_or_not
@on_ranks(2, 4)
def test_each_rank_waits_in_its_own_order(group, static):
    exchange = make_exchange(group, max_tokens=9)
    trips, dice = micro_batches(exchange, 6, static), random.Random(group.rank)
    pending = [trip.dispatch(async_op=True) for trip in trips]
    assert all(isinstance(call, ep.Pending) for call in pending)
    batches = wait_for_all(pending, dice)
    pending = []
    for trip, batch in zip(trips, batches, strict=True):
        pending.append(trip.combine(batch, async_op=True))
        pending.append(exchange.redispatch(trip.x, batch.route, async_op=True))
        pending.append(exchange.combine_weights(batch.weights, batch.route, async_op=True))
    trips[0].run()  # an ordinary call queues behind them
    results = wait_for_all(pending, dice)
    assert pending[0].wait() is results[0]
    for number, (trip, batch) in enumerate(zip(trips, batches, strict=True)):
        result, again, slots = results[3 * number : 3 * number + 3]
        trip.check_batch(batch)
        trip.check_result(result)
        trip.check_rows(again.x, trip.arrival.x, "the rows sent again")
        assert_same(slots, torch.where(trip.ids >= 0, trip.weights, 0))


@static_or_not
@on_ranks(2)
@torch.no_grad()
def test_inputs_may_be_dropped_before_the_wait(group, static):
    exchange = make_exchange(group, max_tokens=9)
    trips = micro_batches(exchange, 4, static)

    def start(call, *arguments, **inputs):
        pending = call(*arguments, **copied(inputs), async_op=True)
        # These would take over the memory of the copies, if it had been freed.
        litter.extend(torch.zeros_like(tensor) for tensor in inputs.values())
        return pending

    for _ in range(2):  # loading kernels makes the first round wait
        litter = []
        let_rank_1_lag(group)
        pending = [start(t.dispatch, x=t.x, topk_idx=t.ids, topk_weights=t.weights) for t in trips]
        batches = [call.wait() for call in pending]
        let_rank_1_lag(group)
        pending = [
            start(t.combine, batch, y=t.y, weights=t.y_weights, bias=t.bias)
            for t, batch in zip(trips, batches, strict=True)
        ]
        for trip, batch, call in zip(trips, batches, pending, strict=True):
            trip.check_result(call.wait())
            trip.check_batch(batch)


@static_or_not
@on_ranks(2)
@torch.no_grad()
def test_a_call_that_is_never_waited_for_still_serves_its_peers(group, static):
    exchange = make_exchange(group, max_tokens=9)
    trips = micro_batches(exchange, 4, static)
    trips[0].run()
    let_rank_1_lag(group)
    litter = []
    for trip in trips:
        if group.rank == 1:
            trip.check_batch(trip.dispatch(async_op=True).wait())
        else:
            trip.dispatch(x=trip.x.clone(), async_op=True)
            litter.append(torch.zeros_like(trip.x))
    trips[0].run()


@gpu_only
@static_or_not
@on_ranks(2)
@torch.no_grad()
def test_the_wait_orders_another_stream(group, static):
    exchange = make_exchange(group, max_tokens=9)
    reader = torch.cuda.Stream()
    for seed in (0, 10):
        trips = micro_batches(exchange, 3, static, seed)
        inputs = [torch.full_like(trip.x, torch.nan) for trip in trips]
        torch.cuda.synchronize()
        torch.cuda._sleep(30_000_000)  # the calls must wait for what fills their inputs
        pending = [
            trip.dispatch(x=x.copy_(trip.x), async_op=True)
            for trip, x in zip(trips, inputs, strict=True)
        ]
        seen = []
        with torch.cuda.stream(reader):
            for trip, call in zip(trips, pending, strict=True):
                batch = call.wait()
                seen.append((copied(batch), trip.combine(batch, async_op=True)))
        results = [call.wait().clone() for _, call in seen]
        torch.cuda.synchronize()
        for trip, (batch, _), result in zip(trips, seen, results, strict=True):
            trip.check_batch(batch)
            trip.check_result(result)


def overlapped(chain):
    """The chain on two halves of the tokens, each half's calls beside the other's experts."""
    exchange = chain.exchange

    def forward(x, ids, weights, gain):
        halves = zip(*(tensor.tensor_split(2) for tensor in (x, ids, weights)), strict=True)
        sums = []
        for call in [exchange.dispatch(*half, **chain.options, async_op=True) for half in halves]:
            batch = call.wait()
            y, row_weights = experts(batch, gain)
            sums.append(exchange.combine(y, batch.route, weights=row_weights, async_op=True))
        return torch.cat([call.wait() for call in sums])

    return forward


@static_or_not
@on_ranks(3)
def test_gradients_of_overlapped_micro_batches(group, static):
    exchange = make_small_exchange(group)
    for seed, layout in enumerate(ALL_LAYOUTS * 2):
        chain = Chain(exchange, layout=layout, static=static)
        chain.run(make_case(exchange, [12, 1, 7], seed=seed), overlapped(chain))


@on_ranks(2)
@torch.no_grad()
def test_calls_in_flight_inside_a_graph(group):
    exchange = make_exchange(group, max_tokens=9)
    held = micro_batches(exchange, 3, static=True)

    def step():
        pending = [trip.dispatch(async_op=True) for trip in held]
        batches = [call.wait() for call in pending]
        pending = [t.combine(b, async_op=True) for t, b in zip(held, batches, strict=True)]
        return batches, [call.wait() for call in reversed(pending)][::-1]

    replay = capture(step)
    for seed in (10, 20, 30):
        trips = micro_batches(exchange, 3, static=True, seed=seed)
        for target, trip in zip(held, trips, strict=True):
            load(target, trip)
        for trip, batch, result in zip(trips, *replay(), strict=True):
            trip.check_batch(batch)
            trip.check_result(result)


@on_ranks(2)
def test_both_passes_of_overlapped_micro_batches_inside_a_graph(group):
    exchange = make_small_exchange(group)
    chain = Chain(exchange, static=True)
    held = chain.inputs(make_case(exchange))
    replay = capture(lambda: chain.step(held, overlapped(chain)))
    for seed in (1, 2, 3):
        case = make_case(exchange, seed=seed)
        for target, source in zip(held, chain.inputs(case), strict=True):
            target.copy_(source)
        chain.check(case, replay())


@gpu_only
@pytest.mark.parametrize("overlap", [False, True], ids=["in place", "async"])
@on_ranks(2)
def test_static_calls_return_before_the_peer_has_begun(group, overlap):
    exchange = make_small_exchange(group)
    chain, case = Chain(exchange, static=True), make_case(exchange)
    inputs, forward = chain.inputs(case), overlapped(chain) if overlap else None
    for _ in range(2):  # loading a kernel or taking memory may wait for the device
        chain.step(inputs, forward)
    torch.cuda.synchronize()
    if group.rank == 1:
        job.barrier()
    outcome = chain.step(inputs, forward)
    if group.rank == 0:
        exchange.check(wait=False)
        finished = torch.cuda.current_stream().query()
        job.barrier()
        assert not finished
    chain.check(case, outcome)
    exchange.check()


@static_or_not
@on_ranks(2)
@torch.no_grad()
def test_a_write_to_an_input_before_the_wait_raises(group, static):
    exchange = make_exchange(group, max_tokens=9)
    trip = Trip(exchange, make_case(exchange), static=static)
    batch = trip.dispatch()
    for call, name in ((trip.dispatch, "x"), (functools.partial(trip.combine, batch), "y")):
        rows = getattr(trip, name).clone()
        pending = call(**{name: rows}, async_op=True)
        rows[:1].zero_()
        with pytest.raises(ep.InputError, match=r"was written.*call wait\(\) first"):
            pending.wait()

    halves = torch.stack([trip.x, trip.x])
    pending = trip.dispatch(x=halves[0], async_op=True)
    halves[1].zero_()
    trip.check_batch(pending.wait())
    pending = trip.combine(batch, async_op=True)
    pending.wait()
    trip.y.zero_()
    trip.check_result(pending.wait())
