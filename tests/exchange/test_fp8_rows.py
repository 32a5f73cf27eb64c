"""Rows that travel as FP8: their values, their scales, and their gradient."""

import re

import pytest
import torch
from support import job, reference
from support.chains import ALL_LAYOUTS
from support.environment import fp8_dtype
from support.pool import on_ranks
from support.trips import DTYPES, Trip, assert_same, make_case, make_exchange, tracked

import ep

SCALE_LAYOUTS = ("row", "column", "ue8m0")
static_or_not = pytest.mark.parametrize("static", [False, True], ids=["planned", "static"])


def assert_strides(scales, scale_layout):
    if scale_layout == "row":
        assert scales.is_contiguous()
        return
    rows, words = scales.shape[-2:]
    step = -(-rows // 4) * 4
    assert scales.stride() == (step * words, 1, step)[-scales.ndim :]
    assert scales.data_ptr() % 16 == 0


def send_to_the_next_rank(exchange, x, **options):
    """All ranks give the same `x`, so each gets its own rows back, in order."""
    group = exchange.group
    expert = exchange.placement.index((group.rank + 1) % group.size)
    ids = torch.full((len(x), 1), expert, device=group.device)
    return exchange.dispatch(x.to(group.device), ids, capacity=len(x), **options)


@pytest.mark.parametrize("hidden", [7168, 2880, 131])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@on_ranks(2)
def test_values_scales_and_strides(group, dtype, hidden):
    exchange = make_exchange(
        group, hidden=hidden, dtype=dtype, num_experts=4, top_k=2, max_tokens=3
    )
    case = make_case(exchange, ids=[[[0, 3], [2, -1], [1, 0]], [[3, 2], [0, 0]]])
    for number, scale_layout in enumerate(SCALE_LAYOUTS):
        layout = ALL_LAYOUTS[(number + DTYPES.index(dtype)) % 3]
        for static in (False, True):
            trip = Trip(exchange, case, layout, static=static)
            batch = trip.check_fp8(ep.FP8(scale_layout=scale_layout))
            assert batch.x.dtype is fp8_dtype()
            assert_strides(batch.scales, scale_layout)


@on_ranks(2)
def test_columns_follow_the_rows_from_call_to_call(group):
    """Buffers are sized from the call before, and then trimmed."""
    exchange = make_exchange(group, hidden=640)
    for scale_layout in SCALE_LAYOUTS[1:]:
        for seed, layout in enumerate(["expert"] * 3 + ["padded"] * 3):
            trip = Trip(exchange, make_case(exchange, 30, seed=seed), layout)
            assert_strides(trip.check_fp8(ep.FP8(scale_layout=scale_layout)).scales, scale_layout)


@static_or_not
@on_ranks(2)
def test_every_finite_bf16_value_is_cast_as_torch_casts_it(group, static):
    for hidden in (128, 120):  # a GPU casts whole vectors, or else element by element
        with job.noting(f"hidden {hidden}"):
            cast_every_value(make_exchange(group, hidden=hidden, top_k=1, max_tokens=544), static)


def cast_every_value(exchange, static):
    hidden = exchange.hidden
    values = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16)
    values = values[values.isfinite()]

    # With the format's largest value in each block, every scale is 1.
    largest = torch.finfo(fp8_dtype()).max
    small = values[values.abs() <= largest]
    x = torch.nn.functional.pad(small, (0, -len(small) % (hidden - 1))).view(-1, hidden - 1)
    x = torch.nn.functional.pad(x, (0, 1), value=largest)
    batch = send_to_the_next_rank(exchange, x, quantize="fp8", static=static)
    assert batch.scales.eq(1).all()
    assert_same(batch.x.view(torch.uint8), x.to(fp8_dtype()).view(torch.uint8))

    x = values.view(-1, hidden)
    for pow2 in (False, True):
        batch = send_to_the_next_rank(exchange, x, quantize=ep.FP8(pow2=pow2), static=static)
        rows, scales = reference.quantize(x, pow2=pow2)
        assert_same(batch.scales, scales, "batch.scales")
        assert_same(batch.x.view(torch.uint8), rows.view(torch.uint8), "batch.x")


@static_or_not
@on_ranks(2)
def test_zeros_and_no_rows_at_all(group, static):
    exchange = make_exchange(group, hidden=200, top_k=1, max_tokens=3)
    for tokens in (3, 0):
        x = torch.zeros(tokens, 200, dtype=exchange.dtype)
        batch = send_to_the_next_rank(exchange, x, quantize="fp8", static=static)
        assert_same(batch.scales, torch.full((tokens, 2), 1e-4) / torch.finfo(fp8_dtype()).max)
        assert_same(batch.dequantize(), x)
        for scale_layout in SCALE_LAYOUTS:
            format = ep.FP8(scale_layout=scale_layout)
            batch = send_to_the_next_rank(exchange, x, quantize=format, static=static)
            assert_same(batch.dequantize(), x)


@static_or_not
@on_ranks(2)
def test_nan_stays_in_its_element_and_inf_in_its_block(group, static):
    for dtype, hidden in zip(DTYPES, (512, 384, 389), strict=True):
        exchange = make_exchange(group, hidden=hidden, top_k=1, dtype=dtype, max_tokens=4)
        clean = make_case(exchange, 4).x[0]
        clean[0, 130] = 0
        x = clean.clone()
        x[0, 130], x[1, 5], x[2, 300] = torch.nan, torch.inf, -torch.inf
        for scale_layout in SCALE_LAYOUTS:
            options = {"quantize": ep.FP8(scale_layout=scale_layout), "static": static}
            found, expected = (
                send_to_the_next_rank(exchange, rows, **options).dequantize().detach().cpu()
                for rows in (x, clean)
            )
            with job.noting(f"{dtype}, {scale_layout}"):
                assert not found[~x.isfinite()].isfinite().any()
                expected[0, 130] = torch.nan
                expected[1, :128], expected[2, 256:384] = found[1, :128], found[2, 256:384]
                assert_same(found, expected)


