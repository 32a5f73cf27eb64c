"""Sizes, types and strides."""

import pytest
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


@on_ranks(1, 2, 3, 4, 5, 6, 7, 8)
def test_every_rank_count(group):
    exchange = make_exchange(group, num_experts=19, hidden=40)
    assert list(exchange.placement) == reference.default_placement(19, group.size)
    tokens = [3 + 11 * rank % 17 for rank in range(group.size)]
    for weighted in (True, False):
        for bias in (True, False):
            check_both_layouts(exchange, make_case(exchange, tokens, weighted=weighted, bias=bias))


@pytest.mark.parametrize("hidden", [7, 1024, 2880, 3584, 6144])
@on_ranks(4)
def test_hidden_sizes_need_no_padding(group, hidden):
    for dtype in DTYPES:
        with job.noting(dtype), make_exchange(group, hidden=hidden, dtype=dtype) as exchange:
            check_both_layouts(exchange, make_case(exchange), align=4)


@pytest.mark.parametrize(
    ("experts", "top_k"), [(896, 16), (512, 1), (512, 10), (512, 33), (8, 8), (3, 128)]
)
@on_ranks(2, 8)
def test_expert_and_slot_counts(group, experts, top_k):
    exchange = make_exchange(group, num_experts=experts, top_k=top_k, hidden=24)
    check_both_layouts(exchange, make_case(exchange, 37))


@on_ranks(4)
def test_every_token_names_every_expert(group):
    exchange = make_exchange(group, num_experts=8, top_k=8)
    ids = [[torch.arange(8).roll(t + rank).tolist() for t in range(11)] for rank in range(4)]
    check_both_layouts(exchange, make_case(exchange, ids=ids))


@on_ranks(2)
def test_the_most_experts(group):
    exchange = make_exchange(group, num_experts=1 << 16, hidden=8, num_sms=2)
    check_both_layouts(exchange, make_case(exchange, 600), align=2)


@on_ranks(4)
def test_first_ranks_hold_the_extra_experts(group):
    exchange = make_exchange(group, num_experts=10)
    assert exchange.local_experts == [[0, 1, 2], [3, 4, 5], [6, 7], [8, 9]][group.rank]
    check_both_layouts(exchange, make_case(exchange))


@on_ranks(4)
def test_placement_may_scatter_experts_and_leave_a_rank_none(group):
    placement = [3, 0, 3, 1, 0, 3, 3]
    given = torch.tensor(placement) if group.rank % 2 else placement
    exchange = make_exchange(group, num_experts=7, placement=given)
    assert list(exchange.placement) == placement
    assert exchange.local_experts == [[1, 4], [3], [], [0, 2, 5, 6]][group.rank]
    check_both_layouts(exchange, make_case(exchange), align=8)


@on_ranks(2, 8)
def test_align(group):
    exchange = make_exchange(group, num_experts=40, num_sms=2)
    case = make_case(exchange, 13)
    for align in (2, 3, 128, 1 + 5 * group.rank):
        with job.noting(f"align={align}"):
            Trip(exchange, case, align=align).run()


@on_ranks(2, 4)
def test_int32_and_int64_ids_give_the_same_bits(group):
    exchange = make_exchange(group)
    for layout in LAYOUTS:
        trip = Trip(exchange, make_case(exchange), layout)
        for dtype in (torch.int64, torch.int32, (torch.int32, torch.int64)[group.rank % 2]):
            trip.ids = trip.ids.to(dtype)
            trip.run()


@on_ranks(2)
def test_weights_of_any_float_type(group):
    exchange = make_exchange(group)
    for dtype in (torch.bfloat16, torch.float16, torch.float64):
        case = make_case(exchange)
        case.weights = [part.to(dtype) for part in case.weights]
        for layout in LAYOUTS:
            trip = Trip(exchange, case, layout)
            trip.y_weights = trip.y_weights.to(dtype)
            trip.run()


def with_gaps(rows):
    return torch.cat([rows, rows], dim=-1)[..., : rows.shape[-1]]


def with_odd_gaps(rows):
    return torch.cat([rows, rows[..., :1]], dim=-1)[..., :-1]


def misaligned(rows):
    return rows.new_empty(rows.numel() + 1)[1:].view(rows.shape).copy_(rows)


def by_column(rows):
    return rows.t().contiguous().t()


def every_other(rows):
    return torch.stack([rows, rows], dim=-1)[..., 0]


@pytest.mark.parametrize("hidden", [7, 64])
@on_ranks(2)
def test_any_strides(group, hidden):
    exchange = make_exchange(group, hidden=hidden)
    for layout in LAYOUTS:
        for arrange in (with_gaps, with_odd_gaps, misaligned, by_column, every_other):
            trip = Trip(exchange, make_case(exchange), layout)
            for name in ("x", "ids", "weights", "bias", "y", "y_weights"):
                setattr(trip, name, arrange(getattr(trip, name)))
            with job.noting(arrange.__name__):
                batch = trip.run()
                out = arrange(torch.zeros_like(trip.x))
                assert trip.combine(batch, out=out) is out
                trip.check_result(out)


@on_ranks(2)
def test_x_expanded_from_one_row(group):
    exchange = make_exchange(group)
    case = make_case(exchange)
    case.x = [part[:1].expand_as(part) for part in case.x]
    for layout in LAYOUTS:
        trip = Trip(exchange, case, layout)
        trip.x = trip.x[:1].expand_as(trip.x)
        trip.run()


@on_ranks(1, 4)
def test_out_is_overwritten_and_may_be_the_bias(group):
    exchange = make_exchange(group)
    for layout in LAYOUTS:
        case = make_case(exchange, skip=0.6)
        trip = Trip(exchange, case, layout)
        batch = trip.dispatch()
        out = torch.full_like(trip.x, torch.nan)
        version = out._version
        assert trip.combine(batch, out=out) is out
        assert out._version > version
        trip.check_result(out)
        assert_same(trip.bias, case.bias[group.rank], "bias")
        assert trip.combine(batch, out=trip.bias) is trip.bias
        trip.check_result(trip.bias)
