"""Static calls in CUDA graphs. On the CPU a replay is a plain call."""

import functools
import gc
import random
import weakref

import pytest
import torch
from support import job
from support.capture import capture, load
from support.chains import ALL_LAYOUTS, Chain, Outcome, make_small_exchange, routings
from support.environment import TIMEOUT, gpu_only
from support.pool import on_ranks
from support.trips import Trip, assert_same, make_case, make_exchange

import ep


def round_trip(trip):
    batch = trip.dispatch()
    return batch, trip.combine(batch)


@on_ranks(2, 8)
def test_both_passes_replay_on_new_routings(group):
    exchange = make_small_exchange(group, num_experts=16)
    cases = routings(exchange, 20, [12, 5, 0, 9, 1, 12, 7, 3][: group.size])
    for layout in ALL_LAYOUTS:
        chain = Chain(exchange, layout=layout, static=True)
        held = chain.inputs(cases[0])
        replay = capture(functools.partial(chain.step, held))
        for number, case in enumerate(cases):
            inputs = chain.inputs(case)
            for target, source in zip(held, inputs, strict=True):
                target.copy_(source)
            outcome = replay()
            with job.noting(f"routing {number}"):
                chain.check(case, outcome)
                if number < 4:
                    for pair in zip(outcome, chain.step(inputs), Outcome._fields, strict=True):
                        assert_same(*pair)
    exchange.check()


@on_ranks(2, 4)
@torch.no_grad()
def test_graphs_of_several_sizes_replay_between_eager_calls(group):
    exchange = make_exchange(group, max_tokens=8)
    layouts = {1: "expert", 2: "rank", 4: "padded", 8: "expert"}

    def new_trip(tokens, seed, static=True):
        case = make_case(exchange, tokens, seed=seed)
        return Trip(exchange, case, layouts.get(tokens, "rank"), 1, static, max_tokens=tokens)

    held = {tokens: new_trip(tokens, 0) for tokens in layouts}
    replays = {tokens: capture(functools.partial(round_trip, held[tokens])) for tokens in layouts}
    dice, rounds = random.Random(0), []
    for seed in range(60):
        kind = dice.choice(["replay", "replay", "static", "planned"])
        tokens = dice.choice([*layouts, 100] if kind == "planned" else [*layouts])
        rounds.append((kind, tokens, new_trip(tokens, seed, static=kind != "planned")))

    seen = []
    for kind, tokens, trip in rounds:
        if kind == "replay":
            load(held[tokens], trip)
        seen.append(replays[tokens]() if kind == "replay" else round_trip(trip))
    for (kind, tokens, trip), (batch, result) in zip(rounds, seen, strict=True):
        with job.noting(f"{kind}, {tokens} tokens"):
            trip.check_batch(batch)
            trip.check_result(result)
    exchange.check()


@on_ranks(3)
@torch.no_grad()
def test_a_replay_matches_the_eager_static_calls_of_its_peers(group):
    exchange = make_exchange(group, max_tokens=9)
    held, *trips = (Trip(exchange, make_case(exchange, seed=s), static=True) for s in range(7))
    replay = capture(lambda: round_trip(held))
    for number, trip in enumerate(trips):
        load(held, trip)
        batch, result = replay() if number % group.size == group.rank else round_trip(trip)
        trip.check_batch(batch)
        trip.check_result(result)


@on_ranks(2)
@torch.no_grad()
def test_a_graph_holds_fp8_and_the_calls_along_a_route(group):
    exchange = make_exchange(group, hidden=256, max_tokens=9)
    held, *trips = (Trip(exchange, make_case(exchange, seed=s), static=True) for s in range(4))

    def step(trip):
        batch = trip.dispatch(quantize=ep.FP8(scale_layout="ue8m0"))
        again = exchange.redispatch(trip.x, batch.route)
        y = exchange.empty(batch.route).copy_(trip.y)
        slots = exchange.combine_weights(batch.weights, batch.route)
        return batch.dequantize(), again.x, slots, trip.combine(batch, y=y)

    replay = capture(lambda: step(held))
    for trip in trips:
        load(held, trip)
        values, rows, slots, result = replay()
        trip.check_rows(values, step(trip)[0].cpu(), "the dequantised rows")
        trip.check_rows(rows, trip.arrival.x, "the rows sent again")
        assert_same(slots, torch.where(trip.ids >= 0, trip.weights, 0))
        trip.check_result(result)


@gpu_only
@on_ranks(2)
def test_calls_along_a_planned_route_are_refused_under_capture(group):
    exchange = make_exchange(group, max_tokens=9)
    trip = Trip(exchange, make_case(exchange))
    batch = trip.run()
    calls = (
        lambda: trip.combine(batch),
        lambda: exchange.redispatch(trip.x, batch.route),
        lambda: exchange.combine_weights(batch.weights, batch.route),
    )
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        trip.x.clone()  # torch warns of an empty graph
        for call in calls:
            with pytest.raises(ep.InputError, match=r"cannot capture.*static=True"):
                call()
    trip.check_result(trip.combine(batch))
    trip.run()


@gpu_only
@on_ranks(2)
@torch.no_grad()
def test_a_replay_after_close_gives_no_result(group):
    exchange = make_exchange(group, max_tokens=9)
    trip = Trip(exchange, make_case(exchange), static=True)
    replay = capture(functools.partial(round_trip, trip))
    trip.check_result(replay()[1])
    exchange.close()
    batch, result = replay()
    assert not batch.counts.any() and result.isnan().all()


@gpu_only
@on_ranks(2)
@torch.no_grad()
def test_a_graph_keeps_its_exchange_open(group):
    exchange = ep.Exchange(group, num_experts=16, hidden=64, top_k=4, max_tokens=9, timeout=TIMEOUT)
    trip = Trip(exchange, make_case(exchange), static=True)
    replay = capture(lambda: round_trip(trip)[1])
    communicator = weakref.ref(exchange._communicator)
    del exchange, trip.exchange
    gc.collect()
    assert_same(replay(), trip.result)
    communicator().close()
