"""Side streams and busy streams."""

import pytest
import torch
from support.environment import gpu_only
from support.pool import on_ranks
from support.trips import LAYOUTS, Trip, assert_same, make_case, make_exchange

import ep

pytestmark = gpu_only


def keep_busy(milliseconds):
    torch.cuda._sleep(milliseconds * 1_500_000)


def arriving_late(tensor):
    """A copy that holds NaN until the current stream has got through other work."""
    copy = torch.full_like(tensor, torch.nan)
    keep_busy(5)
    return copy.copy_(tensor)


@on_ranks(2, 4)
def test_calls_wait_for_their_own_stream(group):
    exchange = make_exchange(group)
    trips = [
        Trip(exchange, make_case(exchange, 40, seed=seed), LAYOUTS[seed % 2]) for seed in range(6)
    ]
    streams = [torch.cuda.current_stream(), torch.cuda.Stream(), torch.cuda.Stream()]
    torch.cuda.synchronize()
    seen = []
    for number, trip in enumerate(trips):
        with torch.cuda.stream(streams[(number + group.rank) % 3]):
            batch = trip.dispatch(x=arriving_late(trip.x))
            seen.append((batch, batch.x.clone(), trip.combine(batch, y=arriving_late(trip.y))))
    torch.cuda.synchronize()
    for trip, (batch, rows, result) in zip(trips, seen, strict=True):
        trip.check_batch(batch)
        assert_same(rows, trip.arrival.x, "rows read right after dispatch")
        trip.check_result(result)


@on_ranks(2, 8)
def test_calls_run_in_order_across_streams(group):
    """The streams do not wait for each other, yet all calls share the scratch memory."""
    exchange = make_exchange(group, hidden=512)
    trips = [Trip(exchange, make_case(exchange, 64, seed=seed)) for seed in range(4)]
    batches = [trip.dispatch() for trip in trips]
    streams = [torch.cuda.Stream(), torch.cuda.Stream()]
    torch.cuda.synchronize()
    results = []
    for number in range(20):
        with torch.cuda.stream(streams[number % 2]):
            results.append(trips[number % 4].combine(batches[number % 4]))
    torch.cuda.synchronize()
    for number, result in enumerate(results):
        trips[number % 4].check_result(result)


@on_ranks(4)
def test_beside_a_busy_compute_stream(group):
    exchange = make_exchange(group, num_sms=4)
    trips = [Trip(exchange, make_case(exchange, 40), layout) for layout in LAYOUTS]
    work = torch.zeros(1 << 25, device=group.device)
    compute = torch.cuda.Stream()
    torch.cuda.synchronize()
    for trip in trips * 3:
        with torch.cuda.stream(compute):
            for _ in range(20):
                work += 1
        trip.run()
    torch.cuda.synchronize()
    assert work.eq(120).all()


@on_ranks(2)
def test_record_stream_keeps_a_result_for_its_reader(group):
    exchange = make_exchange(group)
    reader = torch.cuda.Stream()
    for layout in LAYOUTS:
        first, second = (Trip(exchange, make_case(exchange, seed=s), layout) for s in (0, 1))
        first.run()  # growing the arena could wait for the reader, and hide a fault
        rows = first.dispatch().x
        reader.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(reader):
            copy = torch.empty_like(rows)
            keep_busy(100)
            copy.copy_(rows)
        rows.record_stream(reader)
        del rows
        later = [second.dispatch() for _ in range(4)]
        torch.cuda.synchronize()
        assert_same(copy, first.arrival.x, "rows read on another stream")
        for batch in later:
            second.check_batch(batch)


@on_ranks(2)
def test_a_graph_cannot_capture_a_call_that_waits(group):
    exchange = make_exchange(group)
    trip = Trip(exchange, make_case(exchange))
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        trip.x.clone()  # torch warns of an empty graph
        with pytest.raises(ep.InputError, match="cannot capture"):
            trip.dispatch()
    trip.run()
