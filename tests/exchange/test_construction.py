"""Settings, and the memory that they ask for."""

import os
import re
from unittest import mock

import numpy as np
import pytest
import torch
from support import job
from support.pool import on_ranks
from support.trips import Trip, check_both_layouts, make_case, make_exchange

import ep


@on_ranks(4)
def test_ranks_that_disagree_all_raise(group):
    differences = [
        ({"hidden": 32}, "hidden: 64 on ranks 0, 1, 3; 32 on rank 2"),
        ({"num_experts": 8}, "num_experts: 16 on ranks 0, 1, 3; 8 on rank 2"),
        ({"top_k": 2}, "top_k: 4 on ranks 0, 1, 3; 2 on rank 2"),
        ({"dtype": torch.float16}, "dtype: torch.bfloat16 on ranks 0, 1, 3; torch.float16 on"),
        ({"placement": [0] * 16}, "placement: "),
    ]
    for settings, text in differences:
        with pytest.raises(ep.InputError, match=re.escape(f"disagree on {text}")):
            make_exchange(group, **settings if group.rank == 2 else {})
    with (
        mock.patch.object(ep._core, "VERSION", "0.0.0" if group.rank == 2 else ep.__version__),
        pytest.raises(ep.InputError, match=r"disagree on version: .* 0\.0\.0 on rank 2"),
    ):
        make_exchange(group)
    exchange = make_exchange(group)
    check_both_layouts(exchange, make_case(exchange))


@on_ranks(1, 2)
def test_a_wrong_setting_on_one_rank_raises_on_all(group):
    culprit = group.size - 1
    mistakes = [
        ("num_experts", 0, "num_experts is 0; it must be an integer from 1 to"),
        ("hidden", -1, "hidden is -1"),
        ("hidden", 64.0, "hidden is 64.0"),
        ("top_k", True, "top_k is True"),
        ("top_k", 129, "top_k is 129; it must be an integer from 1 to 128"),
        ("dtype", torch.float64, "dtype is torch.float64; it must be torch.bfloat16,"),
        ("dtype", "bf16", "dtype is 'bf16'"),
        ("placement", [0], "placement has 1 entries; it must list a rank for each of 16"),
        ("placement", 3, "placement is 3"),
        (
            "placement",
            [0] * 15 + [2],
            f"placement[15] is 2; it must be an integer from 0 to {culprit}",
        ),
        ("max_tokens", -1, "max_tokens is -1"),
        ("num_sms", 0, "num_sms is 0"),
        ("timeout", 0, "timeout is 0; it must be a positive"),
        ("timeout", float("nan"), "timeout is nan"),
        ("max_arena_bytes", -1, "max_arena_bytes is -1"),
    ]
    for name, value, text in mistakes:
        with (
            job.noting(text),
            pytest.raises(ep.InputError, match=re.escape(f"on rank {culprit}: {text}")),
        ):
            make_exchange(group, **{name: value} if group.rank == culprit else {})
    exchange = make_exchange(group)
    check_both_layouts(exchange, make_case(exchange))


def test_group_must_be_a_group():
    with pytest.raises(ep.InputError, match=r"group is a int; it must be an ep\.Group"):
        ep.Exchange(4, num_experts=4, hidden=4, top_k=1)


@on_ranks(2)
def test_attributes(group):
    exchange = make_exchange(group, num_experts=np.int64(5), hidden=np.int32(8), num_sms=2)
    assert exchange.group is group
    assert (exchange.num_experts, exchange.hidden, exchange.top_k) == (5, 8, 4)
    assert (exchange.dtype, exchange.num_sms, exchange.max_tokens) == (torch.bfloat16, 2, None)
    assert f"rank={group.rank}, ranks=2, num_experts=5, hidden=8" in repr(exchange)


@on_ranks(2)
def test_too_little_memory(group):
    if group.device.type == "cuda":
        total = torch.cuda.get_device_properties(group.device).total_memory
    else:
        total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    hidden = 1 << 16
    tokens = total // (2 * hidden)  # from each of two ranks: twice the memory there is
    with pytest.raises(
        ep.Error, match=r"on ranks 0, 1: out of memory .* bytes are needed"
    ) as caught:
        make_exchange(group, hidden=hidden, max_tokens=tokens)
    needed = re.search(r"([\d,]+) more bytes", str(caught.value))[1]
    assert int(needed.replace(",", "")) > total
    exchange = make_exchange(group)
    check_both_layouts(exchange, make_case(exchange))


def test_memory_needed_does_not_grow_with_experts():
    def needed(experts, tokens=2048, dtype=torch.bfloat16):
        return ep.Exchange.memory_needed(
            16, num_experts=experts, hidden=5120, top_k=8, max_tokens=tokens, dtype=dtype
        )

    rows = 16 * 2048 * 5120 * 2
    assert 2 * rows < needed(16) <= needed(448) < 2.04 * rows
    assert needed(448, tokens=4096) == pytest.approx(2 * needed(448), rel=0.02)
    assert needed(448, dtype=torch.float32) == needed(448) + 2 * rows
    with pytest.raises(ep.InputError, match="max_tokens is -1"):
        needed(448, tokens=-1)


@on_ranks(4)
def test_memory_needed_covers_the_worst_routing(group):
    settings = {"num_experts": 16, "hidden": 2048, "top_k": 3, "max_tokens": 200}
    exchange = make_exchange(group, **settings)
    scratch = exchange._communicator.scratch.reserved[0]
    needed = ep.Exchange.memory_needed(group, **settings)
    staging = {1: 0, 2: 32 << 20}.get(len(set(group._nodes)), 64 << 20)
    assert abs(needed - scratch.size - staging) < 4 << 20  # segments come in whole pages
    case = make_case(exchange, ids=[[0, 1, 2] * 200] * 4)
    check_both_layouts(exchange, case)
    Trip(exchange, case, static=True).check_gradients()
    assert exchange._communicator.scratch.grown is None
