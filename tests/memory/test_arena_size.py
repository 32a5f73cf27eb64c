"""The arena follows what is alive, shares it with torch, and grows without waiting."""

import random
import warnings

import pytest
import torch
from support import job
from support.environment import NODES, ON_GPU, gpu_only
from support.pool import on_ranks
from support.resources import shared_bytes
from support.trips import Trip, is_peer_visible, make_case, make_exchange

import ep
from ep.testing.timing import capture

MIB = 1 << 20
HIDDEN = 16384 if ON_GPU else 2048
LAYERS = 8
TOKENS = {
    "growing": [int(64 * 1.1**step) for step in range(23)],
    "random": random.Random(0).choices(range(64, 512), k=20),
}


def arena_bytes(exchange):
    return exchange._communicator.table.result_bytes


def inputs(exchange, tokens):
    """Each token has rows on every rank, and each rank gets `top_k` rows for each of its own."""
    device, step = exchange.group.device, exchange.num_experts // exchange.top_k
    x = torch.rand(tokens, 1, device=device).to(exchange.dtype).repeat(1, exchange.hidden)
    return x, torch.arange(0, exchange.num_experts, step, device=device).repeat(tokens, 1)


def round_trips(exchange, tokens, layers):
    """Keeps every layer's rows, as training does. Gives the most bytes that were alive."""
    x, ids = inputs(exchange, tokens)
    batches = [exchange.dispatch(x, ids) for _ in range(layers)]
    for batch in batches:
        y = exchange.empty(batch.route).copy_(batch.x)
        assert torch.equal(exchange.combine(y, batch.route, weights=None), 4 * x)
        del y
    return (layers + 1) * batches[0].x.nbytes


@pytest.mark.parametrize("max_tokens", [None, 4])
@on_ranks(1, 4)
def test_trim_gives_back_all_that_is_idle(group, max_tokens):
    exchange = make_exchange(group, num_experts=8, top_k=4, hidden=HIDDEN, max_tokens=max_tokens)
    communicator = exchange._communicator
    exchange.trim()
    at_first, scratch = shared_bytes(), communicator.scratch_bytes
    for _ in range(2):
        most = round_trips(exchange, 300, 2) if max_tokens is None else round_trips(exchange, 4, 2)
        assert max_tokens or (arena_bytes(exchange) >= most and communicator.scratch_bytes > 0)
        exchange.trim()
        assert (arena_bytes(exchange), communicator.scratch_bytes) == (0, scratch)
        assert shared_bytes() <= at_first + 2 * MIB * ON_GPU  # the peers' segments too


@on_ranks(2)
def test_trim_keeps_results_routes_and_graphs(group):
    exchange = make_exchange(group, num_experts=8, top_k=4, hidden=HIDDEN, max_tokens=64)
    x, ids = inputs(exchange, 64)

    def static_trip():
        batch = exchange.dispatch(x, ids, static=True)
        return exchange.combine(batch.x, batch.route, weights=None)

    replay, batch = capture(group.device, static_trip), exchange.dispatch(x, ids)
    round_trips(exchange, 64, LAYERS)
    before = arena_bytes(exchange)
    exchange.trim()
    assert batch.x.nbytes <= arena_bytes(exchange) < before
    assert torch.equal(exchange.combine(batch.x, batch.route, weights=None), 4 * x)
    assert torch.equal(replay(), 4 * x)


@pytest.mark.ends_a_rank
@on_ranks(2)
def test_trim_names_a_dead_peer(group):
    exchange = make_exchange(group)
    job.barrier()
    if group.rank == 1:
        job.die()
    with pytest.raises(ep.PeerError) as caught:
        exchange.trim()
    assert list(caught.value.ranks) == [1]


