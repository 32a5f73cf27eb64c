"""The low-latency calls of the drop-in's V1 Buffer."""

import pytest
import torch
from drop_in import EXPERTS, Inputs, assert_close, deep_ep, exchanges_of, expert, moe, v1_buffer
from support import reference
from support.capture import capture
from support.environment import ON_GPU
from support.pool import on_ranks
from support.trips import assert_same

import ep

MOST = 16
WAITS = [{}, {"async_finish": True}, {"return_recv_hook": True}]


def arrival_of(inputs, most=MOST):
    return inputs.arrival("padded", static=True, capacity=inputs.group.size * most)


def finish(event, hook):
    (hook or event.current_stream_wait)()


def send(buffer, inputs, most=MOST, **options):
    *results, event, hook = buffer.low_latency_dispatch(
        inputs.x, inputs.ids, most, EXPERTS, **{"use_fp8": False} | options
    )
    finish(event, hook)
    return results


def expected_sum(inputs, weights=None):
    return inputs.summed("padded", weights=weights or inputs.case.weights, exact=True)


@on_ranks(1, 2, 3, 8)
@pytest.mark.parametrize("waits", WAITS, ids=str)
def test_round_trip(group, waits):
    buffer, inputs = v1_buffer(group, low_latency_mode=True), Inputs(group)
    arrival, stats = arrival_of(inputs), inputs.here(torch.ones(inputs.local, dtype=torch.int32))
    rows, counts, handle = send(buffer, inputs, cumulative_local_expert_recv_stats=stats, **waits)
    assert_same(rows.cpu()[arrival.defined], arrival.x[arrival.defined])
    assert_same(counts, arrival.counts)
    assert_same(stats, arrival.counts + 1)

    source_tokens, ranges, *sizes = handle
    assert sizes == [MOST, inputs.x.shape[1], EXPERTS]
    assert_same(source_tokens, arrival.source_token.int())
    for rank in range(group.size):
        assert_same(ranges[:, rank] & 0xFFFFFFFF, (arrival.source_rank == rank).sum(1))
        assert_same(ranges[:, rank] >> 32, (arrival.defined & (arrival.source_rank < rank)).sum(1))

    y, out = inputs.here(arrival.y), torch.empty_like(inputs.x)
    for given in (None, out):
        summed, event, hook = buffer.low_latency_combine(
            y, inputs.ids, inputs.weights, handle, out=given, **waits
        )
        assert (hook is not None) == ("return_recv_hook" in waits)
        finish(event, hook)
        assert_same(summed, expected_sum(inputs))
    assert summed is out


@on_ranks(2)
@pytest.mark.parametrize(("pow2", "packed"), [(False, False), (True, False), (True, True)])
def test_fp8(group, pow2, packed):
    buffer, inputs = v1_buffer(group), Inputs(group, hidden=1024)
    (rows, scales), _, _ = send(buffer, inputs, use_fp8=True, round_scale=pow2, use_ue8m0=packed)
    arrival = arrival_of(inputs)
    expected_rows, expected_scales = reference.quantize(arrival.x[arrival.defined], pow2=pow2)
    if packed:
        expected_scales = reference.pack_exponents(expected_scales)
    assert_same(rows.view(torch.uint8).cpu()[arrival.defined], expected_rows.view(torch.uint8))
    assert_same(scales.cpu()[arrival.defined], expected_scales)
    assert scales.mT.is_contiguous()


@on_ranks(2)
def test_combine_takes_the_next_buffer_with_zero_copy(group):
    buffer, inputs = v1_buffer(group), Inputs(group)
    rows, _, handle = send(buffer, inputs)
    buffer.get_next_low_latency_combine_buffer(handle).copy_(arrival_of(inputs).y)
    summed, _, _ = buffer.low_latency_combine(
        rows, inputs.ids, inputs.weights, handle, zero_copy=True
    )
    assert_same(summed, expected_sum(inputs))


@on_ranks(2)
@pytest.mark.parametrize("in_place", [False, True])
def test_combine_may_skip_more_slots(group, in_place):
    buffer, inputs = v1_buffer(group), Inputs(group, tokens=9)
    _, _, handle = send(buffer, inputs)
    ids = inputs.ids if in_place else inputs.ids.clone()
    ids[:, 1] = -1
    y = inputs.here(arrival_of(inputs).y)
    summed, _, _ = buffer.low_latency_combine(y, ids, inputs.weights, handle)
    weights = [each * torch.tensor([1, 0, 1, 1]) for each in inputs.case.weights]
    assert torch.equal(summed.cpu(), expected_sum(inputs, weights))


@on_ranks(2)
def test_many_batches_in_flight_with_other_bounds(group):
    buffer, sent = v1_buffer(group), []
    for seed, most in enumerate((4, 5, 8, 3, 7)):
        inputs = Inputs(group, seed, tokens=most)
        sent.append((inputs, arrival_of(inputs, most), *send(buffer, inputs, most)))
    assert [exchange.max_tokens for exchange in exchanges_of(buffer)] == [4, 8]
    for inputs, arrival, rows, _, handle in reversed(sent):
        assert_same(rows.cpu()[arrival.defined], arrival.x[arrival.defined])
        y = inputs.here(arrival.y)
        summed, _, _ = buffer.low_latency_combine(y, inputs.ids, inputs.weights, handle)
        assert_same(summed, expected_sum(inputs))


