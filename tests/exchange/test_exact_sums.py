"""With exact=True, a token's result depends on that token alone."""

import pytest
import torch
from support import reference
from support.pool import on_ranks
from support.trips import Trip, assert_same, make_case, make_exchange

import ep

TOKENS, EXPERTS, TOP_K, HIDDEN = 40, 16, 6, 72


def sum_tokens(group, dtype, shares, placement=None, exact=True, **options):
    """The results of this rank's share of the same forty tokens."""
    settings = {"num_experts": EXPERTS, "top_k": TOP_K, "hidden": HIDDEN, "max_tokens": TOKENS}
    exchange = make_exchange(group, dtype=dtype, placement=placement, exact=exact, **settings)
    whole = make_case(exchange, [TOKENS])
    fields = (whole.x, whole.ids, whole.weights, whole.bias)
    parts = ([field[0][share] for share in shares] for field in fields)
    trip = Trip(exchange, reference.Case(whole.placement, *parts, exact), **options)
    return trip.combine(trip.dispatch()).detach().cpu()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_the_same_bits_for_any_ranks_placement_and_batch(pool, dtype):
    generator = torch.Generator().manual_seed(0)

    def run(ranks, tokens, **options):
        shares = tokens.tensor_split(ranks)
        return torch.cat(pool.run(ranks, sum_tokens, dtype, shares, **options))

    alone = run(1, torch.arange(TOKENS))
    for ranks in (2, 3, 8):
        scattered = torch.randint(ranks, (EXPERTS,), generator=generator).tolist()
        for count, options in [
            (TOKENS, {}),
            (TOKENS, {"placement": scattered, "static": True}),
            (7, {"placement": scattered, "layout": "padded"}),
        ]:
            tokens = torch.randperm(TOKENS, generator=generator)[:count]
            assert_same(run(ranks, tokens, **options), alone[tokens], f"{ranks} ranks, {options}")
    assert not torch.equal(run(3, torch.arange(TOKENS), exact=False), alone), "the data is too tame"


@on_ranks(2)
def test_rank_layout_is_refused(group):
    exchange = make_exchange(group, exact=True, max_tokens=9)
    trip = Trip(exchange, make_case(exchange))
    for static in (False, True):
        with pytest.raises(ep.InputError, match="layout is 'rank'; with exact=True"):
            trip.dispatch(layout="rank", static=static)
        trip.run()


@on_ranks(3)
def test_ranks_that_disagree(group):
    for field, usual, other in [
        ("exact", False, True),
        ("max_tokens", 8, 9),
        ("max_tokens", 8, None),
    ]:
        with pytest.raises(ep.InputError, match=f"disagree on {field}: .*{other} on rank 1"):
            make_exchange(group, **{field: other if group.rank == 1 else usual})
    exchange = make_exchange(group, exact=True)
    Trip(exchange, make_case(exchange)).run()
