"""Peer-visible memory: growth, reuse, running out, and stale contents."""

import ctypes
import types
import warnings

import pytest
import support.trips
import torch
from support import job
from support.pool import on_ranks
from support.trips import (
    LAYOUTS,
    Trip,
    assert_same,
    check_both_layouts,
    is_peer_visible,
    make_case,
)

import ep


def make_exchange(group, **settings):
    """On a GPU too, even the smallest results come from the arena."""
    exchange = support.trips.make_exchange(group, **settings)
    exchange._communicator.smallest_visible_bytes = 0
    return exchange


def arena_bytes(exchange):
    return exchange._communicator.table.result_bytes


@on_ranks(2, 8)
def test_results_stay_while_the_arena_grows(group):
    exchange = make_exchange(group, hidden=1024, top_k=8, dtype=torch.float32)
    kept, sizes = [], set()
    for tokens in (1, 16, 100):
        for layout in LAYOUTS:
            trip = Trip(exchange, make_case(exchange, tokens, seed=tokens), layout)
            batch = trip.dispatch()
            kept.append((trip, batch, trip.visible_y(batch)))
            sizes.add(arena_bytes(exchange))
    assert len(sizes) > 1
    for trip, batch, y in kept:
        assert len(y) == 0 or (is_peer_visible(exchange, batch.x) and is_peer_visible(exchange, y))
        trip.check_batch(batch)
        trip.check_result(trip.combine(batch, y=y))


@pytest.mark.parametrize("layout", LAYOUTS)
@on_ranks(2)
def test_a_full_arena_warns_once_and_recovers(group, layout):
    limit = 32 << 20
    exchange = make_exchange(
        group, hidden=2048, top_k=2, dtype=torch.float32, max_arena_bytes=limit
    )
    trips = [Trip(exchange, make_case(exchange, 160, seed=seed), layout) for seed in range(3)]
    with pytest.warns(RuntimeWarning, match="arena is full.*max_arena_bytes") as caught:
        kept = [(trip, trip.dispatch()) for trip in trips * 8]
        trips[0].run()
    assert sum("arena is full" in str(warning.message) for warning in caught) == 1
    assert is_peer_visible(exchange, kept[0][1].x)
    assert not is_peer_visible(exchange, kept[-1][1].x)
    for trip, batch in kept:
        trip.check_batch(batch)
    full = arena_bytes(exchange)
    assert 0 < full <= limit

    del kept, batch
    for trip in trips * 2:
        assert is_peer_visible(exchange, trip.run().x)
    assert arena_bytes(exchange) == full


@on_ranks(2, 4, 8)
def test_ranks_with_and_without_an_arena_work_together(group):
    warnings.filterwarnings("ignore", "ep: the arena is full")
    has_arena = group.rank % 2 == 1
    exchange = make_exchange(group, max_arena_bytes=None if has_arena else 0, num_sms=2)
    for weighted in (True, False):
        check_both_layouts(exchange, make_case(exchange, 30, weighted=weighted), align=4)
    batch = Trip(exchange, make_case(exchange, 30)).dispatch()
    assert is_peer_visible(exchange, batch.x) == has_arena


@on_ranks(2)
def test_freed_blocks_are_reused(group):
    exchange = make_exchange(group, hidden=1024)
    trip = Trip(exchange, make_case(exchange, 50))
    sizes = []
    for _ in range(100):
        batch = trip.dispatch()
        result = trip.combine(batch, y=trip.visible_y(batch))
        sizes.append(arena_bytes(exchange))
    trip.check_result(result)
    assert sizes[-1] == sizes[10]


@on_ranks(2)
def test_a_view_keeps_its_block(group):
    exchange = make_exchange(group)
    first, second = (Trip(exchange, make_case(exchange, seed=seed)) for seed in (0, 1))
    view = first.dispatch().x[1:, 3:]
    for _ in range(5):
        second.run()
    assert_same(view, first.arrival.x[1:, 3:])


@on_ranks(2)
def test_y_may_be_any_slice_of_the_arena(group):
    exchange = make_exchange(group)
    large = Trip(exchange, make_case(exchange, 100)).dispatch()
    for layout in LAYOUTS:
        trip = Trip(exchange, make_case(exchange), layout)
        batch = trip.dispatch()
        for start in (3 * 64, 8, 1):
            y = large.x.view(-1)[start : start + trip.y.numel()].view_as(trip.y).copy_(trip.y)
            trip.check_result(trip.combine(batch, y=y))


def fill_scratch_with_nan(exchange):
    """All bits set is a NaN in every float type."""
    scratch, device = exchange._communicator.scratch.reserved[0], exchange.group.device
    if device.type == "cpu":
        ctypes.memset(scratch.pointer, 0xFF, scratch.size)
        return
    interface = {
        "shape": (scratch.size,),
        "typestr": "|u1",
        "data": (scratch.pointer, False),
        "version": 2,
    }
    holder = types.SimpleNamespace(__cuda_array_interface__=interface)
    memory = torch.as_tensor(holder, device=device)
    assert memory.data_ptr() == scratch.pointer
    memory.fill_(0xFF)


@pytest.mark.parametrize("max_arena_bytes", [None, 0])
@on_ranks(2, 4)
def test_memory_full_of_nan(group, max_arena_bytes):
    warnings.filterwarnings("ignore", "ep: the arena is full")
    exchange = make_exchange(group, max_tokens=100, max_arena_bytes=max_arena_bytes)
    poison = make_case(exchange, 100, skip=0)
    for tensor in (*poison.x, *poison.weights):
        tensor.fill_(torch.nan)
    for layout, align in (("expert", 8), ("rank", 1)):
        for weighted in (True, False):
            with job.noting(f"weighted={weighted}"):
                Trip(exchange, poison).dispatch()  # leaves NaN in the blocks that it frees
                case = make_case(exchange, skip=0.4, weighted=weighted)
                trip = Trip(exchange, case, layout, align)
                fill_scratch_with_nan(exchange)
                batch = trip.dispatch()
                trip.check_batch(batch)
                for y in (trip.y, trip.visible_y(batch)):
                    fill_scratch_with_nan(exchange)
                    trip.check_result(trip.combine(batch, y=y))
                del batch, y


@on_ranks(2)
def test_a_result_that_finds_no_memory(group):
    exchange = make_exchange(group)
    trip = Trip(exchange, make_case(exchange, 40))
    most_rows = len(trip.run().x)
    arena = exchange._communicator.arena
    allocate = arena._allocate

    def short_of_memory(shape, *rest):
        if group.rank == 1 and shape[0] > most_rows:
            raise MemoryError
        return allocate(shape, *rest)

    arena._allocate = short_of_memory
    trip.check_batch(trip.dispatch())
    with pytest.raises(ep.Error, match=r"on rank 1: out of memory.* [\d,]+ more bytes"):
        Trip(exchange, make_case(exchange, 200)).dispatch()
    trip.run()
