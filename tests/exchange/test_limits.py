"""The limits of docs/api.md: calls work at each, and one more is refused before any allocation.

tests/native/stress has the most ranks.
"""

import re
from unittest import mock

import pytest
import torch
from support import job
from support.pool import on_ranks
from support.trips import Trip, check_both_layouts, make_case, make_exchange

import ep
from ep.comm.collectives import HostCollectives

EXPERTS, TOP_K, HIDDEN, ALIGN, BLOCK, RANKS = 1 << 16, 128, 1 << 20, 4096, 1 << 20, 256


def most_tokens(ranks, top_k):
    return 1_879_048_191 // (ranks * (top_k + 5))


def check_both_protocols(exchange, case):
    check_both_layouts(exchange, case)
    Trip(exchange, case, static=True).run()


@on_ranks(2)
def test_the_most_experts_with_the_largest_top_k(group):
    for exact, static in ((False, False), (True, True)):
        settings = {"num_experts": EXPERTS, "top_k": TOP_K, "hidden": 8, "exact": exact}
        exchange = make_exchange(group, max_tokens=3, **settings)
        case = make_case(exchange, [3, 2])
        case.ids[0][0] = EXPERTS - 1
        Trip(exchange, case, static=static).run()


@on_ranks(2)
def test_the_longest_rows(group):
    settings = {"num_experts": 2, "top_k": 2, "hidden": HIDDEN, "timeout": 120}
    exchange = make_exchange(group, max_tokens=1, **settings)
    case = make_case(exchange, ids=[[1, 0], [0, 0]])
    check_both_protocols(exchange, case)
    for block, static in ((8, True), (BLOCK, False)):
        Trip(exchange, case, static=static).check_fp8(ep.FP8(block))


@on_ranks(2)
def test_the_largest_alignment(group):
    exchange = make_exchange(group, num_experts=4, hidden=8, max_tokens=9)
    for layout, static in (("expert", False), ("expert", True), ("padded", False)):
        Trip(exchange, make_case(exchange), layout, ALIGN, static).run()


@on_ranks(2)
def test_five_million_tokens(group):
    """A thirtieth of the limit, at which the routing alone would take over 10 GB."""
    exchange = make_exchange(
        group, num_experts=2, top_k=1, hidden=1, dtype=torch.float32, timeout=120
    )
    x = torch.arange(5_000_000 if group.rank == 0 else 0, device=group.device).float()[:, None]
    batch = exchange.dispatch(x, torch.ones_like(x, dtype=torch.int32))
    assert torch.equal(batch.x[:, 0].cpu(), torch.arange(5_000_000 * group.rank).float())
    assert torch.equal(exchange.combine(batch.x, batch.route, weights=None), x)


@on_ranks(2)
def test_settings_past_a_limit_allocate_nothing(group):
    limits = {"num_experts": EXPERTS, "top_k": TOP_K, "hidden": HIDDEN}
    for name, most in (limits | {"max_tokens": most_tokens(2, 4)}).items():
        for value in (most + 1, 1 << 32, 1 << 64):
            text = rf"{name} is {value}; it must be an integer from [01] to {most}$"
            with (
                job.noting(text),
                mock.patch("ep.exchange.exchange.Communicator", side_effect=AssertionError),
                pytest.raises(ep.InputError, match=text),
            ):
                make_exchange(group, **{name: value})


@on_ranks(2)
def test_all_limits_at_once_are_refused_for_lack_of_memory(group):
    settings = {"num_experts": EXPERTS, "top_k": TOP_K, "hidden": HIDDEN}
    with pytest.raises(ep.Error, match=r"out of memory .* bytes are needed"):
        make_exchange(group, max_tokens=most_tokens(2, TOP_K), **settings)


@on_ranks(2)
def test_calls_past_a_limit_are_refused_and_the_next_works(group):
    exchange = make_exchange(group, max_tokens=9)
    trip, most = Trip(exchange, make_case(exchange)), most_tokens(2, 4)
    many = {"x": trip.x[:1].expand(most + 1, -1), "topk_idx": trip.ids[:1].expand(most + 1, -1)}
    for changes, text in [
        (many, f"x has {most + 1} rows; this exchange's limit is {most}"),
        ({"max_tokens": most + 1}, f"max_tokens is {most + 1}"),
        ({"align": ALIGN + 1}, f"align is {ALIGN + 1}; it must be an integer from 1 to {ALIGN}"),
        ({"capacity": 1 << 31}, f"capacity is {1 << 31}"),
        ({"capacity": 1 << 30, "layout": "padded"}, f"would have {8 << 30} rows; the limit is"),
    ]:
        for static in (False, True):
            with job.noting(text), pytest.raises(ep.InputError, match=re.escape(text)):
                trip.dispatch(**changes, static=static)
    trip.run()


@on_ranks(1)
def test_layers_and_formats_past_a_limit(group):
    with pytest.raises(ep.InputError, match=f"intermediate is {HIDDEN + 1}.* to {HIDDEN}"):
        ep.Experts(make_exchange(group), intermediate=HIDDEN + 1)
    for block in (7, BLOCK + 1):
        with pytest.raises(ep.InputError, match=f"block is {block}.* from 8 to {BLOCK}"):
            ep.FP8(block)


def test_too_many_ranks_are_refused_before_any_message():
    bootstrap = HostCollectives(0, RANKS + 1, mock.Mock(side_effect=AssertionError))
    with pytest.raises(ep.InputError, match=f"has {RANKS + 1} ranks; the limit is {RANKS}"):
        ep.Group(bootstrap)
    settings = {"num_experts": EXPERTS, "top_k": TOP_K, "hidden": HIDDEN, "max_tokens": 1}
    assert ep.Exchange.memory_needed(RANKS, **settings) > RANKS * HIDDEN * 2
    with pytest.raises(ep.InputError, match=f"group is {RANKS + 1}"):
        ep.Exchange.memory_needed(RANKS + 1, **settings)