@static_or_not
@on_ranks(3)
def test_dequantize_passes_the_gradient_straight_through(group, static):
    exchange = make_exchange(group, hidden=300, max_tokens=9)
    for layout, scale_layout in zip(ALL_LAYOUTS, SCALE_LAYOUTS, strict=True):
        trip = Trip(exchange, make_case(exchange, [9, 0, 4]), layout, static=static)
        gradients = []
        for quantize in (None, ep.FP8(64, scale_layout=scale_layout)):
            x, weights = tracked(trip.x), tracked(trip.weights)
            batch = trip.dispatch(x=x, topk_weights=weights, quantize=quantize)
            values = batch.dequantize()
            torch.autograd.backward([values, batch.weights], [trip.y, batch.weights.detach()])
            gradients.append((x.grad, weights.grad))
        assert not batch.x.requires_grad and not batch.scales.requires_grad
        rows, scales = reference.quantize(trip.arrival.x, 64, pow2=scale_layout == "ue8m0")
        expected = rows.float() * scales.repeat_interleave(64, -1)[..., :300]
        trip.check_rows(values, expected.to(exchange.dtype), "the values")
        for plain, cast in zip(*gradients, strict=True):
            assert_same(cast, plain)


@static_or_not
@on_ranks(2)
def test_scales_with_any_strides_tell_their_own_format(group, static):
    exchange = make_exchange(group, hidden=1024, top_k=1, max_tokens=5)
    x = make_case(exchange, 5).x[0]
    for block, packed in [(128, False), (32, False), (1024, False), (128, True)]:
        rows, plain = reference.quantize(x, block, pow2=packed)
        values = (rows.float() * plain.repeat_interleave(block, -1)).to(exchange.dtype)
        scales = (reference.pack_exponents(plain) if packed else plain).to(group.device)
        wide = torch.cat([rows.view(torch.uint8)] * 2, 1).to(group.device).view(rows.dtype)
        for strided in (scales.T.contiguous().T, scales.repeat_interleave(2, 1)[:, ::2]):
            with job.noting(f"block {block}, {strided.dtype}, strides {strided.stride()}"):
                batch = send_to_the_next_rank(
                    exchange, wide[:, 1024:], scales=strided, static=static
                )
                assert_same(batch.x.view(torch.uint8), rows.view(torch.uint8), "batch.x")
                assert_same(batch.scales, scales, "batch.scales")
                assert_same(batch.dequantize(), values, "the values")


def test_a_wrong_format():
    for options, text in [
        ({"block": 0}, "block is 0"),
        ({"block": 128.0}, "block is 128.0"),
        ({"scale_layout": "rows"}, "scale_layout is 'rows'; it must be 'row'"),
    ]:
        with pytest.raises(ep.InputError, match=text):
            ep.FP8(**options)


@on_ranks(2)
def test_wrong_fp8_arguments(group):
    exchange = make_exchange(group, hidden=256)
    trip = Trip(exchange, make_case(exchange))
    rows, scales = (part.to(group.device) for part in reference.quantize(trip.x.cpu()))
    good = {"x": rows, "scales": scales, "quantize": "fp8"}
    mistakes = [
        ({"quantize": "int8"}, "quantize is 'int8'; it must be None, 'fp8' or an ep.FP8"),
        ({"quantize": True}, "quantize is True"),
        ({"scales": None}, f"x has dtype {fp8_dtype()}; it must be torch.bfloat16"),
        ({"x": trip.x}, "x, which has scales, has dtype torch.bfloat16"),
        ({"x": rows.view(torch.float8_e5m2)}, "x, which has scales, has dtype torch.float8_e5m2"),
        ({"scales": scales[1:]}, "scales has shape [8, 2]"),
        ({"scales": scales[:, :1]}, "scales has shape [9, 1]; it must be [9, 2]"),
        ({"scales": scales.half()}, "scales has dtype torch.float16"),
        ({"scales": scales.to("meta")}, "scales is on meta"),
        ({"scales": 1.0}, "scales is a float"),
        ({"quantize": ep.FP8(scale_layout="ue8m0")}, "scales has dtype torch.float32"),
    ]
    for number, (changes, text) in enumerate(mistakes):
        culprit = number % group.size
        with pytest.raises(ep.InputError, match=re.escape(f"on rank {culprit}: {text}")):
            trip.dispatch(**good | (changes if group.rank == culprit else {}))
        trip.check_result(trip.combine(trip.dispatch(**good)))


@static_or_not
@on_ranks(3)
def test_ranks_that_disagree_on_quantize(group, static):
    for other in (None, ep.FP8(block=32), ep.FP8(pow2=True)):
        exchange = make_exchange(group, max_tokens=9)
        trip = Trip(exchange, make_case(exchange), static=static)
        with pytest.raises(ep.PeerError, match=r"made another call.*FP8") as caught:
            trip.dispatch(quantize=other if group.rank == 1 else "fp8")
            exchange.check()
        assert caught.value.ranks == ((0, 2) if group.rank == 1 else (1,))
