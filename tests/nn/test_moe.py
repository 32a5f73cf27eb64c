"""The whole layer in eager code, against one process in f64."""

import contextlib
import functools
from unittest import mock

import pytest
import torch
from layer_steps import INTERMEDIATE, MoEStep, make_moe, normal, steer, whole_state
from support import job
from support.environment import gpu_only
from support.layers import assert_near_overall
from support.pool import on_ranks
from support.trips import assert_same, make_exchange
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import ep
from ep.gemm import ffn

F32 = torch.float32


@pytest.mark.parametrize("dtype", [torch.bfloat16, F32], ids=str)
@on_ranks(1, 4)
def test_results_gradients_and_counters(group, dtype):
    moe = make_moe(make_exchange(group, dtype=dtype, max_tokens=30))
    for favourites in ([], range(4)):
        steer(moe, favourites)
        step = MoEStep(moe, [30, 0, 1, 12][: group.size])
        for static in (False, True):
            with job.noting(f"favourites={favourites}, static={static}"):
                step.run(static=static)


@on_ranks(2)
def test_f32_masters_with_and_without_autocast(group):
    moe = make_moe(make_exchange(group), dtype=F32)
    MoEStep(moe, [20, 9]).run()
    MoEStep(moe, [20, 9], dtype=F32).run(torch.autocast(group.device.type, torch.bfloat16)(moe))


@on_ranks(2)
def test_an_f32_model_does_not_train_16_bit_parameters_unasked(group):
    exchange, x = make_exchange(group), normal((5, 64), 0).to(group.device)

    def step(moe):
        with torch.autocast(group.device.type, torch.bfloat16):
            out = moe(x)
        out.sum().backward()
        return {parameter.grad.dtype for parameter in moe.parameters()}

    for moe in (
        ep.MoE(exchange, 8).to(group.device),
        ep.MoE(exchange, 8, router=ep.Router(exchange), dtype=F32),
    ):
        with pytest.raises(ep.InputError, match=r"bfloat16 parameters.*dtype=torch\.float32"):
            step(moe)
    assert step(ep.MoE(exchange, 8).float()) == {F32}
    assert step(ep.MoE(exchange, 8).bfloat16()) == {torch.bfloat16}
    assert step(ep.MoE(exchange, 8, dtype=torch.bfloat16)) == {torch.bfloat16}


@pytest.mark.parametrize("transform", [torch.func.grad, torch.func.vmap, torch.func.jacfwd])
@on_ranks(2)
def test_torch_func_is_refused(group, transform):
    moe = ep.MoE(make_exchange(group, dtype=F32), 8)
    x, ids = normal((5, 64), 0).to(group.device), torch.zeros(5, 4, device=group.device).long()
    for call in (
        moe,
        lambda x: moe.experts(x, ids, None),
        lambda x: moe.exchange.dispatch(x, ids).x,
    ):
        with pytest.raises(ep.InputError, match=r"torch\.func's transforms"):
            transform(lambda x, call=call: call(x).sum())(
                x[None] if "vmap" in transform.__name__ else x
            )
    assert moe(x).isfinite().all()


@pytest.mark.parametrize("mode", ["reentrant", "whole", "selective"])
@on_ranks(2)
def test_checkpointing_counts_once_and_keeps_the_balancing_loss(group, mode):
    exchange = make_exchange(group, dtype=F32)
    moe, options = make_moe(exchange), {"use_reentrant": mode == "reentrant"}
    if mode == "selective":
        saved = list(ep.COMMUNICATION_OPS)
        options["context_fn"] = functools.partial(create_selective_checkpoint_contexts, saved)
    step, sent = MoEStep(moe, [20, 0]), []
    for call in (moe, functools.partial(checkpoint, moe, **options)):
        before = sum(exchange.traffic())
        step.run(call)
        sent.append(sum(job.gather(sum(exchange.traffic()) - before)))
    assert (sent[1] == sent[0]) == (mode == "selective")


class RoundRobin(nn.Module):
    def forward(self, x):
        ids = torch.arange(len(x) * 4, device=x.device).view(-1, 4) % 16
        return ids, x[:, :4].sigmoid()


@on_ranks(2)
def test_a_router_and_a_shared_expert_of_ones_own(group):
    shared = nn.Linear(64, 64, device=group.device)
    moe = ep.MoE(make_exchange(group, dtype=F32), INTERMEDIATE, router=RoundRobin(), shared=shared)
    assert list(dict(moe.named_children())) == ["router", "experts", "shared"]
    for shape in ((64,), (5, 64), (2, 3, 1, 64), (0, 3, 64)):
        x = normal(shape, group.rank).to(group.device)
        rows = x.view(-1, 64)
        expected = (moe.experts(rows, *moe.router(rows)) + shared(rows)).view(shape)
        assert_near_overall(moe(x), expected.detach(), F32, "the result")


