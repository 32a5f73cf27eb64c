"""Eager calls: little Python for usual tensors, and the same results for all others."""

import sys

import pytest
import torch
from support.pool import on_ranks
from support.trips import Trip, make_case, make_exchange

import ep


def functions_entered(call):
    entered = []
    sys.setprofile(lambda frame, event, _: event == "call" and entered.append(frame.f_code))
    try:
        call()
    finally:
        sys.setprofile(None)
    return [code for code in entered if code.co_filename != __file__]


@pytest.mark.parametrize("layout", ["expert", "rank", "padded"])
@pytest.mark.parametrize("static", [False, True])
@on_ranks(2)
@torch.no_grad()
def test_a_round_trip_enters_little_python(group, layout, static):
    exchange = make_exchange(group, max_tokens=9)
    trip = Trip(exchange, make_case(exchange), layout, static=static)
    x, ids, weights = trip.x, trip.ids, trip.weights

    def round_trip():
        batch = exchange.dispatch(x, ids, weights, layout=layout, static=static)
        exchange.combine(batch.x, batch.route, weights=None if layout == "rank" else batch.weights)

    for _ in range(3):
        round_trip()
    entered = functions_entered(round_trip)
    assert 0 < len(entered) <= 40, [code.co_name for code in entered]
    assert len(files := {code.co_filename for code in entered}) <= 6, files


@pytest.mark.parametrize("layout", ["expert", "rank", "padded"])
@pytest.mark.parametrize("weighted", [True, False])
@on_ranks(2)
def test_repeats_match_the_reference(group, layout, weighted):
    exchange = make_exchange(group, max_tokens=9)
    for seed, mode in enumerate((torch.inference_mode, torch.no_grad, torch.inference_mode)):
        case = make_case(exchange, [9, 1], seed=seed, weighted=weighted, bias=weighted)
        trip = Trip(exchange, case, layout, static=True)
        with mode():
            trip.run()
            trip.check_fp8(ep.FP8(block=16, scale_layout="column"))
    exchange.check()


@on_ranks(2)
def test_unusual_tensors_are_converted(group):
    exchange = make_exchange(group, max_tokens=9)
    trip = Trip(exchange, make_case(exchange), static=True)

    def shifted(tensor):
        return tensor.new_empty(tensor.numel() + 1)[1:].view_as(tensor).copy_(tensor)

    def strided(tensor):
        return tensor.new_empty((*tensor.shape, 2))[..., 0].copy_(tensor)

    with torch.no_grad():
        trip.run()
        for change in (shifted, strided, lambda tensor: torch._neg_view(-tensor)) * 2:
            batch = trip.dispatch(x=change(trip.x), topk_weights=change(trip.weights))
            trip.check_batch(batch)
            trip.check_result(trip.combine(batch, y=change(trip.y)))
            trip.check_result(trip.combine(batch, bias=change(trip.bias)))
        for _ in range(2):
            trip.check_batch(trip.dispatch(topk_idx=trip.ids.int()))
            trip.check_batch(trip.dispatch(topk_weights=trip.weights.double()))
            with torch.autocast(group.device.type, exchange.dtype):
                batch = trip.dispatch(x=trip.x.float())
                trip.check_batch(batch)
                trip.check_result(trip.combine(batch, y=trip.y.float()))
        with pytest.raises(ep.InputError, match=r"x has dtype torch\.float32"):
            trip.dispatch(x=trip.x.float())
        exchange.close()
        with pytest.raises(ep.InputError, match="closed"):
            trip.dispatch()


@on_ranks(2)
def test_a_repeated_overflow_is_reported_each_time(group):
    exchange = make_exchange(group, max_tokens=9)
    trip = Trip(exchange, make_case(exchange), static=True)
    with torch.no_grad():
        for _ in range(3):
            batch = trip.dispatch(max_tokens=8)
            assert exchange.combine(batch.x, batch.route, weights=None).isnan().all()
            with pytest.raises(ep.InputError, match="x has 9 rows; max_tokens is 8"):
                exchange.check()
