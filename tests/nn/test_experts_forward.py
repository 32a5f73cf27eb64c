"""The expert layer against an f64 reference."""

import pytest
import torch
from layer_steps import make_layer, plain_swiglu
from support import job
from support.layers import ACTIVATIONS, assert_near, feed_forward
from support.pool import on_ranks
from support.trips import DTYPES, assert_same, make_case, make_exchange

import ep


def own_inputs(case, rank):
    weights = None if case.weights is None else case.weights[rank].sigmoid()
    return case.x[rank], case.ids[rank], weights


def call(experts, inputs, **options):
    device = experts.exchange.group.device
    return experts(*(None if tensor is None else tensor.to(device) for tensor in inputs), **options)


def check_layer(experts, weights, case, activation=ACTIVATIONS["swiglu"]):
    inputs = own_inputs(case, experts.exchange.group.rank)
    expected = feed_forward(weights, *inputs, activation)
    assert_near(call(experts, inputs), expected, experts.exchange.dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@on_ranks(1, 2, 4, 8)
def test_forward(group, dtype):
    exchange = make_exchange(group, num_experts=10, dtype=dtype)
    tokens = [70, 0, 3, 21, 1, 9, 0, 40][: group.size]
    for bias in (False, True):
        experts, weights = make_layer(exchange, bias=bias)
        for weighted in (True, False):
            with job.noting(f"bias={bias}, weighted={weighted}"):
                check_layer(experts, weights, make_case(exchange, tokens, weighted=weighted))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@on_ranks(2)
def test_odd_sizes(group, dtype):
    exchange = make_exchange(group, num_experts=5, hidden=37, top_k=2, dtype=dtype)
    for intermediate in (1, 19):
        for bias in (False, True):
            with job.noting(f"intermediate={intermediate}, bias={bias}"):
                check_layer(*make_layer(exchange, intermediate, bias), make_case(exchange, 30))


@on_ranks(4)
def test_empty_experts_and_ranks_without_experts(group):
    exchange = make_exchange(group, num_experts=6, top_k=1, placement=[1, 1, 1, 1, 3, 3])
    experts, weights = make_layer(exchange, bias=True)
    assert len(experts.down_proj) == [0, 4, 0, 2][group.rank]
    for ids in ([[3] * 10, [], [1], [3] * 7], [[]] * 4, [[-1], [5], [], [0, 4]]):
        check_layer(experts, weights, make_case(exchange, ids=ids))


@on_ranks(2)
def test_activations(group):
    exchange = make_exchange(group, dtype=torch.float32)
    case = make_case(exchange)
    for name, activation in ACTIVATIONS.items():
        check_layer(*make_layer(exchange, activation=name), case, activation)

    def squared(gate_up):
        return (gate_up[:, :48].relu() ** 2 - gate_up[:, 48:]).double()

    layer = make_layer(exchange, activation=squared)
    check_layer(*layer, case, lambda gate, up: gate.relu() ** 2 - up)


@on_ranks(2)
def test_f32_masters_compute_as_their_rounded_copies(group):
    exchange = make_exchange(group)
    masters, weights = make_layer(exchange, bias=True, dtype=torch.float32)
    rounded, _ = make_layer(exchange, bias=True)
    assert {parameter.dtype for parameter in masters.parameters()} == {torch.float32}
    case = make_case(exchange, 30)
    check_layer(masters, weights, case)
    inputs = own_inputs(case, group.rank)
    assert_same(call(masters, inputs), call(rounded, inputs))


@on_ranks(2)
def test_one_exchange_serves_several_layers(group):
    exchange = make_exchange(group)
    layers = [make_layer(exchange, size, seed=size) for size in (16, 80)]
    for seed, layer in enumerate(layers * 2):
        check_layer(*layer, make_case(exchange, 25, seed=seed))


@on_ranks(2)
def test_static_calls_can_be_smaller_and_report_overflow(group):
    exchange = make_exchange(group, max_tokens=40)
    rows = []

    def recording(gate_up):
        rows.append(len(gate_up))
        return ACTIVATIONS["swiglu"](*gate_up.chunk(2, 1))

    experts, weights = make_layer(exchange, activation=recording)
    case = make_case(exchange, ids=[[[0, 1, 8, 9]] * 5] * 2)  # 20 rows for each rank
    inputs = own_inputs(case, group.rank)
    for options in (
        {"static": True},
        {"static": True, "max_tokens": 5},
        {"static": True, "capacity": 21},
        {"max_tokens": 5, "capacity": 21},  # as in the eager calls of code that is also captured
    ):
        assert_near(
            call(experts, inputs, **options), feed_forward(weights, *inputs), exchange.dtype
        )
    assert rows == [320, 40, 21, 20]

    assert call(experts, inputs, static=True, capacity=19).isnan().all()
    with pytest.raises(ep.InputError, match="capacity"):
        exchange.check()
    check_layer(experts, weights, case)


@on_ranks(3)
def test_a_failure_between_the_two_calls_raises_on_all(group):
    exchange = make_exchange(group)
    experts, weights = make_layer(exchange)
    case = make_case(exchange)
    inputs = own_inputs(case, group.rank)

    def broken(gate_up):
        raise ZeroDivisionError("no good")

    failures = [
        ({"activation": broken}, "ZeroDivisionError: no good"),
        ({"activation": torch.relu}, "the activation's result has shape"),
        ({"device": "meta"}, "gate_up_proj is on meta"),
    ]
    for options, text in failures:
        sound = {"activation": plain_swiglu} if "activation" in options else {}
        faulty = ep.Experts(exchange, 48, **options if group.rank == 1 else sound)
        with pytest.raises(ep.Error, match=f"on rank 1: {text}"):
            call(faulty, inputs)
        check_layer(experts, weights, case)


@on_ranks(1)
def test_wrong_arguments(group):
    exchange = make_exchange(group)
    with pytest.raises(ep.InputError, match="exchange is a Group"):
        ep.Experts(group, 8)
    with pytest.raises(ep.InputError, match="intermediate is 0"):
        ep.Experts(exchange, 0)
    with pytest.raises(ep.InputError, match="activation is 'tanh'; it must be 'swiglu'"):
        ep.Experts(exchange, 8, activation="tanh")
    with pytest.raises(ep.InputError, match="bias is 'no'; it must be True or False"):
        ep.Experts(exchange, 8, bias="no")
    with pytest.raises(ep.InputError, match=r"dtype is torch\.int8; it must be a torch float type"):
        ep.Experts(exchange, 8, dtype=torch.int8)
    with pytest.raises(ep.InputError, match="quantize is 'int4'"):
        ep.Experts(exchange, 8, quantize="int4")