@on_ranks(2, 4)
@pytest.mark.parametrize("waits", WAITS, ids=str)
def test_two_layers_in_a_graph(group, waits):
    buffer, held = v1_buffer(group), Inputs(group)
    numbers = held.here(held.first_expert + torch.arange(held.local)[:, None])

    def layer(x):
        rows, _, handle, *ends = buffer.low_latency_dispatch(
            x, held.ids, MOST, EXPERTS, use_fp8=False, **waits
        )
        finish(*ends)
        y = expert(rows, numbers).bfloat16()
        summed, *ends = buffer.low_latency_combine(y, held.ids, held.weights, handle, **waits)
        finish(*ends)
        return summed

    replay = capture(lambda: (first := layer(held.x), layer(first)))
    for seed in (1, 2):
        held.load(Inputs(group, seed))
        first, second = replay()
        assert_close(first, moe(held.x, held.ids, held.weights))
        assert_close(second, moe(first, held.ids, held.weights))


@on_ranks(2)
def test_too_many_tokens_raise_without_a_check(group):
    buffer = v1_buffer(group)
    cause = "rank 1: x has 9 rows; max_tokens is 8"
    with pytest.raises(ep.Error if ON_GPU else ep.InputError, match=cause):
        send(buffer, Inputs(group, tokens=[3, 9]), 8)
        assert ON_GPU  # whose host hears of it in a later call
        torch.cuda.synchronize()
        send(buffer, Inputs(group, tokens=3), 8)
    inputs = Inputs(group, tokens=8)
    if ON_GPU:
        with pytest.raises(ep.PeerError, match=cause):
            send(buffer, inputs, 8)
    else:
        assert_same(send(buffer, inputs, 8)[1], arrival_of(inputs, 8).counts)


@on_ranks(2)
def test_what_is_not_supported_names_itself(group):
    buffer, inputs = v1_buffer(group), Inputs(group)
    rows, _, handle = send(buffer, inputs)
    stats = inputs.here(torch.zeros(2, 2, dtype=torch.int64))

    def combine(**options):
        buffer.low_latency_combine(rows, inputs.ids, inputs.weights, handle, **options)

    calls = {
        "use_logfmt": lambda: combine(use_logfmt=True),
        "combine_wait_recv_cost_stats has shape": lambda: combine(
            combine_wait_recv_cost_stats=stats
        ),
        "dispatch_wait_recv_cost_stats has shape": lambda: send(
            buffer, inputs, dispatch_wait_recv_cost_stats=stats
        ),
        "round_scale": lambda: send(buffer, inputs, use_fp8=True, use_ue8m0=True),
        "overlap needs return_recv_hook": lambda: combine(
            overlap=True, comp_signal=stats, block_m=64, threshold=1
        ),
        "use_nvfp4": lambda: send(buffer, inputs, use_nvfp4=True),
        "x_global_scale": lambda: send(buffer, inputs, x_global_scale=stats),
        "Buffer.get_local_buffer_tensor": lambda: buffer.get_local_buffer_tensor(torch.int32),
        "ElasticBuffer.get_pp_buffer": lambda: deep_ep.ElasticBuffer.get_pp_buffer_size_hint(1, 1),
        "masking a rank needs a Buffer that was made with enable_shrink": lambda: (
            buffer.low_latency_update_mask_buffer(1, True)
        ),
    }
    for message, call in calls.items():
        with pytest.raises(ep.InputError, match=message):
            call()
    with pytest.raises(ep.InputError, match="low_latency_dispatch_fp4 is not supported"):
        buffer.low_latency_dispatch_fp4()
    # SGLang passes these even when it does not overlap.
    combine(overlap=False, packed_recv_count=stats, comp_signal=None, block_m=64, num_sms=3)
    combine(overlap=False, src_signals=None, src_signal_expect_value=0)


@on_ranks(2)
@pytest.mark.parametrize("zero_copy", [False, True])
def test_inputs_may_be_reused_before_the_hook(group, zero_copy):
    buffer, inputs = v1_buffer(group), Inputs(group, tokens=MOST)
    arrival, x, ids, weights = (
        arrival_of(inputs),
        inputs.x.clone(),
        inputs.ids.clone(),
        inputs.weights.clone(),
    )
    rows, _, handle, _, hook = buffer.low_latency_dispatch(
        x, ids, MOST, EXPERTS, use_fp8=False, return_recv_hook=True
    )
    x.zero_(), ids.zero_(), hook()
    assert_same(rows.cpu()[arrival.defined], arrival.x[arrival.defined])
    y = inputs.here(arrival.y)
    if zero_copy:
        buffer.get_next_low_latency_combine_buffer(handle).copy_(y)
    summed, _, hook = buffer.low_latency_combine(
        y, ids.copy_(inputs.ids), weights, handle, zero_copy=zero_copy, return_recv_hook=True
    )
    y.zero_(), ids.zero_(), weights.zero_(), hook()
    assert_same(summed, expected_sum(inputs))


@on_ranks(2)
def test_sglangs_overlap_reads_the_rows_only_at_the_hook(group):
    buffer, inputs = v1_buffer(group), Inputs(group)
    rows, counts, handle = send(buffer, inputs)
    signals = {"packed_recv_count": counts, "comp_signal": torch.zeros_like(counts), "threshold": 1}
    with pytest.warns(RuntimeWarning, match="after the GEMM rather than beside it"):
        summed, _, hook = buffer.low_latency_combine(
            rows, inputs.ids, inputs.weights, handle, return_recv_hook=True, overlap=True, **signals
        )
    rows.copy_(arrival_of(inputs).y)
    hook()
    assert_same(summed, expected_sum(inputs))
