"""Static calls give the bits of planned ones, on large shapes and in long mixed runs."""

import dataclasses
import random
import time
import warnings

import pytest
import torch
from support import job, reference
from support.chains import ALL_LAYOUTS
from support.pool import on_ranks
from support.trips import Trip, assert_same, is_peer_visible, make_case, make_exchange, tracked

_IN_PLACE_BYTES = 4 << 20  # from here on, a static combine reads a peer-visible y where it lies
_UNMAPPED = "ep: peers have yet to map"


def compare(group, tokens, layouts=("expert", "rank"), align=1, **settings):
    exchange = make_exchange(group, max_tokens=tokens, **settings)
    case = make_case(exchange, [max(tokens - rank, 0) for rank in range(group.size)])
    for layout in layouts:
        trip = Trip(exchange, case, layout, 1 if layout == "rank" else align, static=True)
        batch, planned = trip.dispatch(), trip.dispatch(static=False)
        trip.check_batch(batch)
        trip.check_result(trip.combine(batch))
        used = tuple(slice(size) for size in planned.x.shape)
        y_weights = trip.y_weights[used[:-1]]
        trip.check_result(trip.combine(planned, y=trip.y[used], weights=y_weights), "a planned sum")
    trip.check_gradients()
    exchange.check()


@pytest.mark.parametrize("hidden", [2048, 7168])
@on_ranks(2, 4, 8)
def test_shapes_with_kernels_of_their_own(group, hidden):
    compare(group, 5, hidden=hidden)


_SHAPES = {
    "H 2880": {"tokens": 9, "hidden": 2880, "dtype": torch.float16},
    "H 7": {"tokens": 40, "hidden": 7, "layouts": ALL_LAYOUTS, "align": 8},
    "L 150": {"tokens": 40, "hidden": 8, "num_experts": 450, "layouts": ("padded", "expert")},
    "K 33": {"tokens": 11, "top_k": 33, "num_experts": 70, "layouts": ("rank", "expert")},
    "K 33, exact": {"tokens": 11, "top_k": 33, "exact": True, "layouts": ("expert",)},
    "T 301": {"tokens": 301, "hidden": 24, "layouts": ALL_LAYOUTS, "align": 16},
    "T 301, one SM": {"tokens": 301, "hidden": 24, "dtype": torch.float32, "num_sms": 1},
}


@pytest.mark.parametrize("shape", _SHAPES)
@on_ranks(3)
def test_other_shapes(group, shape):
    compare(group, **_SHAPES[shape])


def make_large_exchange(group, hidden, **settings):
    tokens = -(-_IN_PLACE_BYTES // (group.size * hidden * 2))
    return make_exchange(group, hidden=hidden, max_tokens=tokens, **settings)


@pytest.mark.parametrize(
    ("layout", "exact"), [("expert", False), ("rank", False), ("padded", False), ("expert", True)]
)
@on_ranks(2, 4)
def test_a_large_combine_reads_y_in_place(group, layout, exact):
    exchange = make_large_exchange(group, 7168, num_experts=2 * group.size, top_k=3, exact=exact)
    case = make_case(exchange, [30, 11, 0, 4][: group.size])
    trip = Trip(exchange, case, layout, static=True, capacity=50 if layout == "padded" else 90)
    batch = trip.dispatch()
    y = trip.visible_y(batch)
    assert is_peer_visible(exchange, y)
    with pytest.warns(RuntimeWarning, match=_UNMAPPED):
        trip.check_result(trip.combine(batch, y=y))

    trip.dispatch(static=False)
    warnings.filterwarnings("error", _UNMAPPED)
    for in_place in (range(group.size), [0], range(1, group.size), []):
        with job.noting(f"in place on {list(in_place)}"):
            result = trip.combine(batch, y=y.copy_(trip.y) if group.rank in in_place else trip.y)
            y.detach().fill_(torch.nan)  # no peer may still be reading it
            trip.check_result(result)


@pytest.mark.parametrize("large", [False, True], ids=["small", "large"])
@on_ranks(2, 5)
def test_mixed_rounds_with_no_barrier(group, large):
    warnings.filterwarnings("ignore", _UNMAPPED)
    exchange = make_large_exchange(group, 256) if large else make_exchange(group, max_tokens=12)
    shared_dice, own_dice = random.Random(0), random.Random(1 + group.rank)
    trips = []
    for seed in range(12):
        case = make_case(
            exchange, [shared_dice.randrange(13) for _ in range(group.size)], seed=seed
        )
        layout, static = ALL_LAYOUTS[seed % 3], seed % 4 > 0
        capacity = 32 if layout == "padded" else 128
        trips.append(Trip(exchange, case, layout, static=static, capacity=capacity))

    def jitter():
        if own_dice.random() < 0.1:
            time.sleep(own_dice.random() / 1000)

    seen = []
    for _ in range(200):
        trip, training = shared_dice.choice(trips), shared_dice.random() < 0.4
        x = tracked(trip.x)
        with torch.set_grad_enabled(training):
            jitter()
            batch = trip.dispatch(x=x)
            jitter()
            y = trip.visible_y(batch) if own_dice.random() < 0.5 else trip.y.clone()
            result = trip.combine(batch, y=y.requires_grad_(training))
        if training:
            jitter()
            torch.autograd.backward([result, batch.x], [trip.x, trip.y])
        seen.append((trip, batch.x.detach().clone(), result.detach(), x.grad, y.grad))

    x_grads = {
        trip: reference.combine(
            dataclasses.replace(trip.case, weights=None, bias=None), group.rank, trip.layout
        )
        for trip in trips
    }
    for number, (trip, rows, result, x_grad, y_grad) in enumerate(seen):
        with job.noting(f"round {number}"):
            trip.check_rows(rows, trip.arrival.x, "batch.x")
            trip.check_result(result)
            if x_grad is not None:
                assert_same(x_grad, x_grads[trip], "x.grad")
                scaled = trip.arrival.x.float() * trip.arrival.y_weights[..., None] + 0.0
                trip.check_rows(y_grad, scaled.to(exchange.dtype), "y.grad")
    exchange.check()
