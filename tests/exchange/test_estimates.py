"""While sizes are steady, a transfer is launched before the host has the counts."""

import pytest
import torch
from support.environment import one_node
from support.pool import on_ranks
from support.trips import Trip, make_case, make_exchange

import ep

pytestmark = one_node
TOKENS = 200


def has_slack(tensor):
    return tensor.untyped_storage().nbytes() > tensor.nbytes


def skewed(exchange, experts):
    return make_case(exchange, ids=[[experts] * TOKENS] * exchange.group.size)


def settle(exchange, layout="expert"):
    for seed in range(3):
        batch = Trip(exchange, make_case(exchange, TOKENS, seed=seed), layout).run()
    return batch


@pytest.mark.parametrize("layout", ["expert", "rank", "padded"])
@on_ranks(1, 3)
@torch.no_grad()
def test_results_have_their_own_sizes(group, layout):
    exchange = make_exchange(group)
    assert not has_slack(Trip(exchange, make_case(exchange, TOKENS), layout).run().route.arrivals)
    assert has_slack(settle(exchange, layout).route.arrivals)
    for seed, scale_layout in enumerate(("row", "column", "ue8m0") * 2):
        trip = Trip(exchange, make_case(exchange, TOKENS, seed=seed), layout)
        trip.check_fp8(ep.FP8(block=16, scale_layout=scale_layout))


@on_ranks(2, 4)
@torch.no_grad()
def test_only_the_ranks_whose_estimate_fails_launch_again(group):
    exchange = make_exchange(group, num_experts=4 * group.size)
    for experts in ([0, 1, 2, 3], [0, 0, 0, -1], [-1] * 4):
        settle(exchange)
        assert not has_slack(Trip(exchange, skewed(exchange, experts)).run().route.arrivals)
    for _ in range(3):
        Trip(exchange, skewed(exchange, [0, 4, -1, -1])).run()
    batch = Trip(exchange, skewed(exchange, [0, 4, 5, 6])).run()
    assert has_slack(batch.route.arrivals) == (group.rank != 1)


@on_ranks(2)
@torch.no_grad()
def test_a_peers_error_or_new_memory_meets_a_transfer_that_is_under_way(group):
    exchange = make_exchange(group, hidden=2048)
    settle(exchange)
    trip = Trip(exchange, make_case(exchange, TOKENS))
    with pytest.raises(ep.InputError, match="rank 1"):
        trip.dispatch(topk_idx=trip.ids + 99 * group.rank)
    with pytest.raises(ep.InputError, match="rank 1: capacity is 600"):
        trip.dispatch(capacity=(None, 600)[group.rank])
    kept, before = [], exchange._communicator.table.result_bytes
    for _ in range(12):
        trip.check_batch(batch := trip.dispatch())
        kept += [batch] * group.rank
    assert group.rank == 0 or exchange._communicator.table.result_bytes > before
