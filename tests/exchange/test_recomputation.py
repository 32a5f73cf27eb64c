"""Activation checkpointing around the exchange's calls."""

import functools

import pytest
import torch
from support.chains import Chain, experts, make_small_exchange
from support.pool import on_ranks
from support.trips import assert_same, make_case
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import ep

every_mode = pytest.mark.parametrize("mode", ["reentrant", "non-reentrant", "selective"])


def checkpointed(function, mode):
    options = {"use_reentrant": mode == "reentrant"}
    if mode == "selective":
        saved = list(ep.COMMUNICATION_OPS)
        options["context_fn"] = functools.partial(create_selective_checkpoint_contexts, saved)
    return functools.partial(checkpoint, function, **options)


def with_traffic(chain, case, forward):
    before = sum(chain.exchange.traffic())
    outcome = chain.run(case, forward)
    return outcome, sum(chain.exchange.traffic()) - before


@every_mode
@on_ranks(2)
def test_the_same_gradients_and_only_a_selective_checkpoint_sends_nothing_again(group, mode):
    exchange = make_small_exchange(group)
    case = make_case(exchange)
    for layout in ("expert", "rank"):
        for static in (False, True):
            chain = Chain(exchange, layout=layout, static=static)
            expected, usual = with_traffic(chain, case, None)
            outcome, moved = with_traffic(chain, case, checkpointed(chain.forward, mode))
            for found, wanted, name in zip(outcome, expected, outcome._fields, strict=True):
                assert_same(found, wanted, name)
            assert usual > 0
            assert moved == usual if mode == "selective" else moved > usual


@every_mode
@on_ranks(2)
def test_an_idle_rank_skips_its_experts(group, mode):
    """It saves fewer tensors than its peer, yet must recompute the same calls at the same time."""
    exchange = make_small_exchange(group)
    chain = Chain(exchange)

    def forward(x, ids, weights, gain):
        batch = exchange.dispatch(x, ids, weights)
        if len(batch.x):
            y, row_weights = experts(batch, gain)
        else:
            y, row_weights = x.new_empty(0, exchange.hidden), x.new_empty(0)
        return exchange.combine(y, batch.route, weights=row_weights)

    for idle_tokens in ([], [[2, 0, 1]]):
        case = make_case(exchange, ids=[[[0, 1, -1], [3, 3, 2]], idle_tokens])
        inputs = chain.inputs(case)
        outcome = chain.step(inputs, checkpointed(forward, mode))
        if group.rank == 1:
            outcome = outcome._replace(gain_grad=torch.zeros_like(inputs.gain))
        chain.check(case, outcome)
    chain.run(make_case(exchange))


@every_mode
@on_ranks(2)
def test_a_checkpoint_around_an_fp8_dispatch(group, mode):
    exchange = make_small_exchange(group)
    chain = Chain(exchange)
    inputs = chain.inputs(make_case(exchange))

    def forward(x, ids, weights, gain):
        batch = exchange.dispatch(x, ids, weights, quantize="fp8")
        y = (batch.dequantize() * gain[0]).tanh()
        return exchange.combine(y, batch.route, weights=batch.weights)

    expected = chain.step(inputs, forward)
    for pair in zip(chain.step(inputs, checkpointed(forward, mode)), expected, strict=True):
        assert_same(*pair)
