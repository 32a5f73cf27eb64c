"""Calls that a scratch of two batches of one node cannot hold, and that go in chunks."""

import warnings

import pytest
import torch
from support import job, topology
from support.capture import capture, load
from support.chains import ALL_LAYOUTS
from support.pool import on_ranks
from support.trips import DTYPES, Trip, assert_same, make_case, make_exchange

import ep

TOKENS = 48
several_nodes = pytest.mark.parametrize("nodes", ["8x1", "4x2", "0,1,1,2,3,3,4,4"])


def tight_exchange(group, nodes, **settings):
    warnings.filterwarnings("ignore", "ep: a rank's .* bytes of scratch")
    group = topology.regroup(group, nodes)
    defaults = {"max_tokens": TOKENS, "scratch_allowance": 0, "num_experts": 4 * group.size}
    return make_exchange(group, **defaults | settings)


def crowding(exchange, seed=0):
    """Nearly every slot names an expert of rank 0, and of four or more ranks one is idle."""
    generator = torch.Generator().manual_seed(seed)

    def draw(tokens):
        shape, experts = (tokens, exchange.top_k), exchange.num_experts
        anywhere = torch.randint(-1, experts, shape, generator=generator)
        first = torch.randint(exchange.placement.count(0), shape, generator=generator)
        return first.where(torch.rand(shape, generator=generator) < 0.8, anywhere)

    size = exchange.group.size
    ids = [draw(0 if rank == 1 and size > 3 else TOKENS - rank) for rank in range(size)]
    return make_case(exchange, ids=ids, seed=seed)


def chunks(exchange):
    exchange.check()
    return exchange._communicator.endpoint.chunks()


def run_all(exchange, case, layouts, statics=(False, True)):
    for layout in layouts:
        for static in statics:
            capacity = TOKENS * exchange.group.size * 2 if static and layout == "padded" else None
            align = 1 if layout == "rank" else 4
            trip = Trip(exchange, case, layout, align, static, capacity=capacity)
            trip.run()
            trip.check_gradients()


@several_nodes
@on_ranks(8)
def test_every_layout_and_its_gradients(group, nodes):
    exchange = tight_exchange(group, nodes, num_sms=1 + group.rank % 2)
    run_all(exchange, crowding(exchange), ALL_LAYOUTS)
    assert chunks(exchange) > 1


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("nodes", ["1x4", "2x2", "4x1"])
@on_ranks(4)
def test_exact_sums(group, nodes, dtype):
    exchange = tight_exchange(group, nodes, exact=True, top_k=6, hidden=200, dtype=dtype)
    run_all(exchange, crowding(exchange), ["expert", "padded"])
    assert chunks(exchange) > 1


@pytest.mark.parametrize("exact", [False, True])
@on_ranks(4)
def test_without_max_tokens_and_without_an_arena(group, exact):
    warnings.filterwarnings("ignore", "ep: the arena is full")
    exchange = tight_exchange(group, "4x1", max_tokens=None, max_arena_bytes=0, exact=exact)
    for seed in range(2):
        run_all(exchange, crowding(exchange, seed), ["expert", "padded"], statics=[False])
    assert chunks(exchange) > 1


@pytest.mark.parametrize("static", [False, True])
@on_ranks(4)
def test_fp8_rows(group, static):
    warnings.filterwarnings("ignore", "ep: the arena is full")
    exchange = tight_exchange(group, "4x1", hidden=72, max_arena_bytes=0)
    case = crowding(exchange)
    for layout in ALL_LAYOUTS:
        trip = Trip(exchange, case, layout, static=static)
        for scale_layout in ("column", "row", "ue8m0"):
            trip.check_fp8(ep.FP8(block=8, scale_layout=scale_layout))
    assert chunks(exchange) > 1


@pytest.mark.parametrize(("nodes", "exact"), [("4x1", False), ("4x1", True), ("1x4", True)])
@on_ranks(4)
def test_one_graph_serves_overflowing_routings_and_others(group, nodes, exact):
    exchange = tight_exchange(group, nodes, exact=exact, top_k=6)
    sizes = [len(ids) for ids in crowding(exchange).ids]
    held = Trip(exchange, make_case(exchange, sizes, skip=0.9), static=True)
    replay = capture(lambda: held.combine(held.dispatch()))
    for seed in range(6):
        case = crowding(exchange, seed) if seed % 2 else make_case(exchange, sizes, seed=seed)
        trip = Trip(exchange, case, static=True)
        load(held, trip)
        trip.check_result(replay())
    assert chunks(exchange) > 1


