"""Gradients through dispatch, experts and combine, on busy ranks and idle ones."""

import pytest
import torch
from support import job
from support.chains import ALL_LAYOUTS, Chain, assert_close, experts, make_small_exchange, routings
from support.pool import on_ranks
from support.trips import Trip, assert_same, make_case, make_exchange, tracked

import ep

static_or_not = pytest.mark.parametrize("static", [False, True], ids=["planned", "static"])


@static_or_not
@on_ranks(1, 3)
def test_gradients_match_one_process(group, static):
    for exact in (False, True):
        exchange = make_small_exchange(group, exact=exact)
        for layout, align in [("expert", 1), ("expert", 8), ("padded", 4), ("rank", 1)]:
            if not (exact and layout == "rank"):
                chain = Chain(exchange, layout=layout, align=align, static=static)
                for case in routings(exchange, 3, [12, 0, 5][: group.size]):
                    chain.run(case)


@static_or_not
@on_ranks(4)
def test_ranks_that_receive_or_send_nothing(group, static):
    """Rank 0 only receives, 1 only sends, 2 does neither, and 3 has no experts."""
    exchange = make_small_exchange(group, placement=[0, 0, 0, 0, 1, 1, 2, 2])
    case = make_case(exchange, ids=[[], [[0, 1, 2], [3, -1, 3]], [], [[2, 0, -1]]])
    for layout in ALL_LAYOUTS:
        outcome = Chain(exchange, layout=layout, static=static).run(case)
        assert outcome.gain_grad.any() == (group.rank == 0)


@pytest.mark.parametrize("plain", ["x", "y", "x and y"])
@on_ranks(3)
def test_an_idle_rank_passes_plain_empty_tensors(group, plain):
    exchange = make_small_exchange(group, placement=[0, 0, 0, 2, 2, 2, 1, 1])
    case = make_case(exchange, ids=[[[0, 4, 5], [3, -1, 1]], [], [[2, 0, 3]]])

    def nothing(*shape):
        return torch.empty(shape, device=group.device)

    for layout, static in [("expert", False), ("rank", False), ("expert", True)]:
        idle_capacity = {"capacity": 0} if static and group.rank == 1 else {}
        chain = Chain(exchange, layout=layout, static=static, **idle_capacity)
        if group.rank != 1:
            chain.run(case)
            continue
        x, ids, weights, gain, upstream = chain.inputs(case)
        if "x" not in plain:
            x, weights = tracked(x), tracked(weights)
        batch = exchange.dispatch(x, ids, weights, **chain.options)
        y, row_weights = experts(batch, gain)
        if "y" in plain:
            y, row_weights = nothing(0, exchange.hidden), None if layout == "rank" else nothing(0)
        exchange.combine(y, batch.route, weights=row_weights).backward(upstream)
        assert "x" in plain or (x.grad.shape, weights.grad.shape) == (x.shape, weights.shape)
    Trip(exchange, make_case(exchange)).run()


@static_or_not
@on_ranks(3)
def test_ranks_differ_in_which_inputs_require_a_gradient(group, static):
    exchange = make_small_exchange(group)
    chain, case = Chain(exchange, static=static), make_case(exchange)
    x, ids, weights, gain, upstream = chain.inputs(case)
    leaf = (x, weights, gain)[group.rank].requires_grad_()
    chain.forward(x, ids, weights, gain).backward(upstream)
    assert_close(leaf.grad, chain.expected(case)[1 + group.rank])


@static_or_not
@on_ranks(2)
def test_a_skipped_slot_has_no_gradient_whatever_its_weight(group, static):
    exchange = make_small_exchange(group)
    case = make_case(exchange, skip=0.5)
    for layout in ALL_LAYOUTS:
        chain = Chain(exchange, layout=layout, static=static)
        inputs = chain.inputs(case)
        inputs.weights.masked_fill_(inputs.ids < 0, torch.nan)
        chain.check(case, chain.step(inputs))


