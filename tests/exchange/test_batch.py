"""Batches as values, and their place in autograd."""

import pytest
import torch
from support.pool import on_ranks
from support.trips import LAYOUTS, Trip, make_case, make_exchange
from torch.utils import _pytree as pytree

import ep


@on_ranks(2)
def test_a_batch_is_a_pytree_of_tensors(group):
    exchange = make_exchange(group)
    for layout in LAYOUTS:
        for weighted in (True, False):
            trip = Trip(exchange, make_case(exchange, weighted=weighted), layout)
            batch = trip.dispatch()
            leaves = {
                pytree.keystr(path): leaf for path, leaf in pytree.tree_leaves_with_path(batch)
            }
            assert all(isinstance(leaf, torch.Tensor) for leaf in leaves.values())
            assert leaves[".x"] is batch.x
            assert (".weights" in leaves) == weighted

            # As when activations are offloaded and brought back.
            stored = pytree.tree_map(lambda leaf: leaf.to("cpu", copy=True), batch)
            for leaf in leaves.values():
                leaf.zero_()
            copy = pytree.tree_map(lambda leaf: leaf.to(group.device), stored)
            assert isinstance(copy, ep.Batch)
            assert isinstance(copy.route, ep.Route)
            trip.check_batch(copy)
            trip.check_result(trip.combine(copy))


@on_ranks(1)
def test_a_batch_cannot_be_unpacked_by_position(group):
    exchange = make_exchange(group)
    with pytest.raises(TypeError):
        _x, *_rest = Trip(exchange, make_case(exchange)).dispatch()
