"""One rank passes something wrong: all raise, name it, and go on."""

import re

import pytest
import torch
from support import job
from support.pool import on_ranks
from support.trips import LAYOUTS, Trip, make_case, make_exchange

import ep


def raises_input_error(text):
    return pytest.raises(ep.InputError, match=re.escape(text))


def test_error_classes():
    assert issubclass(ep.InputError, ep.Error)
    assert issubclass(ep.InputError, ValueError)
    assert issubclass(ep.PeerError, ep.Error)


@on_ranks(1, 2, 4, 8)
def test_expert_number_out_of_range(group):
    exchange = make_exchange(group, num_sms=2)
    culprit = group.size - 1
    wrong_ids = [(16, torch.int32), (-2, torch.int32), (16, torch.int64), (2**32, torch.int64)]
    for layout in LAYOUTS:
        trip = Trip(exchange, make_case(exchange, 300), layout)
        for value, dtype in [*wrong_ids, (2**32 - 1, torch.int64)]:
            ids = trip.ids.to(dtype, copy=True)
            if group.rank == culprit:
                ids[200, 1] = ids[299, 3] = value
            with raises_input_error(
                f"on rank {culprit}: topk_idx[200, 1] is {value}; it must be an expert from 0 to 15"
            ):
                trip.dispatch(topk_idx=ids)
            trip.check_result(trip.combine(trip.dispatch()))
        trip.run()


@on_ranks(2, 4)
def test_wrong_dispatch_argument(group):
    exchange = make_exchange(group)
    for layout in LAYOUTS:
        trip = Trip(exchange, make_case(exchange), layout)
        x, ids, weights = trip.x, trip.ids, trip.weights
        mistakes = [
            ("x", None, "x is a NoneType; it must be a tensor"),
            ("x", x[:, :63], "x has shape [9, 63]; it must be [any, 64]"),
            ("x", x[None], "x has shape [1, 9, 64]"),
            ("x", x.float(), "x has dtype torch.float32; it must be torch.bfloat16"),
            ("x", x.to("meta"), f"x is on meta; it must be on {group.device}"),
            ("x", x.cpu().to_sparse(), "x is a sparse"),
            ("x", x[:1].expand(2**30, 64), f"x has {2**30} rows; this exchange's limit is"),
            ("topk_idx", ids[:8], "topk_idx has shape [8, 4]; it must be [9, 4]"),
            ("topk_idx", ids[:, :3], "topk_idx has shape [9, 3]; it must be [9, 4]"),
            ("topk_idx", ids.short(), "topk_idx has dtype torch.int16; it must be torch.int32 or"),
            ("topk_idx", ids.tolist(), "topk_idx is a list"),
            ("topk_weights", weights[:, 0], "topk_weights has shape [9]; it must be [9, 4]"),
            ("topk_weights", ids, "topk_weights has dtype torch.int64; it must be a float type"),
            ("layout", "tokens", "layout is 'tokens'; it must be 'expert'"),
            ("align", 0, "align is 0; it must be an integer from 1 to"),
            ("align", 2.0, "align is 2.0"),
        ]
        if layout == "rank":
            mistakes.append(("align", 8, "align is 8; in rank layout it must be 1"))
        for number, (name, value, text) in enumerate(mistakes):
            culprit = number % group.size
            with job.noting(text):
                with raises_input_error(f"dispatch failed on rank {culprit}: {text}"):
                    trip.dispatch(**{name: value} if group.rank == culprit else {})
                trip.run()


@on_ranks(2, 4, 8)
def test_wrong_combine_argument(group):
    exchange, other = make_exchange(group), make_exchange(group)
    for layout in LAYOUTS:
        case = make_case(exchange, 20)
        trip = Trip(exchange, case, layout)
        batch = trip.dispatch()
        foreign = Trip(other, case, layout).dispatch().route
        y, x = trip.y, trip.x
        rows = job.gather(len(y))
        both = x.new_zeros(len(y) + len(x), 64)
        mistakes = [
            ({"route": foreign}, "route comes from another exchange"),
            ({"route": batch}, "route is a Batch"),
            ({"y": y[1:]}, "y has shape [{fewer}, 64]; it must be [{rows}, 64]"),
            ({"y": y.half()}, "y has dtype torch.float16; it must be torch.bfloat16"),
            ({"y": y.to("meta")}, "y is on meta"),
            ({"weights": trip.y_weights[1:]}, "weights has shape [{fewer}]; it must be [{rows}]"),
            ({"bias": x[0]}, "bias has shape [64]; it must be [20, 64]"),
            ({"bias": x.float()}, "bias has dtype torch.float32"),
            ({"out": x[1:]}, "out has shape [19, 64]; it must be [20, 64]"),
            ({"out": x.clone().requires_grad_()}, "out requires a gradient"),
            ({"y": both[: len(y)], "out": both[len(y) - 1 : -1]}, "out shares memory with y"),
        ]
        if layout == "rank":
            text = "weights has shape [{rows}, 4]; it must have one value a row"
            mistakes.append(({"weights": batch.weights}, text))
        for number, (changes, template) in enumerate(mistakes):
            culprit = number % group.size
            text = template.format(rows=rows[culprit], fewer=rows[culprit] - 1)
            with job.noting(text):
                with raises_input_error(f"combine failed on rank {culprit}: {text}"):
                    trip.combine(batch, **changes if group.rank == culprit else {})
                trip.check_result(trip.combine(batch))


@on_ranks(4)
def test_every_rank_at_fault_is_named(group):
    exchange = make_exchange(group)
    trip = Trip(exchange, make_case(exchange))
    changes = [{"align": 0}, {}, {"align": 0}, {"topk_idx": torch.full_like(trip.ids, 99)}]
    with raises_input_error("on ranks 0, 2: align is 0") as caught:
        trip.dispatch(**changes[group.rank])
    assert "on rank 3: topk_idx[0, 0] is 99" in str(caught.value)
    exchange.check()
    trip.run()


@on_ranks(2)
def test_mistakes_that_concern_one_rank_alone(group):
    exchange = make_exchange(group)
    trip = Trip(exchange, make_case(exchange))
    batch = trip.dispatch()
    if group.rank == 0:
        with raises_input_error("route is a Batch"):
            exchange.empty(batch)
        with pytest.raises(TypeError, match="weights"):
            exchange.combine(trip.y, batch.route)
    trip.check_result(trip.combine(batch))