@static_or_not
@on_ranks(2)
def test_layers_share_an_exchange_and_a_graph_is_kept(group, static):
    exchange = make_small_exchange(group)
    chain, case = Chain(exchange, static=static), make_case(exchange)
    x, ids, weights, gain, upstream = chain.inputs(case)
    x.requires_grad_()
    hidden = chain.forward(x, ids, weights, gain)
    result = chain.forward(hidden, ids.flip(0), weights, gain)
    for _ in range(2):
        result.backward(upstream, retain_graph=True)

    second = chain.step(chain.inputs(case)._replace(x=hidden, ids=ids.flip(0)))
    first = chain.step(chain.inputs(case)._replace(upstream=second.x_grad))
    assert_same(x.grad, 2 * first.x_grad)


@static_or_not
@on_ranks(2)
def test_a_gradient_with_no_memory_of_its_own(group, static):
    """That of `sum()` is one element, expanded."""
    exchange = make_small_exchange(group)
    chain, case = Chain(exchange, static=static), make_case(exchange)
    for upstream in case.bias:
        upstream.fill_(1)
    x, ids, weights, gain, _ = chain.inputs(case)
    chain.forward(x.requires_grad_(), ids, weights, gain).sum().backward()
    assert_close(x.grad, chain.expected(case).x_grad)


@static_or_not
@on_ranks(2)
def test_autocast_casts_rows_to_the_type_of_the_exchange(group, static):
    exchange = make_exchange(group, max_tokens=9)
    trip = Trip(exchange, make_case(exchange), static=static)
    seen = []
    for dtype in (torch.bfloat16, torch.float32):
        x, y, bias = (tracked(tensor.to(dtype)) for tensor in (trip.x, trip.y, trip.bias))
        weights = tracked(trip.weights)
        with torch.autocast(group.device.type, torch.bfloat16, enabled=dtype is torch.float32):
            batch = trip.dispatch(x=x, topk_weights=weights)
            result = trip.combine(batch, y=y, weights=batch.weights, bias=bias)
        trip.check_batch(batch)
        trip.check_result(result)
        torch.autograd.backward([result, batch.x], [trip.x, trip.y])
        assert x.grad.dtype == y.grad.dtype == bias.grad.dtype == dtype
        seen.append((x.grad, y.grad.cpu()[trip.arrival.defined], bias.grad, weights.grad))
    for plain, cast in zip(*seen, strict=True):
        assert_same(cast, plain.float())


@on_ranks(2)
def test_weights_get_a_gradient_of_their_own_type(group):
    exchange = make_small_exchange(group)
    for dtype in (torch.bfloat16, torch.float16, torch.float64):
        chain, case = Chain(exchange), make_case(exchange)
        case.weights = [weights.to(dtype) for weights in case.weights]
        outcome = chain.step(chain.inputs(case))
        assert outcome.weights_grad.dtype == dtype
        chain.check(case, outcome, tolerance=1e-2)


@static_or_not
@on_ranks(2)
def test_out_serves_step_after_step(group, static):
    exchange = make_small_exchange(group)
    chain = Chain(exchange, static=static)
    buffer = torch.empty(9, exchange.hidden, device=group.device)

    def forward(x, ids, weights, gain):
        batch = exchange.dispatch(x, ids, weights, static=static)
        y, row_weights = experts(batch, gain)
        assert exchange.combine(y, batch.route, weights=row_weights, out=buffer) is buffer
        return buffer

    for seed in range(3):
        chain.run(make_case(exchange, seed=seed), forward)
    case = make_case(exchange, seed=3)
    with torch.no_grad():
        forward(*chain.inputs(case)[:4])
    assert_close(buffer, chain.expected(case).result)


@on_ranks(2)
def test_second_derivatives_are_refused(group):
    exchange = make_small_exchange(group)
    chain, case = Chain(exchange), make_case(exchange)
    x, ids, weights, gain, upstream = chain.inputs(case)
    result = chain.forward(x.requires_grad_(), ids, weights, gain)
    (gradient,) = torch.autograd.grad(result, x, upstream, create_graph=True)
    assert_close(gradient, chain.expected(case).x_grad)
    with pytest.raises(ep.Error, match="no second derivatives"):
        gradient.sum().backward()
    chain.run(case)


@on_ranks(2)
def test_a_backward_pass_after_close(group):
    exchange = make_small_exchange(group)
    chain = Chain(exchange)
    result = chain.forward(*chain.inputs(make_case(exchange))[:4])
    exchange.check()
    job.barrier()
    exchange.close()
    with pytest.raises(ep.InputError, match="closed"):
        result.sum().backward()
