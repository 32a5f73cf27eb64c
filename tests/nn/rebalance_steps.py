"""A layer whose first rank gets all the load, and steps that serve or train it."""

import torch
from layer_steps import ExpertsStep, make_layer
from support.layers import assert_near_overall
from support.trips import make_case
from test_replicas import balancing, skewed

F32 = torch.float32


def on_first_rank(exchange, tokens=60):
    """Experts 0 to 3 get all slots."""
    ids = [[token % 2, 2 + token % 2] for token in range(tokens)]
    return make_case(exchange, ids=[ids] * exchange.group.size)


def crowded(group, replicas=0, settings=None, **options):
    exchange = balancing(group, replicas, top_k=2, **settings or {})
    return ExpertsStep(*make_layer(exchange, bias=True, **options), on_first_rank(exchange))


def serve(step, call=None, **options):
    with torch.no_grad():
        return (step.experts if call is None else call)(
            step.x, step.ids, step.topk_weights, **options
        )


def assert_serves(step, call=None, **options):
    assert_near_overall(serve(step, call, **options), step.expected["out"], step.x.dtype)


def train(step, optimizer, steps, before_step=lambda number: None):
    losses = []
    for number in steps:
        case = skewed(step.experts.exchange, 60, number // 15)
        ids = case.ids[step.experts.exchange.group.rank].to(step.x.device)
        losses.append((step.experts(step.x, ids, step.topk_weights) - step.grad).square().mean())
        losses[-1].backward()
        before_step(number)
        optimizer.step()
        optimizer.zero_grad()
    return torch.stack(losses).detach()


def trained(group, kind=torch.optim.AdamW, **options):
    step = crowded(group, settings={"dtype": F32})
    return step, kind(step.experts.parameters(), lr=0.01, **options)
