"""The layers under torch.compile and in CUDA graphs."""

import functools
import random

import pytest
import torch
from layer_steps import ExpertsStep, MoEStep, compile_once, make_layer, make_moe, normal, steer
from support.environment import gpu_only
from support.layers import assert_near_overall
from support.pool import on_ranks
from support.trips import make_case, make_exchange
from torch.utils.checkpoint import checkpoint

F32 = torch.float32


def routings(moe, tokens, count):
    """The second sends every token to rank 0, and most others leave some experts empty."""
    for seed in range(count):
        steer(moe, range(4) if seed == 1 else random.Random(seed).sample(range(16), seed % 16))
        yield MoEStep(moe, tokens, seed)


@on_ranks(2)
def test_one_graph_serves_every_routing(group):
    exchange = make_exchange(group, dtype=F32, max_tokens=12)
    moe = make_moe(exchange)
    compiled = compile_once(moe, "inductor")
    for step in routings(moe, [12, 12], 10):
        step.run(compiled)
    moe.router.loss_scale = 0.5
    compiled(step.x)
    exchange.check()


@on_ranks(2)
def test_an_idle_rank_under_autocast(group):
    moe = make_moe(make_exchange(group, max_tokens=12), dtype=F32)
    step = MoEStep(moe, [12, 0], dtype=F32)
    step.x.requires_grad_(group.rank == 0)
    step.run(torch.autocast(group.device.type, torch.bfloat16)(compile_once(moe)))


@on_ranks(2)
def test_calls_that_are_not_static(group):
    exchange = make_exchange(group, dtype=F32)

    def geglu(gate_up):
        return torch.nn.functional.gelu(gate_up[:, :48]) * gate_up[:, 48:]

    experts, weights = make_layer(exchange, bias=True, activation=geglu)
    compiled = compile_once(experts)
    for case in (make_case(exchange, 6), make_case(exchange, ids=[[[0, 1, 2, 3]] * 6] * 2)):
        step = ExpertsStep(experts, weights, case, lambda *halves: geglu(torch.cat(halves, 1)))
        step.run(compiled, static=False)


@on_ranks(2)
def test_masks_fp8_and_any_number_of_tokens(group):
    moe = make_moe(make_exchange(group, dtype=F32, max_tokens=12), quantize="fp8")
    compiled = compile_once(moe)
    for seed, tokens in enumerate((7, 12, 3)):
        x, mask = (normal(shape, seed).to(group.device) for shape in ((tokens, 64), (tokens,)))
        mask, results = mask > 0, []
        for tensor in (x, mask):
            torch._dynamo.mark_dynamic(tensor, 0)
        for call in (moe, compiled):
            out = call(x, mask, static=True)
            results.append((out.detach(), *torch.autograd.grad(out.sum(), [*moe.parameters()])))
        for expected, found in zip(*results, strict=True):
            assert_near_overall(found, expected, F32)


@on_ranks(2)
def test_a_call_whose_result_is_unused_still_serves_its_peers(group):
    moe = make_moe(make_exchange(group, dtype=F32, max_tokens=8))
    step = MoEStep(moe, [8, 3])

    def discard(x):
        moe(x)
        return x + 1

    with torch.no_grad():
        if group.rank == 0:
            assert_near_overall(moe(step.x, static=True), step.out, F32, "the result")
        else:
            compile_once(discard)(step.x)
    moe.exchange.check()


@pytest.mark.parametrize("outermost", ["compile", "checkpoint"])
@on_ranks(2)
def test_with_activation_checkpointing(group, outermost):
    moe = make_moe(make_exchange(group, dtype=F32, max_tokens=12))
    if outermost == "compile":
        call = compile_once(lambda x: checkpoint(moe, x, use_reentrant=False))
    else:
        call = functools.partial(checkpoint, compile_once(moe), use_reentrant=False)
    for step in routings(moe, [12, 5], 2):
        step.run(call)


@gpu_only
@on_ranks(2)
def test_reduce_overhead(group):
    moe = make_moe(make_exchange(group, dtype=F32, max_tokens=12))
    compiled = compile_once(moe, "inductor", mode="reduce-overhead")
    counters = torch._dynamo.utils.counters["inductor"]
    skips = counters["cudagraph_skips"]
    for step in routings(moe, [12, 12], 10):
        torch.compiler.cudagraph_mark_step_begin()
        step.run(compiled)
    assert counters["cudagraph_skips"] == skips
    moe.exchange.check()


def capture(work):
    """`work(static)` runs once beforehand, on the same stream, as torch asks."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        work(True)
    with torch.cuda.graph(graph, stream=stream):
        result = work(None)
    return graph, result


@gpu_only
@pytest.mark.parametrize("dtype", [torch.bfloat16, F32], ids=str)
@on_ranks(4)
def test_a_captured_step_replays_on_other_routings(group, dtype):
    moe, tokens = make_moe(make_exchange(group, dtype=dtype, max_tokens=12)), [12, 5, 0, 12]
    first = MoEStep(moe, tokens)
    x, grad = first.x, first.grad

    def work(static):
        moe.zero_grad()
        x.grad = None
        out = moe(x, static=static)
        out.backward(grad)
        return out.detach()

    graph, out = capture(work)
    for step in routings(moe, tokens, 20):
        x.detach().copy_(step.x.detach())
        grad.copy_(step.grad)
        moe.router.load.zero_()
        graph.replay()
        step.check(out, x.grad)
    moe.exchange.check()


@gpu_only
@on_ranks(2)
def test_graphs_of_several_sizes_replay_between_eager_calls(group):
    moe = make_moe(make_exchange(group, max_tokens=8))
    graphs, sizes = {}, [1, 2, 4, 8]

    @torch.no_grad()
    def decode(x, static):
        return moe(x, static=static, max_tokens=len(x))

    for size in sizes:
        x = MoEStep(moe, [size] * 2).x.detach()
        graphs[size] = x, *capture(functools.partial(decode, x))
    for seed, size in enumerate(random.Random(0).sample(sizes * 3, 12)):
        step, (x, graph, out) = MoEStep(moe, [size] * 2, seed), graphs[size]
        x.copy_(step.x.detach())
        graph.replay()
        step.run()
        assert_near_overall(out, step.out, moe.exchange.dtype, "the replay")
    moe.exchange.check()
