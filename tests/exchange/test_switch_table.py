"""Every kernel that a back end was built with."""

import itertools

import pytest
import torch
from support.environment import PLATFORM
from support.pool import on_ranks
from support.trips import DTYPES, check_both_layouts, make_case, make_exchange

from ep.exchange.switch import RUN_TIME, KernelKey, switch_table

LISTED = [
    KernelKey(*key)
    for key in itertools.product(
        (2, 4, 8), (torch.bfloat16, torch.float32), (2048, 2560, 4096, 5120, 7168, 8192)
    )
]


def run_kernel(group, key, hidden):
    exchange = make_exchange(group, hidden=hidden, dtype=key.dtype, top_k=8)
    assert exchange._kernel == key
    case = make_case(exchange, 5, seed=hidden)
    for ids in case.ids:
        ids[0] = torch.arange(0, 16, 2)  # the longest sum: the bias and every rank
        ids[1, 1:] = -1  # and the shortest
    check_both_layouts(exchange, case, align=2)


@on_ranks(1)
def test_the_entries_here_are_the_whole_table(group):
    table = switch_table(PLATFORM)
    assert set(table) == {*LISTED, *(KernelKey(RUN_TIME, dtype, RUN_TIME) for dtype in DTYPES)}
    assert sorted(table.values()) == list(range(len(table)))


@pytest.mark.parametrize("key", LISTED, ids=str)
def test_listed_shape(pool, key):
    pool.run(key.ranks, run_kernel, key, key.hidden)


@pytest.mark.parametrize(
    ("ranks", "dtype", "hidden"),
    [(3, torch.bfloat16, 2048), (2, torch.float32, 2056), (8, torch.float16, 4096)],
    ids=str,
)
def test_unlisted_shape_gets_the_run_time_kernel(pool, ranks, dtype, hidden):
    pool.run(ranks, run_kernel, KernelKey(RUN_TIME, dtype, RUN_TIME), hidden)
