"""A static call that cannot be served: zero counts and NaN now, and the error later."""

import re

import pytest
import torch
from support import job
from support.capture import capture, load
from support.chains import ALL_LAYOUTS, Chain, make_small_exchange
from support.environment import STAGING
from support.pool import on_ranks
from support.trips import Trip, make_case, make_exchange

import ep

FAULTS = ("capacity", "max_tokens", "expert")
CULPRIT = 1


def raises(text):
    return pytest.raises(ep.InputError, match=f"rank {CULPRIT}: {re.escape(text)}")


def faulty_case(exchange, fault, layout):
    """A case, the options under which it is just too much, and the cause to be named."""
    ranks = exchange.group.size
    if fault == "max_tokens":
        case = make_case(exchange, [9 if rank == CULPRIT else 8 for rank in range(ranks)])
        return case, {"max_tokens": 8}, "x has 9 rows; max_tokens is 8"
    case = make_case(exchange, 9)
    if fault == "expert":
        case.ids[CULPRIT][5, 2] = exchange.num_experts
        return case, {}, f"topk_idx[5, 2] is {exchange.num_experts}"
    for ids in case.ids:
        ids.fill_(exchange.placement.index(CULPRIT))
    rows = 9 * ranks * (1 if layout == "rank" else exchange.top_k)
    return case, {"capacity": rows - 1}, f"capacity is {rows - 1}; this routing needs {rows} rows"


def send(exchange, case, **options):
    rank, device = exchange.group.rank, exchange.group.device
    inputs = (parts[rank].to(device) for parts in (case.x, case.ids, case.weights))
    return exchange.dispatch(*inputs, **options)


def assert_empty(batch):
    assert not batch.counts.any() and not batch.rank_counts.any() and not batch.weights.any()
    assert batch.offsets is None or batch.x.ndim == 3 or not batch.offsets.any()
    assert batch.topk_idx is None or batch.topk_idx.eq(-1).all()
    assert all(part.eq(-1).all() for part in batch.source())


def assert_poisoned(exchange, batch):
    assert_empty(batch)
    result = exchange.combine(torch.zeros_like(batch.x), batch.route, weights=None)
    assert result.numel() and result.isnan().all()


def assert_recovered(exchange):
    exchange.check()
    for static in (True, False):
        Trip(exchange, make_case(exchange, seed=7), static=static).run()
    exchange.check()


@pytest.mark.parametrize("fault", FAULTS)
@on_ranks(2, 8)
def test_the_error_comes_at_check(group, fault):
    exchange = make_exchange(group, max_tokens=9)
    for layout in ALL_LAYOUTS:
        with job.noting(layout):
            case, options, cause = faulty_case(exchange, fault, layout)
            assert_poisoned(exchange, send(exchange, case, layout=layout, static=True, **options))
            with raises(cause):
                exchange.check()
            assert_recovered(exchange)


@on_ranks(4)
def test_small_batches_beside_large_ones(group):
    """Between nodes only the small go with their headers. Refused calls must free their buffers."""
    exchange = make_exchange(group, hidden=4096, dtype=torch.float32, max_tokens=70)
    for turn in range(3):
        case = make_case(exchange, [70 if rank % 3 == turn else 3 for rank in range(group.size)])
        for _ in range(6):
            assert_empty(send(exchange, case, static=True, capacity=1))
            with pytest.raises(ep.InputError, match="capacity is 1"):
                exchange.check()
        if turn == 0 and not STAGING:  # a large batch has waited for the counts, and so never left
            is_inline = max(group._nodes) > 0 and group.rank % 3 != turn
            assert (exchange.traffic("network").dispatched > 0) == is_inline
        Trip(exchange, case, static=True).run()
    exchange.check()


@pytest.mark.parametrize("checkers", [(), (0,), (1, 2)], ids=str)
@on_ranks(3)
def test_all_raise_together_in_the_next_call_that_is_not_static(group, checkers):
    exchange = make_exchange(group, max_tokens=9)
    planned, static = (Trip(exchange, make_case(exchange), static=s) for s in (False, True))
    batch = planned.dispatch()
    calls = {
        "dispatch": planned.dispatch,
        "combine": lambda: planned.combine(batch),
        "redispatch": lambda: exchange.redispatch(planned.x, batch.route),
    }
    for fault, (name, call) in zip(FAULTS, calls.items(), strict=True):
        with job.noting(f"{fault}, then {name}"):
            case, options, cause = faulty_case(exchange, fault, "expert")
            assert_poisoned(exchange, send(exchange, case, static=True, **options))
            static.run()  # a later static call neither suffers from the error nor clears it
            if group.rank in checkers:
                with raises(cause):
                    exchange.check()
            with raises(cause):
                call()
            planned.check_result(planned.combine(batch))
            assert_recovered(exchange)


@pytest.mark.parametrize("fault", FAULTS)
@on_ranks(3)
def test_the_backward_pass_gives_nan(group, fault):
    exchange = make_small_exchange(group)
    for layout in ALL_LAYOUTS:
        case, options, cause = faulty_case(exchange, fault, layout)
        chain = Chain(exchange, layout=layout, static=True, **options)
        outcome = chain.step(chain.inputs(case))
        for name in ("result", "x_grad", "weights_grad"):
            assert getattr(outcome, name).isnan().all(), f"in {layout} layout, {name} is not NaN"
        with raises(cause):
            exchange.check()
        Chain(exchange, layout=layout, static=True).run(make_case(exchange))