@pytest.mark.parametrize("router", [None, RoundRobin()], ids=["ours", "custom"])
@on_ranks(2)
def test_masked_tokens_do_not_travel_and_reach_no_gradient(group, router):
    exchange = make_exchange(group, dtype=F32)
    moe = ep.MoE(exchange, INTERMEDIATE, router=router, shared=INTERMEDIATE, bias=True)
    x = normal((1, 10, 64), group.rank).to(group.device)
    x[:, 6:] = torch.nan

    def run(*inputs):
        before = exchange.traffic().dispatched
        out = moe(*inputs)
        gradients = torch.autograd.grad(out.sum(), list(moe.parameters()))
        return out.detach(), gradients, exchange.traffic().dispatched - before

    out, gradients, sent = run(x, ~x[..., 0].isnan())
    expected_out, expected_gradients, expected_sent = run(x[:, :6])
    assert sent == expected_sent and not out[:, 6:].any()
    for pair in zip((out[:, :6], *gradients), (expected_out, *expected_gradients), strict=True):
        assert_near_overall(*pair, F32)


@gpu_only
@on_ranks(2)
def test_the_shared_expert_runs_while_the_tokens_travel(group):
    moe, ended = make_moe(make_exchange(group)), torch.cuda.Event()
    step, found = MoEStep(moe, [5, 5]), []
    step.run()

    def linger(*_):
        torch.cuda._sleep(1_000_000_000)
        ended.record()

    def after_dispatch(*args, **options):
        found.append(ended.query())
        return feed_forward(*args, **options)

    moe.shared.register_forward_hook(linger)
    feed_forward = ffn.feed_forward
    job.barrier()
    with mock.patch.object(ffn, "feed_forward", after_dispatch):
        step.run()
    assert found == [False]


@on_ranks(2)
def test_meta_then_real(group):
    exchange = make_exchange(group, dtype=F32)
    with torch.device("meta"):
        moe = make_moe(exchange)
    assert all(value.is_meta for value in moe.state_dict().values())
    moe.to_empty(device=group.device)
    moe.router.selection_bias.fill_(torch.nan)
    torch.manual_seed(0)
    for child in moe.children():
        child.reset_parameters()
    found = whole_state(moe)
    for key, expected in whole_state(make_moe(exchange)).items():
        assert_same(found[key], expected, key)
    MoEStep(moe, [7, 7]).run()


@on_ranks(3)
def test_a_failure_on_one_rank_raises_on_all(group):
    exchange = make_exchange(group)
    moe = make_moe(exchange)
    step = MoEStep(moe, [5, 5, 5])

    def build(**options):
        return ep.MoE(exchange, INTERMEDIATE, **{"shared": INTERMEDIATE} | options)

    for faulty, x, text in (
        (moe, step.x[:, :32], r"x has shape \[5, 32\]; it must be \[5, 64\]"),
        (moe, step.x.float(), r"x has dtype torch\.float32"),
        (build(router=nn.Identity()), step.x, "the router's result is a Tensor; it must be a pair"),
        (build(shared=nn.Flatten(0)), step.x, r"shared's result has shape \[320\]"),
        (build(shared=nn.Module()), step.x, "NotImplementedError"),
    ):
        with pytest.raises(ep.Error, match=f"on rank 1: {text}"):
            faulty(x) if group.rank == 1 else moe(step.x)
        step.run()


@on_ranks(2)
def test_a_failure_in_a_static_call_leaves_the_ranks_in_step(group):
    exchange = make_exchange(group, max_tokens=5)
    moe = make_moe(exchange)
    step = MoEStep(moe, [5, 5])
    for part in ("router", "shared"):
        faulty = ep.MoE(exchange, INTERMEDIATE, **{part: nn.Flatten(0)})
        if group.rank == 0:
            assert moe(step.x, static=True).isnan().all()
            with pytest.raises(ep.InputError, match="failed on rank 1"):
                exchange.check()
        else:
            with pytest.raises(ep.InputError, match=f"{part}'s result"):
                faulty(step.x, static=True)
            with contextlib.suppress(ep.InputError):
                exchange.check()
        step.run()


@on_ranks(1)
def test_wrong_arguments(group):
    exchange = make_exchange(group)
    other = ep.Router(make_exchange(group, num_experts=8))
    for options, text in (
        ({"router": other}, "router has num_experts 8; it must be the exchange's 16"),
        ({"router": "sigmoid"}, r"router is a str; it must be a torch\.nn\.Module"),
        ({"shared": True}, "shared, if it is no module, is True; it must be an integer"),
    ):
        with pytest.raises(ep.InputError, match=text):
            ep.MoE(exchange, 8, **options)
