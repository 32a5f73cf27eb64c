"""Every kernel that a back end was built with."""

import itertools

import pytest
import torch
from support import topology
from support.environment import MAX_RANKS, PLATFORM
from support.pool import nodes_pool, on_ranks
from support.trips import DTYPES, check_both_layouts, make_case, make_exchange

from ep.exchange.switch import RUN_TIME, KernelKey, switch_table

LISTED = [
    KernelKey(*key)
    for key in itertools.product(
        (2, 4, 8), (torch.bfloat16, torch.float32), (2048, 2560, 4096, 5120, 7168, 8192)
    )
]
LISTED_NODES = [
    KernelKey(RUN_TIME, dtype, RUN_TIME, nodes)
    for nodes in (2, 3, 4, 8, 16, 18, 20)
    for dtype in (torch.bfloat16, torch.float32)
]


def run_kernel(group, key, hidden, nodes=1):
    group = topology.regroup(group, f"{nodes}x1")
    exchange = make_exchange(group, hidden=hidden, dtype=key.dtype, top_k=8)
    assert exchange._layer.kernel == key
    case = make_case(exchange, 5, seed=hidden)
    for ids in case.ids:
        ids[0] = torch.arange(0, 16, 2)  # the longest sum: the bias and every rank
        ids[1, 1:] = -1  # and the shortest
    check_both_layouts(exchange, case, align=2)


@on_ranks(1)
def test_the_entries_here_are_the_whole_table(group):
    table = switch_table(PLATFORM)
    general = [KernelKey(RUN_TIME, dtype, RUN_TIME, n) for dtype in DTYPES for n in (1, RUN_TIME)]
    assert set(table) == {*LISTED, *LISTED_NODES, *general}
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


@pytest.mark.parametrize("key", [key for key in LISTED_NODES if key.nodes <= MAX_RANKS], ids=str)
def test_listed_node_count(pool, key):
    pool.run(MAX_RANKS, run_kernel, key, 200, key.nodes)


def test_listed_node_counts_beyond_the_pool():
    """These run on the CPU, as a GPU has no room for so many ranks."""
    with nodes_pool("20x1") as pool:
        for key in LISTED_NODES:
            if key.nodes > MAX_RANKS:
                pool.run(pool.size, run_kernel, key, 200, key.nodes)


@pytest.mark.parametrize(
    ("nodes", "dtype"), [(5, torch.bfloat16), (6, torch.float32), (2, torch.float16)], ids=str
)
def test_unlisted_node_count_gets_the_run_time_kernel(pool, nodes, dtype):
    pool.run(6, run_kernel, KernelKey(RUN_TIME, dtype, RUN_TIME, RUN_TIME), 200, nodes)