@pytest.mark.parametrize("sizes", TOKENS)
@on_ranks(2)
@torch.no_grad()
def test_the_arena_keeps_to_what_was_alive(group, sizes):
    exchange = make_exchange(group, hidden=HIDDEN)
    before, most_alive = shared_bytes(), 0
    for tokens in TOKENS[sizes]:
        most_alive = max(most_alive, round_trips(exchange, tokens, LAYERS))
        held = arena_bytes(exchange)
        assert held <= max(1.5 * most_alive, 32 * MIB)
    # On the CPU this counts the peer's segments too, which must have been let go of as well.
    mapped_ranks = 1 if ON_GPU or NODES else 2
    scratch = exchange._communicator.scratch_bytes
    assert shared_bytes() - before <= mapped_ranks * (1.5 * most_alive + scratch)


@gpu_only
@on_ranks(2)
@torch.no_grad()
def test_the_device_gets_old_segments_back(group):
    def free_bytes():
        shared_bytes()
        job.barrier()
        return min(job.gather(torch.cuda.mem_get_info()[0]))

    exchange = make_exchange(group, hidden=HIDDEN)
    round_trips(exchange, 1, 1)
    before = free_bytes()
    most_alive = max(round_trips(exchange, tokens, LAYERS) for tokens in TOKENS["growing"])
    assert before - free_bytes() <= 2 * (1.5 * most_alive + exchange._communicator.scratch_bytes)


@on_ranks(2)
@torch.no_grad()
def test_a_later_phase_gives_back_what_it_does_not_need(group):
    exchange = make_exchange(group, hidden=HIDDEN)
    most_alive = round_trips(exchange, 512, LAYERS)
    assert arena_bytes(exchange) >= most_alive
    route = exchange.dispatch(*inputs(exchange, 64)).route
    for _ in range(2100):
        exchange.empty(route)
    assert arena_bytes(exchange) <= 32 * MIB
    round_trips(exchange, 512, 2)


@on_ranks(2)
@torch.no_grad()
def test_segment_numbers_are_used_again(group):
    exchange = make_exchange(group)
    trip, table = Trip(exchange, make_case(exchange)), exchange._communicator.table
    addresses = set()
    for _ in range(12):
        trip.run()
        addresses.update(address for _, _, address in table.spans)
        exchange._communicator.arena.trim()
        assert arena_bytes(exchange) == 0
    assert 1 <= len(addresses) <= 4


@on_ranks(1)
@torch.no_grad()
def test_gaps_that_keep_results_out_of_the_arena_are_reported(group):
    exchange = make_exchange(group, hidden=HIDDEN)
    small = exchange.dispatch(*inputs(exchange, 96)).route
    many = [exchange.empty(small) for _ in range(96)]
    kept, most_alive = many[::2], sum(y.nbytes for y in many)
    del many
    large = exchange.dispatch(*inputs(exchange, 384)).route
    with pytest.warns(RuntimeWarning, match="gaps in the arena"):
        for _ in range(100):
            kept[48:] = ()
            kept += [exchange.empty(large) for _ in range(12)]
    assert not is_peer_visible(exchange, kept[-1])
    assert arena_bytes(exchange) <= 1.5 * most_alive


def short_of_memory(exchange):
    def allocate(shape, *rest):
        raise MemoryError

    exchange._communicator.arena._allocate = allocate


@pytest.mark.parametrize("static", [False, True], ids=["planned", "static"])
@pytest.mark.parametrize("next_call", ["combine", "dispatch"])
@on_ranks(3)
def test_empty_without_memory_raises_on_all_ranks(group, next_call, static):
    exchange = make_exchange(group, max_tokens=9)
    trip = Trip(exchange, make_case(exchange), static=static)
    batch = trip.run()
    if group.rank == 1:
        short_of_memory(exchange)
    with pytest.raises(ep.Error, match="out of memory") as caught:
        y = trip.visible_y(batch)
        trip.combine(batch, y=y) if next_call == "combine" else trip.dispatch()
        exchange.check()
    assert not isinstance(caught.value, ep.PeerError)
    assert "on rank 1" in str(caught.value) or (static and group.rank == 1)
    vars(exchange._communicator.arena).pop("_allocate", None)
    trip.run()
    exchange.check()


