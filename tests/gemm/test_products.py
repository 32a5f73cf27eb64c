"""The experts' products and gradients, with the counts on the host and on the device."""

import pytest
import torch
from products import ALIGNED, ODD, ROUTINGS, Layer, check_products, groups_of
from support.environment import ON_GPU, gpu_only
from support.pool import on_ranks
from support.trips import DTYPES, assert_same

from ep.gemm import linear

both_forms = pytest.mark.parametrize("on_host", [True, False], ids=["host", "device"])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("sizes", [ALIGNED, ODD, (8, 1), (1, 8), (0, 8), (8, 0)], ids=str)
@on_ranks(1)
def test_counts_on_the_host(group, dtype, sizes):
    for bias in (False, True):
        check_products(ROUTINGS, sizes, dtype, group.device, on_host=True, bias=bias)


# On a GPU each case compiles kernels, so there are few, and the later tests reuse them.
@pytest.mark.parametrize(
    ("dtype", "sizes"),
    [(torch.bfloat16, ALIGNED), (torch.float16, ODD), (torch.float32, ODD)],
    ids=str,
)
@on_ranks(1)
def test_counts_on_the_device(group, dtype, sizes):
    routings = ROUTINGS[2:] if ON_GPU and sizes == ODD else ROUTINGS
    check_products(routings, sizes, dtype, group.device, on_host=False)


@both_forms
@on_ranks(1)
def test_no_experts_or_no_rows(group, on_host):
    routings = [([], 0), ([], 5), ([0, 0, 0], 0)]
    check_products(routings, ALIGNED, torch.bfloat16, group.device, on_host)


@both_forms
@on_ranks(1)
def test_f32_keeps_its_precision(group, on_host):
    """TF32 would lose the last bit here."""
    groups = groups_of([67], group.device, on_host)
    x = torch.full((67, 67), 1 + 2**-20, device=group.device)
    one = torch.eye(67, device=group.device)
    y = linear.expert_linear(x, one[None], None, groups, torch.zeros_like(x))
    assert_same(y, x)
    assert_same(linear.expert_input_gradient(x, one[None], groups, y.zero_()), x)
    assert_same(linear.expert_weight_gradient(x, one, groups, y.zero_()[None]), x[None])


@both_forms
@on_ranks(1)
def test_long_sums_are_rounded_once(group, on_host):
    """Large terms cancel, so a partial sum that was rounded to bf16 would show."""
    torch.manual_seed(0)
    counts = [9001]
    layer = Layer(1, counts[0], ALIGNED, torch.bfloat16, group.device)
    layer.fill(counts)
    layer.x.abs_()
    layer.grad[:4500] += 2
    layer.grad[4500:] -= 2
    layer.run(groups_of(counts, group.device, on_host))
    layer.check(counts)


@gpu_only
@on_ranks(1)
def test_a_graph_follows_the_offsets(group):
    torch.manual_seed(0)
    layer = Layer(4, 400, ALIGNED, torch.bfloat16, group.device)
    groups = groups_of([0, 1, 0, 17], group.device, on_host=False)
    layer.run(groups)  # compiles
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        layer.run(groups)
    for counts in ([200, 0, 135, 65], [0, 0, 0, 0], [0, 1, 0, 17]):
        groups.offsets.copy_(groups_of(counts, group.device).offsets)
        layer.fill(counts)
        graph.replay()
        layer.check(counts)


@gpu_only
@both_forms
@on_ranks(1)
def test_rows_beyond_32_bits(group, on_host):
    torch.manual_seed(0)
    counts = [1 << 17] * 64 + [40]  # the last expert starts at element 2**31
    options = {"dtype": torch.bfloat16, "device": group.device}
    groups = groups_of(counts, group.device, on_host)
    x, out = torch.zeros(2, sum(counts), 256, **options)
    weights = torch.zeros(len(counts), 256, 256, **options)
    bias = torch.zeros(len(counts), 256, **options)
    last, weight = x[-40:].random_(-1, 2).double(), weights[-1].random_(-1, 2).double()

    def check(found, expected):
        assert torch.equal(found.double(), expected)

    check(linear.expert_linear(x, weights, bias, groups, out)[-40:], last @ weight.T)
    check(linear.expert_input_gradient(x, weights, groups, out)[-40:], last @ weight)
    check(linear.expert_weight_gradient(x, x, groups, weights)[-1], last.T @ last)
    check(linear.expert_bias_gradient(x, groups, bias)[-1], last.sum(0))
    del x, out
    torch.cuda.empty_cache()  # the other ranks share this GPU
