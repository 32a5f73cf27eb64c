"""With on_failure="mask", calls go on without a rank that has left or is late."""

import threading
import time
import warnings
from unittest import mock

import pytest
import torch
from support import job, topology
from support.capture import capture
from support.environment import gpu_only
from support.masks import TOPOLOGIES, masked_ranks, masking, sums_without, without
from support.pool import on_ranks
from support.trips import LAYOUTS, Trip, assert_same, make_case, make_exchange, tracked

import ep
from ep.exchange.communicator import Communicator

on_topologies = pytest.mark.parametrize("nodes", TOPOLOGIES)
both_kinds = pytest.mark.parametrize("static", [False, True], ids=["eager", "static"])
FORMATS = (ep.FP8(), ep.FP8(scale_layout="column"), ep.FP8(scale_layout="ue8m0"))


def layouts_of(exchange):
    return ("expert", "padded") if exchange.exact else (*LAYOUTS, "padded")


def check_all_calls(exchange, case, static):
    for layout in layouts_of(exchange):
        with job.noting(layout):
            trip = Trip(exchange, case, layout, static=static)
            trip.run()
            trip.check_gradients()
            for format in FORMATS:
                trip.check_fp8(format)


@both_kinds
@on_topologies
@pytest.mark.parametrize("exact", [False, True])
@on_ranks(4)
def test_results_before_and_after_ranks_leave(group, exact, nodes, static):
    exchange = masking(group, nodes, hidden=128, exact=exact)
    case, gone = make_case(exchange, [9, 24, 0, 17]), set()
    for leaving in (0, 2, 3, None):
        check_all_calls(exchange, without(case, gone), static)
        assert masked_ranks(exchange) == gone
        assert exchange.lost_experts == [e for e in range(16) if e // 4 in gone]
        if group.rank == leaving:
            return exchange.close()
        if leaving is not None:
            gone.add(leaving)
            # These slots still name the lost experts.
            trip = Trip(exchange, without(case, gone), static=static)
            batch = trip.dispatch(topk_idx=case.ids[group.rank].to(group.device))
            trip.check_batch(batch)
            trip.check_result(trip.combine(batch))


@both_kinds
@on_topologies
@pytest.mark.parametrize("exact", [False, True])
@on_ranks(4)
def test_routes_from_before_a_rank_left(group, exact, nodes, static):
    exchange = masking(group, nodes, hidden=128, exact=exact)
    case = make_case(exchange, [9, 24, 11, 17])
    trips = [Trip(exchange, case, layout, static=static) for layout in layouts_of(exchange)]
    ys = [tracked(trip.y) for trip in trips]
    batches = [trip.dispatch() for trip in trips]
    results = [trip.combine(batch, y=y) for trip, batch, y in zip(trips, batches, ys, strict=True)]
    exchange.check()
    if group.rank == 1:
        return exchange.close()
    for trip, batch, y, result in zip(trips, batches, ys, results, strict=True):
        assert_same(trip.combine(batch), sums_without(trip, {1}))
        is_kept = (trip.arrival.source_rank != 1)[..., None]
        rows = torch.where(is_kept, trip.arrival.x, 0)
        trip.check_rows(exchange.redispatch(trip.x, batch.route).x, rows, "new rows")
        cast = exchange.redispatch(trip.x, batch.route, quantize="fp8")
        values, scales = trip._cast(trip.arrival.x, ep.FP8())
        trip.check_rows(cast.x.view(torch.uint8), values.view(torch.uint8) * is_kept, "cast rows")
        has_source = is_kept & (trip.arrival.source_rank >= 0)[..., None]
        trip.check_rows(cast.scales, scales * has_source, "their scales")
        result.backward(trip.x)
        weighted = (rows.float() * trip.arrival.y_weights[..., None] + 0.0).to(rows.dtype)
        trip.check_rows(y.grad, weighted, "y.grad")
        expected = torch.where(without(case, {1}).ids[group.rank] >= 0, case.weights[group.rank], 0)
        assert_same(exchange.combine_weights(batch.weights.detach(), batch.route), expected)


@on_topologies
@pytest.mark.parametrize("quantize", [None, *FORMATS[:2]], ids=["plain", "fp8", "columns"])
@pytest.mark.parametrize("layout", [*LAYOUTS, "padded"])
@on_ranks(4)
def test_a_rank_that_leaves_between_its_counts_and_its_rows(group, layout, quantize, nodes):
    exchange = masking(group, nodes, hidden=128)
    trip = Trip(
        exchange, make_case(exchange, [9, 24, 11, 17]), layout, 1 if layout == "rank" else 2
    )
    if group.rank == 2:
        interrupted = mock.patch.object(Communicator, "grow_scratch", side_effect=KeyboardInterrupt)
        with interrupted, pytest.raises(KeyboardInterrupt):
            trip.dispatch(quantize=quantize)
        return
    batch, is_kept = trip.dispatch(quantize=quantize), trip.arrival.source_rank != 2
    trip.check(batch.counts, trip.arrival.counts, "the counts")
    trip.check(batch.source()[0], trip.arrival.source_rank, "the source ranks")
    rows, scales = trip._cast(trip.arrival.x, quantize) if quantize else (trip.arrival.x, None)
    assert_same(batch.x.view(torch.uint8), rows.view(torch.uint8) * is_kept[..., None])
    if quantize:
        assert_same(batch.scales, scales * (is_kept & (trip.arrival.source_rank >= 0))[..., None])
    weighted = is_kept[..., None] if layout == "rank" else is_kept
    assert_same(batch.weights, torch.where(weighted, trip.arrival.weights, 0))
    if layout == "rank":
        ids = batch.topk_idx[batch.topk_idx >= 0]
        assert torch.bincount(ids, minlength=4).tolist() == batch.counts.tolist()
    assert_same(trip.combine(batch), sums_without(trip, {2}))


@both_kinds
@on_topologies
@on_ranks(4)
def test_a_late_rank_is_masked_and_told_so(group, nodes, static):
    exchange = masking(group, nodes, timeout=2)
    trip = Trip(exchange, make_case(exchange), static=static)
    batch = trip.dispatch()
    if group.rank != 3:
        assert_same(trip.combine(batch), sums_without(trip, {3}))
        assert masked_ranks(exchange) == {3}
    job.barrier()
    if group.rank == 3:
        with pytest.raises(ep.PeerError, match="this rank, 3, has been masked") as caught:
            trip.combine(batch)
        assert caught.value.ranks == (3,)
    else:
        Trip(exchange, without(trip.case, {3}), static=static).run()


@both_kinds
@pytest.mark.parametrize("exact", [False, True])
@on_ranks(3)
def test_a_masked_rank_that_finishes_its_call_late_harms_nobody(group, exact, static):
    """It hears of its mask too late, and the others have used all their memory again by then."""
    exchange = masking(group, exact=exact, timeout=2)
    layer, case = ep.Experts(exchange, 8), make_case(exchange, 24)
    trip, communicator = Trip(exchange, case, static=static), exchange._communicator
    with torch.no_grad():
        layer(trip.x, trip.ids, trip.weights, static=static)
    if group.rank == 2:
        communicator.channel.masks.stop()
        job.barrier()
        communicator.channel.masks = None
        threading.Timer(1, communicator.endpoint.masks().interrupt).start()
        with pytest.raises(ep.PeerError), torch.no_grad():
            for _ in range(2):
                layer(trip.x, trip.ids, trip.weights, static=static)
                exchange.check()
        return job.barrier()
    with torch.no_grad():
        layer(trip.x, trip.ids, trip.weights, static=static)
    for seed in range(2):
        Trip(exchange, without(make_case(exchange, 24, seed=seed), {2}), static=static).run()
    job.barrier()
    for seed in range(20):
        Trip(exchange, without(make_case(exchange, 24, seed=seed), {2}), static=static).run()
    job.barrier()


@on_topologies
@on_ranks(4)
def test_a_graph_goes_on_without_a_rank(group, nodes):
    exchange = masking(group, nodes, dtype=torch.float32)
    trip = Trip(exchange, make_case(exchange), static=True)

    def round_trip():
        batch = trip.dispatch()
        return exchange.combine(batch.x, batch.route, weights=None)

    replay = capture(round_trip)
    assert_same(replay(), trip.x * (trip.ids >= 0).sum(1, keepdim=True))
    if group.rank == 0:
        return exchange.close()
    for _ in range(3):
        torch.testing.assert_close(replay(), trip.x * (trip.ids >= 4).sum(1, keepdim=True))


@gpu_only
@on_ranks(3)
def test_a_rank_is_masked_while_the_program_frees_memory(group):
    """That waits for the kernel, and blocks all other threads' calls of the GPU's runtime."""
    exchange = masking(group)
    trip = Trip(exchange, without(make_case(exchange), {2}), static=True)
    torch.empty(64 << 20, device=group.device)
    if group.rank == 2:
        time.sleep(1)
        return exchange.close()
    batch = trip.dispatch()
    torch.cuda.empty_cache()
    trip.check_batch(batch)


@on_ranks(3)
def test_only_the_first_call_without_a_rank_warns(group):
    exchange = make_exchange(group, num_experts=6, on_failure="mask")
    trip = Trip(exchange, make_case(exchange))
    if group.rank == 1:
        return exchange.close()
    with pytest.warns(RuntimeWarning, match="without rank 1. It skips the slots"):
        trip.dispatch()
    with warnings.catch_warnings(action="error"):
        trip.dispatch()


@on_topologies
@on_ranks(4)
def test_the_hosts_collectives_go_on_too(group, nodes):
    exchange = masking(group, nodes)
    if group.rank == 0:
        return exchange.close()
    exchange.trim()
    exchange.sleep()
    exchange.wake()
    case = without(make_case(exchange), {0})
    trip = Trip(exchange, case)
    with pytest.raises(ep.InputError, match=r"^dispatch failed on rank 1: x has shape"):
        trip.dispatch(x=trip.x[:, :-1] if group.rank == 1 else trip.x)
    trip.run()
    sibling = exchange._sibling(hidden=32)
    Trip(sibling, without(make_case(sibling), {0}), static=True).run()


@pytest.mark.parametrize("on_failure", ["raise", "mask"])
@on_topologies
@on_ranks(4)
def test_wait_times_show_the_slow_rank(group, nodes, on_failure):
    exchange = make_exchange(topology.regroup(group, nodes), on_failure=on_failure)
    trip = Trip(exchange, make_case(exchange))
    assert exchange.wait_times().tolist() == [0] * 4
    job.barrier()
    start = time.monotonic()
    if group.rank == 2:
        time.sleep(2)
    trip.dispatch()
    exchange.check()
    waited, elapsed = exchange.wait_times().tolist(), time.monotonic() - start
    assert max(waited) <= elapsed
    if group.rank != 2:
        assert waited[2] > 1 > max(waited[:2] + waited[3:]), waited


@pytest.mark.parametrize(
    ("settings", "text"),
    [
        ({"on_failure": "ignore"}, "on_failure is 'ignore'; it must be 'raise' or 'mask'"),
        ({"on_failure": "mask", "scratch_allowance": 0}, "scratch must hold any routing"),
    ],
)
@on_ranks(2)
def test_wrong_settings(group, settings, text):
    with pytest.raises(ep.InputError, match=text):
        make_exchange(group, **settings)


@on_ranks(2)
def test_ranks_must_agree_on_masking(group):
    with pytest.raises(ep.InputError, match="the ranks disagree on on_failure"):
        make_exchange(group, on_failure=("raise", "mask")[group.rank])
