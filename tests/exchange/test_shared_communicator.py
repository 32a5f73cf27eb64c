"""Layers that differ in placement, width or type, on one communicator."""

import pytest
import torch
from support.pool import on_ranks
from support.trips import Trip, make_case, make_exchange

import ep

CHANGES = [
    {"hidden": 200},
    {"hidden": 7, "dtype": torch.float32},
    {"top_k": 1, "exact": True},
    {"num_experts": 5, "placement": [1, 1, 0, 1, 1]},
    {"max_tokens": 40},
]


@on_ranks(2, 3)
def test_layers_take_turns(group):
    first = make_exchange(group, max_tokens=9)
    layers = [first, *(first._sibling(**change) for change in CHANGES)]
    assert all(each._communicator is first._communicator for each in layers)
    assert first._sibling(**CHANGES[0]) is layers[1]
    for static in (False, True, False):
        trips = [Trip(each, make_case(each, each.max_tokens), static=static) for each in layers]
        batches = [trip.dispatch() for trip in trips]
        for trip, batch in reversed(list(zip(trips, batches, strict=True))):
            trip.check_batch(batch)
            trip.check_result(trip.combine(batch))
    first.check()


@on_ranks(2)
def test_a_layer_with_too_many_experts_gets_its_own(group):
    first = make_exchange(group)
    with first._sibling(num_experts=60_000, placement=None) as large:
        assert large._communicator is not first._communicator
        Trip(large, make_case(large)).run()
    Trip(first, make_case(first)).run()


@on_ranks(2)
def test_ranks_that_disagree_on_a_layer(group):
    first = make_exchange(group)
    with pytest.raises(ep.InputError, match="hidden"):
        first._sibling(hidden=32 + group.rank)
    second = first._sibling(hidden=32)
    own = (first, second)[group.rank]
    with pytest.raises(ep.PeerError, match="layer shape 1"):
        Trip(own, make_case(own)).dispatch()


@on_ranks(2)
def test_a_route_belongs_to_its_layer(group):
    first = make_exchange(group)
    second, batch = first._sibling(top_k=2), Trip(first, make_case(first)).dispatch()
    with pytest.raises(ep.InputError, match="another exchange"):
        second.combine(batch.x, batch.route, weights=None)
