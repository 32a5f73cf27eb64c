"""The exchange under torch.compile. Inductor is slow, so it serves only where it may differ."""

import pytest
import torch
from support import job
from support.capture import copied
from support.chains import Chain, assert_close, experts, make_small_exchange, routings
from support.environment import JOB_TIMEOUT, gpu_only
from support.pool import on_ranks
from support.trips import Trip, assert_same, make_case, tracked


def set_up(group, **settings):
    """An exchange that waits for a peer who is still compiling."""
    from torch._inductor import config

    job.cleanup.callback(torch.compiler.reset)
    # A cached graph would keep an older backward pass, and each rank would start its own pool.
    job.cleanup.enter_context(config.patch(fx_graph_cache=False, compile_threads=1))
    # Probing for vector instructions, and parsing their headers, is most of a first CPU compile.
    job.cleanup.enter_context(config.patch({"cpp.vec_isa_ok": False}))
    # torch 2.11 divides by zero when it launches a kernel with two tiles on no rows.
    job.cleanup.enter_context(config.patch({"triton.max_tiles": 1}))
    return make_small_exchange(group, timeout=JOB_TIMEOUT - 30, **settings)


def run_on_ten_routings(chain, forward):
    first, *others = routings(chain.exchange, 10, 9)
    chain.run(first, forward)
    with torch.compiler.set_stance("fail_on_recompile"):
        for number, case in enumerate(others, 1):
            with job.noting(f"routing {number}"):
                chain.run(case, forward)
    chain.exchange.check()


@pytest.mark.parametrize(
    ("layout", "static", "backend"),
    [
        ("expert", False, "inductor"),
        ("expert", True, "inductor"),
        ("rank", False, "aot_eager"),
        ("rank", True, "aot_eager"),
        ("padded", False, "aot_eager"),
        ("padded", True, "aot_eager"),
    ],
)
@on_ranks(2)
def test_one_graph_serves_every_routing(group, layout, static, backend):
    chain = Chain(set_up(group), layout=layout, static=static)
    run_on_ten_routings(chain, torch.compile(chain.forward, fullgraph=True, backend=backend))


@gpu_only
@on_ranks(2)
def test_reduce_overhead(group):
    from torch._dynamo.utils import counters

    chain = Chain(set_up(group), static=True)
    forward = torch.compile(chain.forward, fullgraph=True, mode="reduce-overhead")
    skips = counters["inductor"]["cudagraph_skips"]
    for number, case in enumerate(routings(chain.exchange, 10, 9)):
        torch.compiler.cudagraph_mark_step_begin()
        stance = "fail_on_recompile" if number else "default"
        with job.noting(f"routing {number}"), torch.compiler.set_stance(stance):
            chain.check(case, copied(chain.step(chain.inputs(case), forward)))
    chain.exchange.check()
    assert counters["inductor"]["cudagraph_skips"] == skips
    assert chain.exchange._communicator.endpoint.was_captured()


@on_ranks(2)
def test_inductor_keeps_the_calls_of_an_idle_rank(group):
    """Rank 1 has no tokens, and gets no rows: none of its inputs requires a gradient."""
    exchange = set_up(group)
    case = make_case(exchange, ids=[[[0, 1, -1], [3, 3, 2]], []])
    trip, idle = Trip(exchange, case), group.rank == 1

    @torch.compile(fullgraph=True)
    def forward(x, ids, weights):
        batch = exchange.dispatch(x, ids, weights)
        if idle:
            torch._check(batch.x.shape[0] == 0)
            y, row_weights = x.new_empty(0, exchange.hidden), x.new_empty(0)
        else:
            y, row_weights = batch.x, batch.weights
        return exchange.combine(y, batch.route, weights=row_weights)

    x, weights = (trip.x, trip.weights) if idle else (tracked(trip.x), tracked(trip.weights))
    result = forward(x, trip.ids, weights)
    result.backward(trip.bias)
    if not idle:
        total = (trip.weights * (trip.ids >= 0)).sum(1, keepdim=True)
        assert_close(result, trip.x * total)
        assert_close(x.grad, trip.bias * total, "x.grad")
        assert_close(weights.grad, (trip.x * trip.bias).sum(1, keepdim=True) * (trip.ids >= 0))
    trip.run()


@on_ranks(2)
def test_a_rank_with_a_plain_empty_x_still_serves_its_peer(group):
    chain = Chain(set_up(group))
    case = make_case(chain.exchange, ids=[[[0, 5, 2], [1, 6, 7]], []])
    forward = torch.compile(chain.forward, fullgraph=True, backend="aot_eager")
    if group.rank == 0:
        chain.run(case, forward)
    else:
        x, ids, weights, gain, upstream = chain.inputs(case)
        forward(x, ids, weights, gain.requires_grad_()).backward(upstream)
        assert_close(gain.grad, chain.expected(case).gain_grad)


