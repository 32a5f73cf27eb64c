"""Layers with precision="fp8", and sums that travel back as FP8."""

import functools
import random
from unittest import mock

import fp8_reference
import pytest
import torch
from layer_steps import (
    ExpertsStep,
    all_results,
    assert_all_same,
    both_paths,
    compile_once,
    make_layer,
    normal,
    plain_swiglu,
)
from support import job, topology
from support.capture import capture
from support.environment import ON_GPU, gpu_only, one_node
from support.layers import ACTIVATIONS
from support.pool import on_ranks
from support.trips import assert_same, make_case, make_exchange
from test_experts_overlap import both_kinds, both_savings, with_links
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import ep
from ep.exchange.fp8 import native_dtype
from ep.gemm import casts, chunks, plans
from ep.gemm.problems import is_quantized

F32 = torch.float32
NAMES = ("out", "x", "topk_weights")


def named_results(step, **options):
    names = *NAMES, *dict(step.experts.named_parameters())
    return dict(zip(names, all_results(step, **options), strict=True))


def assert_close(found, expected, bound=0.12):
    """By norm, since a value that lies between two of FP8 may go to either."""
    for name, value in found.items():
        error = (value.cpu().double() - expected[name]).norm()
        assert error <= bound * expected[name].norm(), (
            f"{name} is off by {error / value.norm():.3f}"
        )


def fp8_step(exchange, tokens, intermediate=48, **options):
    layer = make_layer(exchange, intermediate, **{"precision": "fp8"} | options)
    function = options.get("activation", "swiglu")
    reference = ACTIVATIONS[function if isinstance(function, str) else "swiglu"]
    return ExpertsStep(*layer, make_case(exchange, tokens), reference)


@pytest.mark.parametrize("magnitude", [1, 1e-12])
@on_ranks(1, 3)
def test_the_recipe(group, magnitude):
    exchange = with_links(group, dtype=F32, hidden=272, num_experts=5, top_k=3)
    layer, tokens = make_layer(exchange, 144, precision="fp8"), [300, 0, 41][: group.size]
    step = ExpertsStep(*layer, case := make_case(exchange, tokens))
    step.grad *= magnitude
    inputs = (torch.cat(part) for part in (case.x, case.ids, case.weights))
    grad = normal((sum(tokens), 272), 1) * magnitude
    expected = fp8_reference.step(layer[1], *inputs, grad, native_dtype(group.device))
    own = slice(sum(tokens[: group.rank]), sum(tokens[: group.rank + 1]))
    expected = {k: v[own if k in NAMES else exchange.local_experts] for k, v in expected.items()}
    assert_close(named_results(step), expected, 0.01 if ON_GPU else 0.002)


@both_paths
@on_ranks(1)
def test_every_gemm_multiplies_fp8(group, activation):
    step = fp8_step(with_links(group), 20, activation=activation)
    with mock.patch.object(plans, "run", wraps=plans.run) as run:
        assert_close(named_results(step), step.expected)
    gemms = [call.args[0] for call in run.call_args_list]
    assert len(gemms) == 6
    assert all(is_quantized(gemm) and not torch.is_tensor(gemm.x) for gemm in gemms)


@on_ranks(2, 4)
def test_random_shapes_and_routings(group):
    draw = random.Random(group.size)
    for _ in range(3 if ON_GPU else 10):  # a GPU compiles for each
        experts, top_k = draw.choice([1, 3, 8, 40]), draw.choice([1, 2, 5, 9])
        settings = {"num_experts": experts, "top_k": top_k, "hidden": draw.choice([8, 75, 272])}
        placement = [draw.randrange(group.size) for _ in range(experts)]
        tokens = [draw.choice([0, 30, 150]) for _ in range(group.size)]
        activation = draw.choice(["swiglu", "relu2", "situ", plain_swiglu])
        options = {"bias": draw.random() < 0.5, "activation": activation}
        options["recompute_dispatch"] = activation is not plain_swiglu and draw.random() < 0.5
        with job.noting(f"{settings}, {placement}, {tokens}, {options}"):
            exchange = with_links(group, **settings, placement=placement, max_tokens=150)
            step = fp8_step(exchange, tokens, draw.choice([24, 136]), **options)
            for static in (False, True):
                assert_close(named_results(step, static=static), step.expected, 0.16)


@pytest.mark.parametrize("sums", [False, True], ids=["plain sums", "FP8 sums"])
@on_ranks(1, 3)
def test_every_way_of_moving_rows_gives_the_same_bits(group, sums):
    exchange = with_links(group, hidden=272, max_tokens=70)
    step = fp8_step(exchange, [70, 0, 41][: group.size], bias=True, quantize_combine=sums)
    expected = all_results(step)
    job.cleanup.enter_context(mock.patch.object(chunks, "LEAST_BYTES", 1 << 30))
    for exchange._communicator.has_links in (True, False):
        for step.experts.recompute_dispatch in (False, True):
            for static in (False, True):
                assert_all_same(all_results(step, static=static), expected)
                with torch.no_grad():
                    out = step.experts(step.x, step.ids, step.topk_weights, static=static)
                assert_same(out, expected[0])


