"""Calls of layers with quantised weights, against an f64 reference."""

from unittest import mock

import pytest
import torch
from layer_steps import ExpertsStep, both_paths, compile_once, make_layer
from small_layers import FORMATS, HIDDEN, INTERMEDIATE, group_of, load_small
from support import job, reference
from support.capture import capture
from support.layers import ACTIVATIONS, assert_near, feed_forward
from support.pool import on_ranks
from support.trips import make_case, make_exchange

import ep
from ep.exchange import fp8
from ep.exchange.fp8 import native_dtype
from ep.gemm.quantized import Fp8Rows, Mxfp4Weights

all_formats = pytest.mark.parametrize("weight_format", FORMATS)


def own_inputs(exchange, tokens, seed=0):
    case, rank = make_case(exchange, tokens, seed=seed), exchange.group.rank
    return case.x[rank], case.ids[rank], case.weights[rank].sigmoid()


def on_device(exchange, inputs):
    return [tensor.to(exchange.group.device, copy=True) for tensor in inputs]


@all_formats
@pytest.mark.parametrize("name", ["swiglu", "relu2"])
@on_ranks(3)
def test_forward(group, weight_format, name):
    placement = [0, 2, 2, 0, 2]
    exchange = make_exchange(
        group, num_experts=5, hidden=HIDDEN, placement=placement, max_tokens=30
    )
    experts, weights = load_small(exchange, weight_format, bias=name == "swiglu", activation=name)
    inputs = own_inputs(exchange, [30, 5, 0])
    expected = feed_forward(weights, *inputs, ACTIVATIONS[name])
    for static, grad in ((False, True), (True, False)):
        with torch.set_grad_enabled(grad):
            found = experts(*on_device(exchange, inputs), static=static)
        assert_near(found, expected, exchange.dtype)


@pytest.mark.parametrize(
    ("quantize", "as_they_arrive"),
    [
        ("fp8", True),
        (ep.FP8(scale_layout="column", pow2=True), True),
        (ep.FP8(block=64), False),
        (ep.FP8(scale_layout="ue8m0"), True),
    ],
    ids=["row", "column", "block", "ue8m0"],
)
@on_ranks(2)
def test_fp8_rows(group, quantize, as_they_arrive):
    exchange = make_exchange(group, hidden=HIDDEN, max_tokens=20)
    x, ids, topk_weights = own_inputs(exchange, 20)
    # Eighths of the format's largest value, times a power of two, travel without a loss.
    largest = torch.finfo(native_dtype(group.device)).max
    x = (x.float().round().clamp(-4, 4) * 32).index_fill(1, torch.arange(0, HIDDEN, 64), largest)
    x[:, 128:] /= 4
    x = (x / 64).to(exchange.dtype)
    dequantize = job.cleanup.enter_context(
        mock.patch.object(fp8, "dequantize", wraps=fp8.dequantize)
    )
    for weight_format in FORMATS:
        experts, weights = load_small(exchange, weight_format, quantize=quantize)
        for static in (False, True):
            found = experts(*on_device(exchange, (x, ids, topk_weights)), static=static)
            assert_near(found, feed_forward(weights, x, ids, topk_weights), exchange.dtype)
    assert dequantize.call_count == (4 if as_they_arrive else 6)


@all_formats
@both_paths
@pytest.mark.parametrize("how", ["eager", "static", "compiled"])
@on_ranks(2)
def test_gradients_pass_through_frozen_weights(group, weight_format, activation, how):
    exchange = make_exchange(group, hidden=HIDDEN, max_tokens=20)
    layer = load_small(exchange, weight_format, bias=True, activation=activation)
    step = ExpertsStep(*layer, make_case(exchange, [20, 9]))
    step.run(compile_once(step.experts) if how == "compiled" else None, static=how == "static")
    assert step.x.grad.any()


@pytest.mark.parametrize("static", [False, True], ids=["dynamic", "static"])
@on_ranks(2)
def test_gradients_with_fp8_rows_and_weights(group, static):
    exchange = make_exchange(group, hidden=HIDDEN, max_tokens=20)
    layer = load_small(exchange, "fp8", quantize="fp8")

    def travel(x):
        rows = Fp8Rows(*reference.quantize(x.detach()))
        return rows.dequantize(x.dtype)

    ExpertsStep(*layer, make_case(exchange, [13, 20]), travel=travel).run(static=static)


@all_formats
@on_ranks(2)
def test_graphs_and_compiled_code(group, weight_format):
    exchange = make_exchange(group, hidden=HIDDEN, max_tokens=12)
    experts, weights = load_small(exchange, weight_format, bias=True)
    held = on_device(exchange, own_inputs(exchange, 12))
    with torch.no_grad():
        replay, compiled = capture(lambda: experts(*held, static=True)), compile_once(experts)
        for seed in (1, 2):
            inputs = own_inputs(exchange, 12, seed)
            for tensor, value in zip(held, inputs, strict=True):
                tensor.copy_(value)
            for found in (replay(), compiled(*held)):
                assert_near(found, feed_forward(weights, *inputs), exchange.dtype)
    exchange.check()


@on_ranks(2)
def test_fp8_rows_under_inductor(group):
    exchange = make_exchange(group, hidden=HIDDEN, max_tokens=12)
    experts, _ = load_small(exchange, "fp8", quantize=ep.FP8(scale_layout="column"))
    inputs = on_device(exchange, own_inputs(exchange, [12, 3]))
    out = compile_once(experts, "inductor")(*inputs)
    assert torch.equal(out, experts(*inputs, static=True))


@pytest.mark.parametrize(("weight_format", "loss"), [("fp8", 0.07), ("int4", 0.3), ("mxfp4", 0.3)])
@on_ranks(2)
def test_a_converted_layer_stays_near_its_original(group, weight_format, loss):
    exchange = make_exchange(group, hidden=HIDDEN)
    experts, weights = make_layer(exchange, INTERMEDIATE, bias=True)
    before = sum(parameter.nbytes for parameter in experts.parameters())
    assert experts.quantize_weights(weight_format, group_of(weight_format)) is experts
    after = sum(parameter.nbytes for parameter in experts.parameters())
    assert after < before * {"fp8": 0.51, "int4": 0.28, "mxfp4": 0.28}[weight_format]
    inputs = own_inputs(exchange, 40)
    found, expected = experts(*on_device(exchange, inputs)), feed_forward(weights, *inputs)
    assert (found.cpu() - expected).norm() < loss * expected.norm()


def test_mxfp4_rounds_to_nearest_even_and_clips_nothing():
    given = [0.25, 0.26, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 5.1, 6]
    expected = [0, 0.5, 1, 1, 2, 2, 4, 4, 6, 6]
    weights = torch.zeros(4, 32)
    weights[0, :10], weights[1, :10] = torch.tensor(given), -torch.tensor(given) / 1024
    weights[2, 0] = 6.1
    found = Mxfp4Weights.quantize(weights)
    assert found.scales[:3, 0].tolist() == [127, 117, 128]
    values = found.dequantize(torch.float32)
    assert values[0, :10].tolist() == (-1024 * values[1, :10]).tolist() == expected
    assert values[2, 0] == 6
    assert not values[3].any()
