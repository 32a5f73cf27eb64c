"""Idle ranks, skew, and skipped or repeated ids."""

import torch
from support import job, reference
from support.pool import on_ranks
from support.trips import (
    DTYPES,
    LAYOUTS,
    Trip,
    assert_same,
    check_both_layouts,
    make_case,
    make_exchange,
)


def scale_by_expert(exchange, x, ids, weights, layout):
    """A layer as a caller would write it, in which expert e computes (e + 1) * x."""
    device = exchange.group.device
    batch = exchange.dispatch(x.to(device), ids.to(device), weights.to(device), layout=layout)
    gains = torch.tensor(exchange.local_experts, device=device) + 1
    if layout == "expert":
        y = batch.x * gains.repeat_interleave(batch.counts)[:, None]
        return exchange.combine(y, batch.route, weights=batch.weights)
    y = batch.x * (gains[batch.topk_idx] * batch.weights).sum(1, keepdim=True)
    return exchange.combine(y.to(x.dtype), batch.route, weights=None)


@on_ranks(1, 2, 4, 8)
def test_small_integers_give_the_plain_sum(group):
    exchange = make_exchange(group, dtype=torch.float32)
    torch.manual_seed(group.rank)
    x = torch.randint(1, 9, (50, 64)).float()
    ids = torch.randint(-1, 16, (50, 4))
    weights = 2.0 ** torch.randint(-2, 2, (50, 4))
    expected = x * ((ids + 1) * weights).sum(1, keepdim=True)
    for layout in LAYOUTS:
        assert_same(scale_by_expert(exchange, x, ids, weights, layout), expected)


@on_ranks(2, 4)
def test_repeated_and_skipped_slots(group):
    ids = torch.tensor([[3, 3], [-1, -1], [2, -1], [-1, 0]])
    weights = torch.tensor([[0.25, 0.75], [1, 1], [0.5, torch.nan], [torch.inf, 2]])
    for dtype in DTYPES:
        exchange = make_exchange(group, num_experts=4, top_k=2, hidden=8, dtype=dtype)
        x = (torch.arange(32).view(4, 8) + group.rank).to(dtype)
        expected = x * torch.tensor([[4], [0], [1.5], [2]], dtype=dtype)
        for layout in LAYOUTS:
            assert_same(scale_by_expert(exchange, x, ids, weights, layout), expected)


@on_ranks(2, 4, 8)
def test_idle_ranks_still_serve_their_experts(group):
    exchange = make_exchange(group)
    idle = [[]] * (group.size - 1)
    check_both_layouts(exchange, make_case(exchange, ids=[[15, 0, 9, 5], *idle]))
    check_both_layouts(exchange, make_case(exchange, 0), align=4)
    check_both_layouts(exchange, make_case(exchange, ids=[*idle, [0, 1, 2, 3]]))


@on_ranks(4)
def test_a_first_call_with_nothing_to_send(group):
    exchange = make_exchange(group)
    check_both_layouts(exchange, make_case(exchange, 0))
    check_both_layouts(exchange, make_case(exchange, skip=1))
    check_both_layouts(exchange, make_case(exchange))


@on_ranks(4, 8)
def test_token_counts_differ_by_rank_and_call(group):
    exchange = make_exchange(group, num_sms=3, max_tokens=4)
    for tokens in ([5, 6, 1, 300], [900, 2, 0, 7], [5, 6, 1, 300]):
        with job.noting(tokens):
            check_both_layouts(exchange, make_case(exchange, tokens * (group.size // 4)))


@on_ranks(2, 4, 8)
def test_skew_that_moves_while_the_token_count_stays(group):
    """Buffers are sized from the previous call, so each step here makes that guess wrong."""
    exchange = make_exchange(group, num_experts=2 * group.size)
    for layout in LAYOUTS:
        for seed, target in enumerate([None, 0, group.size - 1, None, 0]):
            case = make_case(exchange, 70, seed=seed)
            if target is not None:
                case.ids = [ids % 2 + 2 * target for ids in case.ids]
            Trip(exchange, case, layout).run()


@on_ranks(2, 4, 8)
def test_half_of_the_pairs_exchange_nothing(group):
    exchange = make_exchange(group, num_experts=2 * group.size)
    case = make_case(exchange, 20)
    for rank, ids in enumerate(case.ids):
        ids[reference.homes(case, ids) % 2 == rank % 2] = -1
    check_both_layouts(exchange, case)


@on_ranks(2, 8)
def test_a_nan_token_spoils_no_other(group):
    exchange = make_exchange(group)
    case = make_case(exchange)
    case.x[1][4] = case.weights[1][4] = torch.nan
    case.ids[1][4] = 0
    for layout in LAYOUTS:
        trip = Trip(exchange, case, layout)
        spoiled = trip.combine(trip.run()).isnan().any(1).nonzero().flatten().tolist()
        assert spoiled == ([4] if group.rank == 1 else [])


@on_ranks(1, 2, 4, 8)
def test_one_row_crosses_for_each_token_and_other_rank(group):
    exchange = make_exchange(group, top_k=8, num_sms=2)
    dispatched = combined = 0
    # Across nodes, ranks also move each other's rows, so only the sums are known.
    across_nodes = max(group._nodes) > 0
    sources = range(group.size) if across_nodes else [group.rank]

    def traffic():
        own = exchange.traffic()
        return tuple(map(sum, zip(*job.gather(own), strict=True))) if across_nodes else own

    assert traffic() == (0, 0)
    # Growing sizes make dispatch launch again, which must not send twice.
    for seed, tokens in enumerate((5, 5, 300, 0)):
        case = make_case(exchange, tokens, seed=seed)
        crossings = sum(sum(reference.crossings(case, rank)) for rank in sources)
        for layout in LAYOUTS:
            trip = Trip(exchange, case, layout)
            batch = trip.dispatch()
            dispatched += crossings
            assert traffic() == (dispatched, combined)
            for y in (trip.y, trip.visible_y(batch)):
                trip.combine(batch, y=y)
                combined += crossings
                assert traffic() == (dispatched, combined)
    counted = exchange.traffic()
    assert (counted.dispatched, counted.combined) == counted