@on_ranks(8)
def test_a_token_still_crosses_once_to_each_node(group):
    exchange = tight_exchange(group, "4x2")
    case, nodes = crowding(exchange), torch.tensor(exchange.group._nodes)
    trip = Trip(exchange, case, static=True)
    trip.check_result(trip.combine(trip.dispatch()))
    expected = sum(
        len(set(nodes[case.placement[ids[ids >= 0]]].tolist()) - {int(nodes[rank])})
        for rank in range(group.size)
        for ids in case.ids[rank]
    )
    counted = job.gather(tuple(exchange.traffic("network")))
    assert [sum(way) for way in zip(*counted, strict=True)] == [expected, expected]
    assert chunks(exchange) > 1


@on_ranks(4)
def test_only_an_overflowing_call_warns_and_only_once(group):
    exchange = tight_exchange(group, "4x1")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        Trip(exchange, make_case(exchange, TOKENS, skip=0.8), static=True).run()
        assert chunks(exchange) == 0
        assert not caught
        for _ in range(2):
            Trip(exchange, crowding(exchange), static=True).run()
            exchange.check()
    assert len(caught) == 1
    assert "raise the exchange's scratch_allowance" in str(caught[0].message)


@on_ranks(4)
def test_an_allowance_avoids_the_chunks(group):
    exchange = tight_exchange(group, "4x1", scratch_allowance=1 << 30, exact=True)
    run_all(exchange, crowding(exchange), ["expert"])
    assert chunks(exchange) == 0


@pytest.mark.parametrize("max_tokens", [None, TOKENS])
@pytest.mark.parametrize(
    ("nodes", "exact"), [("1x4", False), ("1x4", True), ("2x2", True), ("4x1", False)]
)
@on_ranks(4)
def test_the_scratch_keeps_to_two_batches_of_one_node(group, nodes, exact, max_tokens):
    settings = {"exact": exact, "max_tokens": max_tokens, "top_k": 8, "hidden": 2048}
    exchange = tight_exchange(group, nodes, **settings)
    run_all(exchange, crowding(exchange), ["expert"], [False, True] if max_tokens else [False])
    batch = int(nodes[-1]) * TOKENS * (2048 * 2 + 8 * 12)  # rows, ids and weights
    page = 64 << 10 if group.device.type == "cpu" else 2 << 20
    assert exchange._communicator.scratch_bytes <= 2 * batch + 2 * page


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("sizes", [[2], [8], [8] * 2, [8] * 20, [1] * 20])
def test_memory_needed_keeps_to_two_batches_of_one_node(sizes, exact):
    def needed(tokens):
        shape = {"num_experts": 256, "hidden": 7168, "top_k": 8, "exact": exact}
        return ep.Exchange.memory_needed(sizes, max_tokens=tokens, **shape)

    batch = sizes[0] * 4096 * (7168 * 2 + 8 * 12)
    assert batch < needed(4096) - needed(0) <= 2.001 * batch


@on_ranks(4)
def test_a_refused_call_is_not_taken_for_an_overflow(group):
    exchange = tight_exchange(group, "4x1")
    trip = Trip(exchange, crowding(exchange), static=True)
    ids = trip.ids.clone()
    if group.rank == 2:
        ids[0, 0] = exchange.num_experts
    batch = trip.dispatch(topk_idx=ids)
    assert_same(batch.counts, torch.zeros_like(batch.counts))
    assert trip.combine(batch).isnan().all()
    with pytest.raises(ep.InputError, match="rank 2"):
        exchange.check()
    trip.run()
    assert chunks(exchange) > 1


@on_ranks(2)
def test_the_ranks_must_agree_on_the_allowance(group):
    with pytest.raises(ep.InputError, match="disagree on scratch_allowance"):
        make_exchange(group, scratch_allowance=group.rank)
    with pytest.raises(ep.InputError, match="scratch_allowance is -1"):
        make_exchange(group, scratch_allowance=-1)
