"""Static calls that look like an earlier one take a short way, which must change nothing."""

from unittest import mock

import pytest
import torch
from support.pool import on_ranks
from support.trips import Trip, make_case, make_exchange

import ep


def counting_checks(exchange):
    checks = exchange._calls.checks
    return mock.patch.object(checks, "rows", wraps=checks.rows)


@pytest.mark.parametrize("layout", ["expert", "rank", "padded"])
@pytest.mark.parametrize("weighted", [True, False])
@on_ranks(2)
def test_repeats_match_the_reference(group, layout, weighted):
    exchange = make_exchange(group, max_tokens=9)
    checked = []
    for seed, mode in enumerate((torch.inference_mode, torch.no_grad, torch.inference_mode)):
        case = make_case(exchange, [9, 1], seed=seed, weighted=weighted, bias=weighted)
        trip = Trip(exchange, case, layout, static=True)
        with mode(), counting_checks(exchange) as checks:
            trip.run()
            checked.append(checks.call_count)
            trip.check_fp8(ep.FP8(block=16, scale_layout="column"))
    assert checked[0] > 0 == checked[1] == checked[2]
    exchange.check()


@on_ranks(2)
def test_lookalikes_go_the_long_way(group):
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