@gpu_only
@on_ranks(2)
@torch.no_grad()
def test_torch_gets_the_arena_before_it_runs_out(group):
    exchange = make_exchange(group, hidden=HIDDEN)
    most_alive = round_trips(exchange, 1024, LAYERS)
    total = torch.cuda.get_device_properties().total_memory
    job.cleanup.callback(torch.cuda.set_per_process_memory_fraction, 1.0)
    torch.cuda.set_per_process_memory_fraction((shared_bytes() + 16 * MIB) / total)
    pieces = [torch.full((32 * MIB,), 7, dtype=torch.uint8, device=group.device)]
    while sum(piece.nbytes for piece in pieces) < 0.9 * most_alive:
        pieces.append(pieces[0].clone())
    torch.cuda.set_per_process_memory_fraction(1.0)
    round_trips(exchange, 1200, LAYERS)
    assert all(piece.eq(7).all() for piece in pieces)


@gpu_only
@pytest.mark.parametrize("busy", ["default stream", "side stream"])
@on_ranks(2)
@torch.no_grad()
def test_growth_waits_for_no_other_stream(group, busy):
    exchange = make_exchange(group, hidden=HIDDEN, num_sms=8)
    streams = [torch.cuda.default_stream(), torch.cuda.Stream()]
    other, own = streams if busy == "default stream" else streams[::-1]
    with torch.cuda.stream(own):
        round_trips(exchange, 64, 2)  # loading a kernel waits for the device
    scratch = exchange._communicator.scratch_bytes
    torch.cuda.synchronize()
    job.barrier()
    with torch.cuda.stream(other):
        torch.cuda._sleep(4_000_000_000)
    with torch.cuda.stream(own):
        most_alive = max(round_trips(exchange, tokens, 2) for tokens in (128, 256, 512))
    assert not other.query()
    assert most_alive <= arena_bytes(exchange) <= 1.5 * most_alive
    assert exchange._communicator.scratch_bytes > scratch


@gpu_only
@on_ranks(2)
@torch.no_grad()
def test_results_that_other_streams_hold_back_count_as_alive(group):
    exchange = make_exchange(group, hidden=HIDDEN)
    x, ids = inputs(exchange, 256)
    reader, sizes = torch.cuda.Stream(), []
    for _ in range(30):
        rows = exchange.dispatch(x, ids).x
        assert is_peer_visible(exchange, rows)
        reader.synchronize()
        with torch.cuda.stream(reader):
            torch.cuda._sleep(20_000_000)
        rows.record_stream(reader)
        sizes.append((arena_bytes(exchange), rows.nbytes))
        del rows
    assert len(set(sizes[5:])) == 1
    assert sizes[-1][0] <= 1.5 * 3 * sizes[-1][1]


@gpu_only
@on_ranks(1)
@torch.no_grad()
def test_a_storage_that_was_resized_to_nothing_is_not_alive(group):
    exchange = make_exchange(group, hidden=HIDDEN)
    x, ids = inputs(exchange, 256)
    offloaded = []
    for _ in range(10):
        offloaded.append(exchange.dispatch(x, ids).x)
        offloaded[-1].untyped_storage().resize_(0)
    assert arena_bytes(exchange) <= 1.5 * 4 * x.nbytes


@gpu_only
@on_ranks(1)
@torch.no_grad()
def test_growth_inside_a_memory_pool_of_the_program(group):
    """torch aborts a process that destroys a pool there."""
    warnings.filterwarnings("ignore", "ep: the arena is full")
    exchange, pool = make_exchange(group, hidden=HIDDEN), torch.cuda.MemPool()
    round_trips(exchange, 64, 2)
    with torch.cuda.use_mem_pool(pool):
        for tokens in (128, 256, 512):
            round_trips(exchange, tokens, 2)
    most_alive = round_trips(exchange, 1024, 2)
    assert arena_bytes(exchange) <= 1.5 * most_alive
