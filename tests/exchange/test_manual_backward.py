"""redispatch and combine_weights, for callers who write their own backward pass."""

import dataclasses
import re

import pytest
import torch
from support import job, reference
from support.chains import ALL_LAYOUTS, Chain, Outcome, experts, make_small_exchange, routings
from support.pool import on_ranks
from support.trips import Trip, assert_same, make_case, make_exchange, tracked

import ep

static_or_not = pytest.mark.parametrize("static", [False, True], ids=["planned", "static"])


@torch.no_grad()
def step_by_hand(chain, inputs):
    """Autograd sees only the experts."""
    exchange = chain.exchange
    batch = exchange.dispatch(inputs.x, inputs.ids, inputs.weights, **chain.options)
    leaves = rows, weights, gain = [tracked(t) for t in (batch.x, batch.weights, inputs.gain)]
    with torch.enable_grad():
        y, row_weights = experts(dataclasses.replace(batch, x=rows, weights=weights), gain)
        y = y if row_weights is None else y * row_weights[..., None]
    result = exchange.combine(y, batch.route, weights=None)

    upstream = exchange.redispatch(inputs.upstream, batch.route).x
    rows_grad, weights_grad, gain_grad = torch.autograd.grad(y, leaves, upstream)
    x_grad = exchange.combine(rows_grad, batch.route, weights=None)
    return Outcome(result, x_grad, exchange.combine_weights(weights_grad, batch.route), gain_grad)


@static_or_not
@on_ranks(1, 4)
def test_a_backward_pass_by_hand(group, static):
    exchange = make_small_exchange(group)
    for layout in ALL_LAYOUTS:
        chain = Chain(exchange, layout=layout, align=1 if layout == "rank" else 4, static=static)
        for case in routings(exchange, 3, [12, 0, 5, 1][: group.size]):
            chain.check(case, step_by_hand(chain, chain.inputs(case)))


@static_or_not
@on_ranks(3)
def test_redispatch_is_a_differentiable_dispatch_along_an_old_route(group, static):
    exchange = make_exchange(group, max_tokens=9)
    for layout in ALL_LAYOUTS:
        case = make_case(exchange, [9, 0, 4], weighted=False, bias=False)
        trip = Trip(exchange, case, layout, static=static)
        old = tracked(-trip.x)
        route = trip.dispatch(x=old).route
        Trip(exchange, make_case(exchange, seed=1), static=static).run()
        x = tracked(trip.x)
        batch = exchange.redispatch(x.T.contiguous().T, route)
        trip.check_batch(batch)
        result = trip.combine(batch)
        trip.check_result(result)
        torch.autograd.backward([result, batch.x], [trip.x, trip.y])
        assert_same(x.grad, reference.combine(case, group.rank, layout), "x.grad")
        assert old.grad is None


@static_or_not
@on_ranks(3)
def test_combine_weights_takes_any_float_type_and_ignores_padding(group, static):
    exchange = make_exchange(group, max_tokens=9)
    for layout, dtype in zip(ALL_LAYOUTS, (torch.float64, torch.bfloat16, torch.half), strict=True):
        case = make_case(exchange, [9, 0, 4], skip=0.3)
        trip = Trip(exchange, case, layout, 1 if layout == "rank" else 4, static)
        batch = trip.dispatch()
        values = batch.weights.detach().to(dtype).masked_fill(batch.weights == 0, torch.nan)
        expected = torch.where(trip.ids >= 0, trip.weights.to(dtype).float(), 0)
        assert_same(exchange.combine_weights(values, batch.route), expected)


@on_ranks(2)
def test_wrong_arguments(group):
    exchange, other = make_exchange(group), make_exchange(group)
    case = make_case(exchange)
    trip = Trip(exchange, case, "rank")
    batch, foreign = trip.dispatch(), Trip(other, case, "rank").dispatch().route
    x, w, route = trip.x, batch.weights, batch.route
    mistakes = [
        (exchange.redispatch, x, (x[1:], route), "x has shape [8, 64]; it must be [9, 64]"),
        (exchange.redispatch, x, (x.float(), route), "x has dtype torch.float32"),
        (exchange.redispatch, x, (x, batch), "route is a Batch"),
        (exchange.redispatch, x, (x, foreign), "route comes from another exchange"),
        (exchange.combine_weights, w, (w[:, 0], route), "w has shape"),
        (exchange.combine_weights, w, (w.long(), route), "w has dtype torch.int64"),
        (exchange.combine_weights, w, (None, route), "w is a NoneType"),
        (exchange.combine_weights, w, (w, foreign), "route comes from another exchange"),
    ]
    for number, (call, good, wrong, text) in enumerate(mistakes):
        culprit = number % group.size
        with job.noting(text):
            with pytest.raises(ep.InputError, match=re.escape(f"on rank {culprit}: {text}")):
                call(*wrong if group.rank == culprit else (good, route))
            trip.check_result(trip.combine(batch))


@on_ranks(2)
def test_a_wrong_route_among_static_calls(group):
    """Without a route, the rank at fault cannot know that its peer will not wait for a vote."""
    exchange = make_exchange(group, max_tokens=9)
    trip = Trip(exchange, make_case(exchange), static=True)
    batch = trip.dispatch()
    for call, values in [(exchange.redispatch, trip.x), (exchange.combine_weights, batch.weights)]:
        if group.rank == 1:
            with pytest.raises(ep.InputError, match="route is a Batch"):
                call(values, batch)
        else:
            call(values, batch.route)
            with pytest.raises(ep.InputError, match="failed on rank 1"):
                exchange.check()
        trip.check_result(trip.combine(batch))
    exchange.check()


@on_ranks(2)
def test_combine_weights_does_not_pass_for_a_combine(group):
    exchange = make_exchange(group)
    trip = Trip(exchange, make_case(exchange))
    batch = trip.dispatch()
    with pytest.raises(ep.PeerError, match=r"made another call.*returning weights"):
        if group.rank == 1:
            exchange.combine_weights(batch.weights, batch.route)
        else:
            trip.combine(batch, weights=None)
        exchange.check()
