"""The order of combine's sums and their rounding, on the device and in each CPU instruction set."""

import platform
from pathlib import Path

import pytest
import torch
from support import job, topology
from support.pool import Pool, on_ranks
from support.trips import (
    DTYPES,
    LAYOUTS,
    assert_same,
    check_both_layouts,
    make_case,
    make_exchange,
)

from ep._base import backends

CPU_FLAGS = {"sse2": "sse2", "avx2": "avx2", "avx512": "avx512f"}


def sum_of_rows(exchange, rows, weights, bias=None):
    """Combines rows [T, K, H] with weights [T, K], all of which go to the last expert."""
    group, (tokens, slots, hidden) = exchange.group, rows.shape
    ids = torch.full((tokens, exchange.top_k), -1, device=group.device)
    ids[:, :slots] = exchange.num_experts - 1
    x = torch.zeros(tokens, hidden, dtype=exchange.dtype, device=group.device)
    route = exchange.dispatch(x, ids).route
    senders = group.size if group.rank == exchange.placement[-1] else 0
    y = rows.flatten(0, 1).repeat(senders, 1).to(group.device)
    options = {
        "weights": None if weights is None else weights.flatten().repeat(senders).to(group.device),
        "bias": None if bias is None else bias.to(group.device),
    }
    result = exchange.combine(y, route, **options)
    visible = exchange.empty(route).copy_(y)
    assert_same(exchange.combine(visible, route, **options), result, "the sum of a peer-visible y")
    return result


def check_every_bit_pattern(group, widths=(256, 251)):
    torch.manual_seed(0)
    for dtype in (torch.bfloat16, torch.float16):
        ulp = torch.finfo(dtype).eps
        # Exact, ties either way, just off a tie, into subnormals, into overflow, and NaN.
        factors = [1, -1, 1.5, 1 + ulp / 2, 1 + ulp / 2 + 2**-23, 1 - ulp / 4, 0.5, 2**-9, 0.3, 300]
        factors += [0, torch.inf]
        for hidden in widths:  # by default whole vectors, and a ragged end
            exchange = make_exchange(group, hidden=hidden, top_k=2, dtype=dtype)
            tokens = -(-(1 << 16) // hidden)
            values = torch.arange(tokens * hidden).short().view(dtype).view(tokens, hidden)
            others = values.flatten()[torch.randperm(values.numel())].view_as(values)
            for factor in factors:
                with job.noting(f"{dtype}, hidden {hidden}, weight {factor}"):
                    weights = torch.full((tokens, 1), factor, dtype=torch.float32)
                    expected = 0.0 + (values.float() * weights).to(dtype)
                    assert_same(sum_of_rows(exchange, values[:, None], weights), expected)
            for second in (others, values.roll(1, 1), (values.float() * ulp / 2).to(dtype)):
                with job.noting(f"{dtype}, hidden {hidden}, two terms"):
                    expected = 0.0 + (values.float() + second.float()).to(dtype)
                    pairs = torch.stack([values, second], dim=1)
                    assert_same(sum_of_rows(exchange, pairs, None), expected)
                    assert_same(sum_of_rows(exchange, values[:, None], None, second), expected)


def check_products_are_not_fused(group):
    exchange = make_exchange(group, dtype=torch.float32, hidden=100)
    # The square's last bit is lost in f32; a fused multiply-add would leave it as the result.
    near_one = 1 + 2**-12
    rows = torch.tensor([-(1 + 2**-11), near_one])[None, :, None].expand(3, 2, 100)
    weights = torch.tensor([1, near_one]).expand(3, 2)
    assert_same(sum_of_rows(exchange, rows, weights), torch.zeros(3, 100))
    assert_same(sum_of_rows(exchange, rows[:, 1:], weights[:, 1:], rows[:, 0]), torch.zeros(3, 100))


def check_random_sums(group, hidden=333):
    for dtype in DTYPES:
        exchange = make_exchange(group, hidden=hidden, top_k=12, dtype=dtype)
        case = make_case(exchange, 20)
        # Terms of very different sizes, so that any other order shows.
        case.weights = [part**5 for part in case.weights]
        with job.noting(dtype):
            check_both_layouts(exchange, case)


@on_ranks(2)
def test_every_bit_pattern(group):
    check_every_bit_pattern(group)


@on_ranks(2)
def test_products_are_not_fused(group):
    check_products_are_not_fused(group)


@on_ranks(2, 4, 8)
def test_order_of_random_sums(group):
    check_random_sums(group, hidden=328)


@on_ranks(3)
def test_bias_comes_first_then_ranks_by_their_last_slots(group):
    group = topology.regroup(group, "1x3")
    exchange = make_exchange(group, num_experts=3, hidden=4, dtype=torch.float32)
    device, large = group.device, 2.0**25  # beside which a 1 is lost
    ids = torch.tensor([[0, 1, 2, -1], [2, 0, 1, -1], [2, 0, 1, 2], [0, 1, -1, -1]], device=device)
    x = torch.tensor([[large, -large, 1]] * 4, device=device)
    x = torch.cat([x, x[:, :1]], dim=1)  # rank r answers with column r
    bias = torch.tensor([[0.0], [0], [0], [1]], device=device).expand(4, 4)
    for layout in LAYOUTS:
        batch = exchange.dispatch(x, ids, layout=layout)
        y = batch.x[:, group.rank, None].expand(-1, 4)
        result = exchange.combine(y, batch.route, weights=None, bias=bias)
        assert result[:, 0].tolist() == [1, 0, 2 if layout == "expert" else 1, 0]


def check_instruction_set(group, name):
    assert backends.load_backend("host").architectures() == name
    check_every_bit_pattern(group)
    check_products_are_not_fused(group)
    check_random_sums(group)


@pytest.fixture(scope="module")
def pools_by_instruction_set():
    """A process reads EP_CPU_ISA once. These all start together."""
    flags = Path("/proc/cpuinfo").read_text().split() if platform.machine() == "x86_64" else []
    pools = {
        name: Pool(1, "cpu", {"EP_CPU_ISA": name})
        for name, flag in CPU_FLAGS.items()
        if flag in flags
    }
    yield pools
    for pool in pools.values():
        pool.close()


@pytest.mark.parametrize("name", CPU_FLAGS)
def test_cpu_instruction_set(pools_by_instruction_set, name):
    if name not in pools_by_instruction_set:
        pytest.skip(f"this processor lacks {name}")
    pools_by_instruction_set[name].run(1, check_instruction_set, name)
