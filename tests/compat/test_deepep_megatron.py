"""megatron-core's own dispatcher, unmodified, on the drop-in."""

import contextlib
import importlib
import sys
import types
import warnings
from unittest import mock

import pytest
import torch
from drop_in import EXPERTS, TOP_K, Inputs, assert_close, deep_ep, expert, process_group
from support import job
from support.pool import Pool, on_ranks


@pytest.fixture(scope="module")
def pool(shared_gpu):
    """Of its own, so that what Megatron imports and sets stays away from the other tests."""
    with contextlib.closing(Pool(2)) as pool:
        yield pool


def make_dispatcher(group, dtype):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of optional packages
        moe = importlib.import_module("megatron.core.transformer.moe.token_dispatcher")
    calls = sys.modules["megatron.core.transformer.moe.fused_a2a"]
    assert calls.Buffer is deep_ep.Buffer
    job.cleanup.enter_context(mock.patch.object(calls, "_buffer", None))
    job.cleanup.enter_context(torch.compiler.set_stance("force_eager"))  # compiling takes long
    config = moe.TransformerConfig(
        num_layers=1,
        hidden_size=64,
        num_attention_heads=1,
        params_dtype=dtype,
        num_moe_experts=EXPERTS,
        moe_ffn_hidden_size=64,
        moe_router_topk=TOP_K,
        moe_router_dtype="fp32",
        expert_model_parallel_size=group.size,
        add_bias_linear=False,
        moe_token_dispatcher_type="flex",
        moe_flex_dispatcher_backend="deepep",
    )
    ranks, local = process_group(group), EXPERTS // group.size
    groups = types.SimpleNamespace(ep=ranks, tp_ep=ranks, expt_tp=None)
    experts = list(range(group.rank * local, (group.rank + 1) * local))
    return moe.MoEFlexTokenDispatcher(local, experts, config, groups)


def route(logits):
    best = logits.topk(TOP_K)
    probs = torch.zeros_like(logits).scatter(1, best.indices, best.values.softmax(1))
    return probs > 0, probs


def layer(dispatcher, x, logits, gains, overlap):
    """The calls of Megatron's MoELayer, around our own experts."""
    rows, probs = dispatcher.dispatch_preprocess(x[:, None], *route(logits))
    rows, probs = dispatcher.token_dispatch(rows, probs, overlap, overlap)
    rows, counts, probs = dispatcher.dispatch_postprocess(rows, probs)
    numbers = torch.tensor(dispatcher.local_expert_indices).repeat_interleave(counts).to(x.device)
    y = (expert(rows, numbers) * gains[numbers] * probs[:, None]).to(x.dtype)
    summed = dispatcher.token_combine(dispatcher.combine_preprocess(y), overlap, overlap)
    return dispatcher.combine_postprocess(summed)[:, 0]


def dense_layer(x, logits, gains):
    answers = expert(x[:, None], torch.arange(EXPERTS, device=x.device)) * gains
    return (answers * route(logits)[1][:, :, None]).sum(1)


@on_ranks(2)
@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.05)])
def test_forward_and_backward(group, overlap, dtype, tolerance):
    dispatcher = make_dispatcher(group, dtype)
    inputs = Inputs(group, tokens=[19, 11], hidden=64, dtype=dtype)
    generator = torch.Generator().manual_seed(0)
    gains = inputs.here(torch.rand(EXPERTS, 64, generator=generator) + 0.5)
    logits = inputs.here(torch.randn(len(inputs.x), EXPERTS, generator=generator))

    def run(function):
        """Two layers, so that two handles are alive."""
        x, *shared = (t.clone().requires_grad_() for t in (inputs.x, logits, gains))
        out = function(function(x, *shared).to(dtype), -shared[0], shared[1])
        out.backward(inputs.bias.to(out.dtype))
        return out, x.grad, shared[0].grad, sum(job.gather(shared[1].grad.cpu()))

    found = run(lambda *tensors: layer(dispatcher, *tensors, overlap))
    for ours, expected in zip(found, run(dense_layer), strict=True):
        assert expected.abs().max() > 0.1
        assert_close(ours.flatten(), expected.flatten(), tolerance)
