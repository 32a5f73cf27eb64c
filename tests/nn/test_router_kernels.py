"""The router's kernels against plain torch, on this device and on emulated AMD wavefronts."""

import math
from unittest import mock

import pytest
import torch
from layer_steps import normal
from support import emulation, job
from support.environment import ON_GPU, PLATFORM, gpu_only
from support.layers import assert_near_overall, balance_loss, leaf, route
from support.pool import on_ranks
from support.trips import assert_same, make_exchange

import ep
from ep import _core
from ep._base.backends import load_router

F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16
BALANCE, Z = 0.5, 0.25
EMULATED = emulation.library_of("gfx950")  # these kernels are the same on every architecture
everywhere = pytest.mark.parametrize(
    "emulated",
    [
        pytest.param(False, id="native"),
        pytest.param(
            True,
            id="wavefronts",
            marks=pytest.mark.skipif(
                ON_GPU or not EMULATED.exists(), reason="needs `make native-tests`, on x86-64"
            ),
        ),
    ],
)


def make_router(group, emulated, weight, top_k, bias=None, **options):
    if emulated:
        kernels = _core.Router(str(EMULATED))
        job.cleanup.enter_context(mock.patch("ep.moe.router.load_router", lambda _: kernels))
    experts, hidden = weight.shape
    exchange = make_exchange(group, num_experts=experts, hidden=hidden, top_k=top_k, dtype=F32)
    router = ep.Router(exchange, selection_bias=bias is not None, dtype=weight.dtype, **options)
    router.weight.detach().copy_(weight)
    if bias is not None:
        router.selection_bias.copy_(bias)
    return router


def exact(shape, seed, step):
    """Multiples of `step` with few bits, so that every order of sums gives the same logits."""
    return (normal(shape, seed) * 16).round() * step


V3 = {"score": "sigmoid", "scale": 2.5, "groups": 8, "top_groups": 4}
# The tokens' shape, experts, top-k, whether there is a bias, and the options.
CASES = {
    "qwen3": ((3, 11), 128, 8, False, {}),
    "deepseek_v3": ((3, 11), 256, 8, True, V3),
    "odd sizes": ((5, 3), 75, 7, False, {"normalize": False, "groups": 5, "top_groups": 3}),
    "more groups than lanes": ((2, 5), 210, 70, True, {**V3, "groups": 70, "top_groups": 66}),
    "every expert": ((2, 5), 3, 3, False, {"score": "sigmoid", "normalize": False}),
    "beyond shared memory": ((2, 3), 1000, 128, False, {"score": "sigmoid"}),
}


def check_step(group, emulated, case, over, x_dtype=F32, weight_dtype=F32):
    shape, experts, top_k, has_bias, options = case
    bias = normal(experts, 3) * 0.05 if has_bias else None
    weight = exact((experts, 32), 1, 2**-6).to(weight_dtype)
    losses = {"balance_coefficient": BALANCE, "z_loss_coefficient": Z, "balance_over": over}
    router = make_router(group, emulated, weight, top_k, bias, **options, **losses)
    x, grad = exact((*shape, 32), 2, 2**-4).to(x_dtype), normal((*shape, top_k), 4) / shape[1]
    mask = normal(shape, 5) > -1

    leaves = leaf(weight), leaf(x)
    rows = leaves[1][mask]
    ids, weights, probabilities = route(
        leaves[0], rows, top_k, bias=0 if bias is None else bias, **options
    )
    sets = mask.sum(1).tolist() if over == "sequence" else [len(rows)]
    parts = zip(ids.split(sets), probabilities.split(sets), strict=True)
    balance = sum(len(part[0]) * balance_loss(*part) for part in parts) / len(rows)
    z = (rows @ leaves[0].T).logsumexp(1).square().mean()
    loss = (weights * grad[mask]).sum() + 3 * (BALANCE * balance + Z * z)
    expected = torch.autograd.grad(loss, leaves)

    x[~mask] = torch.nan
    x, results = x.to(group.device).requires_grad_(), []
    for _ in range(2):
        found_ids, found = router(x, mask.to(group.device))
        loss = (found * grad.to(group.device)).sum() + 3 * ep.balance_loss(router)
        results.append((found_ids, found.detach(), *torch.autograd.grad(loss, (router.weight, x))))
    for first, second in zip(*results, strict=True):
        assert_same(first, second.cpu())
    found_ids, found, *gradients = (each.cpu() for each in results[0])
    assert_same(found_ids[mask], ids)
    assert (found_ids[~mask] == -1).all() and not found[~mask].any()
    assert_same(router.load, 2 * torch.bincount(ids.flatten(), minlength=experts))
    assert_near_overall(found[mask], weights, F32, "the weights")
    assert_near_overall(router.balance_loss, balance, F32, "the balancing loss")
    assert_near_overall(router.z_loss, z, F32, "the z-loss")
    for gradient, wanted, dtype in zip(gradients, expected, (weight_dtype, x_dtype), strict=True):
        assert gradient.dtype is dtype
        assert_near_overall(gradient, wanted, dtype)