@one_node
@both_savings
@on_ranks(2)
def test_other_engines_overlap_in_chunks(group, again):
    options = {"engine": "triton" if ON_GPU else "cpu", "recompute_dispatch": again}
    step = fp8_step(with_links(group), [70, 9], quantize_combine=True, **options)
    job.cleanup.enter_context(mock.patch.object(chunks, "LEAST_BYTES", 0))
    with mock.patch.object(chunks, "_parts", wraps=chunks._parts) as parts:
        assert_close(named_results(step), step.expected)
    assert parts.call_count == 3 + again


@both_savings
@both_kinds
@pytest.mark.parametrize("where", ["exact", "2x2"])
@on_ranks(4)
def test_calls_that_move_their_own_rows(group, where, static, again):
    if where != "exact":
        group = topology.regroup(group, where)
    exchange = with_links(group, exact=where == "exact", max_tokens=30)
    exchange._layer.split_above = 16
    options = {"recompute_dispatch": again, "quantize_combine": where != "exact"}
    step = fp8_step(exchange, [30, 0, 3, 21], bias=True, **options)
    found = named_results(step, static=static)
    assert_close(found, step.expected)
    with torch.no_grad():
        assert_same(step.experts(step.x, step.ids, step.topk_weights, static=static), found["out"])


@one_node
@both_savings
@on_ranks(2)
def test_what_is_kept(group, again):
    exchange = with_links(group, hidden=256, top_k=8)
    step = fp8_step(exchange, 40, 128, recompute_dispatch=again)
    batch, saved = exchange.dispatch(step.x.detach(), step.ids), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t), lambda t: t):
        step.experts(step.x, step.ids, step.topk_weights)
    rows = 40 * 512 if again else int(batch.rank_counts.sum()) * 272
    kept = [t.nbytes for t in saved if t.dim() == 2 and t.itemsize <= 2]
    assert sorted(kept) == [rows, len(batch.x) * 272]


@pytest.mark.parametrize("parallel", [False, True])
@on_ranks(2)
def test_weights_are_cast_once_a_step(group, parallel):
    step = fp8_step(with_links(group), 20, dtype=F32)
    mesh = DeviceMesh.from_group(job.subgroups[2], group.device.type)
    model = ep.parallelize(step.experts, mesh) if parallel else step.experts
    optimizer, losses = torch.optim.AdamW(model.parameters(), 0.01), []
    with mock.patch.object(casts, "to_weights", wraps=casts.to_weights) as made:
        for _ in range(3):
            for _ in range(4):
                loss = model(step.x, step.ids, step.topk_weights).float().square().mean()
                loss.backward()
            assert {p.grad.dtype for p in model.parameters()} == {F32}
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
    assert made.call_count == 3 * 4  # two projections, each both ways round
    assert losses == sorted(losses, reverse=True) and losses[2] < 0.8 * losses[0]


@on_ranks(2)
def test_quantising_the_weights_changes_no_bit(group):
    step = fp8_step(with_links(group, hidden=272), 20, 144)
    expected = all_results(step)[:3]
    step.experts.quantize_weights("fp8")
    out = step.experts(step.x, step.ids, step.topk_weights)
    found = torch.autograd.grad(out, (step.x, step.topk_weights), step.grad)
    assert_all_same([out.detach(), *found], expected)


@on_ranks(2)
def test_parameters_in_f64(group):
    step = fp8_step(with_links(group, hidden=272), 20, 144)
    expected = all_results(step)[:3]
    step.experts.double()
    for _ in range(2):  # the second call finds the casts in the cache
        assert_all_same(all_results(step)[:3], expected)


@on_ranks(2)
def test_transposed_weights(group):
    step = fp8_step(with_links(group), 20)
    expected = named_results(step)
    for name, value in list(step.experts.named_parameters()):
        setattr(step.experts, name, torch.nn.Parameter(value.detach().mT.contiguous().mT))
    found = named_results(step)
    assert_close(found, {name: value.cpu().double() for name, value in expected.items()}, 0.01)
    assert found["down_proj"].mT.is_contiguous()


@on_ranks(2)
def test_selective_checkpointing(group):
    step = fp8_step(with_links(group), 20)
    policy = functools.partial(create_selective_checkpoint_contexts, list(ep.COMMUNICATION_OPS))
    inputs = step.x, step.ids, step.topk_weights
    out = checkpoint(step.experts, *inputs, use_reentrant=False, context_fn=policy)
    found = torch.autograd.grad(
        out, (step.x, step.topk_weights, *step.experts.parameters()), step.grad
    )
    assert_all_same([out.detach(), *found], all_results(step))