@on_ranks(2)
def test_fp8_rows_along_a_route_that_fails_are_nan(group):
    """The formats differ in their NaN, and a scale that is only an exponent cannot hold one."""
    exchange = make_exchange(group, max_tokens=9)
    trip = Trip(exchange, make_case(exchange), static=True)
    route = trip.dispatch().route
    for scale_layout in ("row", "ue8m0"):
        format = ep.FP8(scale_layout=scale_layout)
        if group.rank == CULPRIT:
            with pytest.raises(ep.InputError, match=r"has dtype torch\.float32"):
                exchange.redispatch(trip.x.float(), route, quantize=format)
            continue
        batch = exchange.redispatch(trip.x, route, quantize=format)
        assert batch.x.float()[trip.arrival.defined].isnan().all()
        assert batch.dequantize()[trip.arrival.defined].isnan().all()
        with raises("its arguments were wrong"):
            exchange.check()


@on_ranks(2, 4)
def test_a_wrong_type_raises_at_once_on_its_own_rank_alone(group):
    exchange = make_exchange(group, max_tokens=9)
    trip = Trip(exchange, make_case(exchange), static=True)
    for phase in ("dispatch", "combine"):
        batch = trip.dispatch()
        if group.rank == CULPRIT:
            with pytest.raises(ep.InputError, match=r"has dtype torch\.float32"):
                if phase == "dispatch":
                    trip.dispatch(x=trip.x.float())
                else:
                    trip.combine(batch, y=trip.y.float())
        else:
            if phase == "dispatch":
                assert_poisoned(exchange, trip.dispatch())
            else:
                assert trip.combine(batch).isnan().all()
            with raises("its arguments were wrong"):
                exchange.check()
        trip.check_result(trip.combine(batch))
        assert_recovered(exchange)


@on_ranks(2, 4)
@torch.no_grad()
def test_a_replay_that_fails_spoils_no_other(group):
    exchange = make_exchange(group, max_tokens=9)
    for fault in ("capacity", "expert"):
        case, options, cause = faulty_case(exchange, fault, "expert")
        held, good = (
            Trip(exchange, make_case(exchange, seed=seed), static=True, **options)
            for seed in (1, 2)
        )

        def step(trip=held):
            batch = trip.dispatch()
            return batch, trip.combine(batch)

        replay = capture(step)
        for report in (exchange.check, Trip(exchange, make_case(exchange)).dispatch):
            held.ids.copy_(case.ids[group.rank])
            failed_batch, failed_result = replay()
            load(held, good)
            batch, result = replay()
            with raises(cause):
                report()
            assert_empty(failed_batch)
            assert failed_result.isnan().all()
            good.check_batch(batch)
            good.check_result(result)
            assert_recovered(exchange)


@on_ranks(2)
def test_the_first_of_several_errors_is_reported(group):
    exchange = make_exchange(group, max_tokens=9)
    faults = [faulty_case(exchange, fault, "expert") for fault in FAULTS]
    for case, options, _ in faults:
        send(exchange, case, static=True, **options)
    with raises(faults[0][2]):
        exchange.check()
    assert_recovered(exchange)


@on_ranks(3)
def test_a_routing_that_fills_the_capacity_is_served(group):
    exchange = make_exchange(group, max_tokens=9)
    for layout in ALL_LAYOUTS:
        case, options, _ = faulty_case(exchange, "capacity", layout)
        for static in (False, True):
            Trip(exchange, case, layout, static=static, capacity=options["capacity"] + 1).run()
    exchange.check()


@on_ranks(3)
def test_the_bounds_hold_in_calls_that_are_not_static(group):
    exchange = make_exchange(group, max_tokens=9)
    for layout in ALL_LAYOUTS:
        for fault in ("capacity", "max_tokens"):
            case, options, cause = faulty_case(exchange, fault, layout)
            with job.noting(f"{fault}, {layout}"), raises(cause):
                send(exchange, case, layout=layout, **options)
            assert_recovered(exchange)


@on_ranks(2)
def test_a_static_call_needs_room_from_the_exchange(group):
    for max_tokens, text in ((None, "made with max_tokens"), (9, "max_tokens is 10")):
        exchange = make_exchange(group, max_tokens=max_tokens)
        trip = Trip(exchange, make_case(exchange))
        with pytest.raises(ep.InputError, match=text):
            trip.dispatch(static=True, max_tokens=10)
        trip.run()


@on_ranks(3)
def test_ranks_that_disagree_on_static(group):
    exchange = make_exchange(group, max_tokens=9)
    trip = Trip(exchange, make_case(exchange))
    with pytest.raises(ep.PeerError, match=r"made another call.*static") as caught:
        trip.dispatch(static=group.rank == 1)
        exchange.check()
    assert caught.value.ranks == ((0, 2) if group.rank == 1 else (1,))