@everywhere
@pytest.mark.parametrize("name", CASES)
@on_ranks(1)
def test_a_training_step_twice(group, name, emulated):
    for over in ("batch", "sequence", "global"):
        with job.noting(over):
            check_step(group, emulated, CASES[name], over)


@everywhere
@on_ranks(1)
def test_several_tokens_for_each_warp(group, emulated):
    check_step(group, emulated, ((3, 701), 6, 2, False, {}), "sequence")


@on_ranks(1)
def test_the_most_experts(group):
    check_step(group, False, ((2, 2), 65536, 128, False, {}), "batch")


@everywhere
@on_ranks(1)
def test_other_types(group, emulated):
    for dtypes in ((BF16, BF16), (F16, F16), (BF16, F32), (F32, BF16)):
        with job.noting(dtypes):
            check_step(group, emulated, CASES["qwen3"], "batch", *dtypes)


@everywhere
@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
@on_ranks(1)
def test_special_values_go_as_torch_sorts_them(group, score, emulated):
    specials = torch.tensor([0.0, -0.0, 1, -1, 200, -200, math.inf, -math.inf, math.nan])
    x = torch.tensor([[1.0], [-1.0]])
    for count in (6, 8, 9):
        weight = specials[:count].repeat(11)[:, None]
        logits = x * weight.T
        scores = logits.softmax(1) if score == "softmax" else logits.sigmoid()
        order = logits.argsort(dim=1, descending=True, stable=True)[:, :60]
        for bias in (None, torch.zeros(len(weight))):
            router = make_router(group, emulated, weight, 60, bias, score=score, normalize=False)
            ids, weights = router(x.to(group.device))
            assert_same(ids, order)
            torch.testing.assert_close(weights.cpu(), scores.gather(1, order), equal_nan=True)


@on_ranks(1)
def test_tensors_of_any_layout(group):
    router = make_router(group, False, exact((16, 32), 1, 2**-6), 4)
    x = exact((64, 6), 2, 2**-4).to(group.device).T[:, ::2].reshape(1, 1, 1, 1, 1, 2, 3, 32)
    mask = (torch.arange(12, device=group.device) < 9)[::2].reshape(x.shape[:-1])
    assert not (x.is_contiguous() or mask.is_contiguous())
    results = []
    for tokens, kept in ((x, mask), (x.reshape(6, 32).contiguous(), mask.flatten().contiguous())):
        ids, weights = router(tokens.requires_grad_(), kept)
        assert ids.shape == weights.shape == (*tokens.shape[:-1], 4)
        loss = weights.mul_(2)[..., 0].sum()
        results.append((ids, weights.detach(), *torch.autograd.grad(loss, (tokens, router.weight))))
    for first, second in zip(*results, strict=True):
        assert_same(first.flatten(), second.flatten().cpu())


@on_ranks(1)
def test_it_is_one_node_with_first_derivatives_only(group):
    router = make_router(group, False, normal((16, 32), 1), 4, balance_coefficient=1.0)
    x = normal((2, 3, 32), 2).to(group.device).requires_grad_()
    weights = router(x)[1]
    before = [node.variable for node, _ in weights.grad_fn.next_functions if node is not None]
    assert list(map(id, before)) == [id(x), id(router.weight)]
    loss = weights.square().sum() + ep.balance_loss(router)
    (gradient,) = torch.autograd.grad(loss, x, create_graph=True)
    with pytest.raises(ep.Error, match="no second derivatives"):
        gradient.sum().backward()
    with pytest.raises(ep.InputError, match=r"torch\.func"):
        torch.func.vmap(router.eval())(x)


@on_ranks(1)
def test_a_replaced_load_is_checked(group):
    router = make_router(group, False, normal((16, 32), 1), 4)
    router.load = router.load[:8]
    with pytest.raises(ep.InputError, match=r"load must be .* 16 torch\.int64 values"):
        router(normal((3, 32), 2).to(group.device))


@gpu_only
@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
@on_ranks(1)
def test_the_logits_of_small_batches(group, dtype):
    kernels = load_router(group.device)
    for tokens, experts, hidden in [(1, 3, 32), (8, 128, 2048), (33, 75, 96), (256, 256, 7168)]:
        x = (normal((tokens, hidden), 0) * 2).round().to(group.device, dtype)
        weight = (normal((experts, hidden), 1) * 2).round().to(group.device, dtype)
        logits = kernels.small_logits(x, weight)
        if PLATFORM == "cuda" and torch.cuda.get_device_capability() >= (8, 0):
            assert_same(logits, (x.double() @ weight.double().T).float())
    for other in (x.repeat(2, 1), x.float(), x.T.contiguous().T):
        assert kernels.small_logits(other, weight) is None