@on_ranks(2)
@torch.no_grad()
def test_inductor_keeps_calls_whose_results_are_unused(group):
    exchange = set_up(group)
    trip = Trip(exchange, make_case(exchange), static=True)

    def calls():
        trip.dispatch()
        batch = trip.dispatch()  # the same arguments, but another call
        return (
            trip.combine(batch),
            exchange.redispatch(trip.x, batch.route).x,
            exchange.combine_weights(batch.weights, batch.route),
        )

    @torch.compile(fullgraph=True)
    def discard():
        calls()

    if group.rank == 0:
        discard()
    else:
        result, rows, slots = calls()
        trip.check_result(result)
        trip.check_rows(rows, trip.arrival.x, "the rows sent again")
        assert_same(slots, torch.where(trip.ids >= 0, trip.weights, 0))
    trip.run()
    exchange.check()


@on_ranks(2)
def test_inductor_keeps_independent_calls_in_their_order(group):
    """Only rank 0 compiles. No data ties one micro-batch's calls to the other's."""
    exchange = set_up(group)
    trips = [Trip(exchange, make_case(exchange, 9 - n, seed=n), static=True) for n in range(3)]

    def forward(inputs):
        batches = [trip.dispatch(x=x) for trip, x in zip(trips, inputs, strict=True)]
        return [
            exchange.combine(batch.x, batch.route, weights=batch.weights) for batch in batches[::-1]
        ][::-1]

    inputs = [tracked(trip.x) for trip in trips]
    results = (torch.compile(forward, fullgraph=True) if group.rank == 0 else forward)(inputs)
    torch.autograd.backward(results, [trip.bias for trip in trips])
    exchange.check()
    for trip, x, result in zip(trips, inputs, results, strict=True):
        total = (trip.weights * (trip.ids >= 0)).sum(1, keepdim=True)
        assert_close(result, trip.x * total)
        assert_close(x.grad, trip.bias * total, "x.grad")


@pytest.mark.parametrize("static", [False, True], ids=["planned", "static"])
@on_ranks(2)
def test_a_batch_crosses_into_and_out_of_compiled_code(group, static):
    """One rank compiles the dispatch, and the other what follows it."""
    exchange = set_up(group)
    chain = Chain(exchange, static=static)

    def send(x, ids, weights):
        return exchange.dispatch(x, ids, weights, static=static)

    def answer(batch, gain):
        y, row_weights = experts(batch, gain)
        return exchange.combine(y, batch.route, weights=row_weights)

    halves = [send, answer]
    halves[group.rank] = torch.compile(halves[group.rank], fullgraph=True, backend="aot_eager")

    def forward(x, ids, weights, gain):
        return halves[1](halves[0](x, ids, weights), gain)

    for case in routings(exchange, 4, 9):
        chain.run(case, forward)


@on_ranks(2)
def test_a_static_graph_takes_any_number_of_tokens(group):
    chain = Chain(set_up(group), static=True)
    forward = torch.compile(chain.forward, fullgraph=True, backend="aot_eager")
    for tokens in (9, 5):  # the second size makes T a symbol
        chain.run(make_case(chain.exchange, tokens), forward)
    with torch.compiler.set_stance("fail_on_recompile"):
        for tokens in ([12, 2], [4, 11]):
            chain.run(make_case(chain.exchange, tokens), forward)


@on_ranks(2)
def test_fp8_async_and_out_compile(group):
    exchange = set_up(group)
    trip = Trip(exchange, make_case(exchange), static=True)

    def forward(x):
        batch = trip.dispatch(x=x, quantize="fp8", async_op=True).wait()
        y = exchange.empty(batch.route).copy_(batch.dequantize())
        return trip.combine(batch, y=y, out=torch.empty_like(x), async_op=True).wait()

    seen = []
    for function in (forward, torch.compile(forward, fullgraph=True, backend="aot_eager")):
        x = tracked(trip.x)
        result = function(x)
        result.backward(trip.bias)
        seen.append((result, x.grad))
    for found, expected in zip(*seen, strict=True):
        assert_same(found, expected)


@on_ranks(2)
def test_inductor_keeps_the_order_of_two_layers_on_an_idle_rank(group):
    """On rank 1 only empty tensors lead from one layer to the next."""
    exchange = set_up(group)
    trip = Trip(exchange, make_case(exchange, [9, 0]))

    def layers(x, gain):
        for _ in range(2):
            batch = exchange.dispatch(x * gain, trip.ids, static=True)
            x = x + exchange.combine(batch.x * 0.5, batch.route, weights=None)
        return x

    def step(forward):
        gain = tracked(torch.full((exchange.hidden,), 0.25, device=group.device))
        result = forward(trip.x, gain)
        result.sum().backward()
        return result, gain.grad

    torch.testing.assert_close(step(torch.compile(layers, fullgraph=True)), step(layers))
    exchange.check()