@both_paths
@both_kinds
@on_ranks(2)
def test_compiled(group, static, activation):
    step = fp8_step(with_links(group, max_tokens=20), [20, 0], dtype=F32, activation=activation)
    expected, experts = all_results(step, static=static), step.experts
    step.experts = compile_once(experts)
    assert_all_same(all_results(step, static=static), expected)


@gpu_only
@on_ranks(2)
def test_a_captured_step_follows_its_routing_and_its_weights(group):
    step = fp8_step(with_links(group, max_tokens=200), 200, quantize_combine=True)
    replay = capture(functools.partial(all_results, step, static=True))
    for ids in (step.ids.flip(0), torch.full_like(step.ids, -1), step.ids % 3):
        step.ids.copy_(ids)
        step.experts.down_proj.detach()[0, 1, 1] += 1
        assert_all_same(replay(), all_results(step))


@pytest.mark.parametrize("value", [torch.inf, torch.nan])
@on_ranks(2)
def test_an_overflowing_gradient_shows(group, value):
    """A GradScaler skips the step only if it does."""
    exchange = with_links(group, dtype=torch.float16)
    step = fp8_step(exchange, 20, quantize_combine=True)
    step.ids[3] = torch.arange(exchange.top_k) * 4 + 1
    step.grad[3, 5] = value
    found = named_results(step)
    assert not any(found[name].isfinite().all() for name in ("x", "gate_up_proj", "down_proj"))
    assert found["x"][4:].isfinite().all()


def check_fp8_sums(group, dtype, static, hidden=400, top_k=6):
    """Against each rank's own sum, which a call with its slots alone gives."""
    exchange = with_links(group, dtype=dtype, hidden=hidden, top_k=top_k, max_tokens=20)
    step = fp8_step(exchange, [20, 7, 0, 9][: group.size], precision=None)
    fp8, nodes = native_dtype(group.device), group._nodes
    homes = torch.tensor(exchange.placement, device=group.device)[step.ids.long()]
    bias = normal(step.x.shape, 3, dtype).to(group.device)

    def run(ids, **options):
        with torch.no_grad():
            return step.experts(step.x, ids, step.topk_weights, static=static, **options)

    parts = [run(torch.where(homes == rank, step.ids, -1)).cpu() for rank in range(group.size)]
    step.experts.quantize_combine = True
    found, expected = run(step.ids, shared=lambda _: bias).cpu(), bias.cpu().double()
    for node in set(nodes):
        own = (part for part, home in zip(parts, nodes, strict=True) if home == node)
        total = sum(fp8_reference.by_row(part, fp8) for part in own)
        expected += total if node == nodes[group.rank] else fp8_reference.by_row(total, fp8)
    assert_close({"out": found}, {"out": expected}, 1e-6 if dtype is F32 else 0.015)


@both_kinds
@pytest.mark.parametrize("nodes", ["1x4", "2x2"])
@pytest.mark.parametrize("dtype", [F32, torch.bfloat16, torch.float16], ids=str)
@on_ranks(4)
def test_fp8_sums(group, dtype, nodes, static):
    check_fp8_sums(topology.regroup(group, nodes), dtype, static)


@on_ranks(2)
def test_ranks_that_disagree_raise(group):
    for name, value in (("precision", "fp8"), ("quantize_combine", True)):
        step = fp8_step(with_links(group), 20, precision=None)
        if group.rank:
            setattr(step.experts, name, value)
        with pytest.raises(ep.PeerError, match="FP8"):
            all_results(step)


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({}, {"precision": "fp4"}, "precision is 'fp4'; it must be None or 'fp8'"),
        ({}, {"precision": "fp8", "weight_format": "mxfp4"}, "the weights are mxfp4"),
        ({}, {"precision": "fp8", "quantize": ep.FP8(64)}, "a format of its own"),
        ({}, {"quantize_combine": 1}, "quantize_combine is 1"),
        ({}, {"quantize_combine": True, "activation": plain_swiglu}, "one that the GEMMs fuse"),
        ({"exact": True}, {"quantize_combine": True}, "the exchange is exact"),
        ({"hidden": 40}, {"quantize_combine": True}, "hidden is 40; it must be a multiple of 16"),
    ],
)
@on_ranks(1)
def test_refusals(group, settings, options, message):
    with pytest.raises(ep.InputError, match=message):
        ep.MoE(make_exchange(group, **settings), 32, **options)


@on_ranks(1)
def test_four_bits_are_refused_before_anything_changes(group):
    experts = ep.Experts(make_exchange(group), 32, precision="fp8")
    with pytest.raises(ep.InputError, match="the weights are int4"):
        experts.quantize_weights("int4", 32)
    assert experts.weight_format is None
