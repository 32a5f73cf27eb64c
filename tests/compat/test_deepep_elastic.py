"""The drop-in's V2 ElasticBuffer."""

import time

import pytest
import torch
from drop_in import (
    EXPERTS,
    TOP_K,
    Inputs,
    assert_close,
    deep_ep,
    moe,
    quantized,
    v2_buffer,
)
from support import job, topology
from support.capture import capture
from support.environment import cpu_only
from support.pool import on_ranks
from support.trips import assert_same

import ep

MOST, ALIGN = 16, 4


def send(buffer, inputs, x=None, **options):
    defaults = {"num_experts": EXPERTS, "expert_alignment": ALIGN}
    *results, event = buffer.dispatch(
        inputs.x if x is None else x, inputs.ids, inputs.weights, **defaults | options
    )
    event.current_stream_wait()
    return results


def arrival_of(inputs, expand, rows, sync=True):
    layout, align = ("expert", ALIGN) if expand else ("rank", 1)
    return inputs.arrival(layout, align=align, static=not sync, capacity=len(rows))


def check_handle(buffer, inputs, handle, arrival, sync):
    tokens = inputs.arrival("rank")
    aligned = (arrival.counts + ALIGN - 1) // ALIGN * ALIGN
    ends = arrival.offsets[:-1] + arrival.counts if handle.do_expand else aligned.cumsum(0).int()
    by_rank = arrival.rank_counts.view(buffer.get_logical_domain_size()).sum(0)
    assert handle.num_recv_tokens_per_expert_list == (aligned.tolist() if sync else [])
    assert handle.num_recv_tokens == (len(tokens.x) if sync else inputs.group.size * MOST)
    assert not sync or handle.num_expanded_tokens == aligned.sum()
    assert_same(handle.psum_num_recv_tokens_per_expert, ends)
    assert_same(handle.psum_num_recv_tokens_per_scaleup_rank, by_rank.cumsum(0).int())
    assert_same(handle.num_unaligned_recv_tokens_per_expert, arrival.counts)
    assert_same(handle.topk_idx, inputs.ids)

    metadata, surplus = handle.recv_src_metadata.cpu().long().tensor_split([len(tokens.x)])
    assert (surplus == -1).all()
    assert_same(metadata[:, 0], tokens.source_rank * MOST + tokens.source_token)
    assert_same(metadata[:, 1] // TOP_K, tokens.source_rank)
    if handle.do_expand:
        places = metadata[:, 2:]
        assert_same(places >= 0, tokens.topk_idx >= 0)
        assert_same(arrival.weights[places[places >= 0]], tokens.weights[places >= 0])


def check_round_trip(buffer, inputs, expand, sync, **waits):
    rows, ids, weights, handle = send(buffer, inputs, do_expand=expand, do_cpu_sync=sync, **waits)
    arrival = arrival_of(inputs, expand, rows, sync)
    assert_same(rows.cpu()[arrival.defined], arrival.x[arrival.defined])
    assert_same(ids, arrival.topk_idx)
    assert_same(weights, arrival.weights)
    check_handle(buffer, inputs, handle, arrival, sync)

    for new_weights in (None, inputs.weights * 2):
        again, ids, weights_again, same, event = buffer.dispatch(
            inputs.bias, topk_weights=new_weights, handle=handle, do_expand=expand, **waits
        )
        event.current_stream_wait()
        real = arrival.source_rank >= 0
        firsts = torch.tensor([0, *map(len, inputs.case.x)]).cumsum(0)
        sources = (firsts[arrival.source_rank] + arrival.source_token)[real]
        assert same is handle
        assert_same(again.cpu()[real], torch.cat(inputs.case.bias)[sources])
        assert_same(ids, arrival.topk_idx)
        assert_same(weights_again, None if new_weights is None else arrival.weights * 2)

    y = inputs.here(arrival.y)
    summed, slots, event = buffer.combine(y, handle, weights, inputs.bias, **waits)
    event.current_stream_wait()
    exact = expand and not buffer.allow_multiple_reduction
    layout = "expert" if expand else "rank"
    assert_same(summed, inputs.summed(layout, bias=inputs.case.bias, exact=exact))
    assert_same(slots, torch.where(inputs.ids >= 0, inputs.weights, 0))


@on_ranks(1, 3, 8)
@pytest.mark.parametrize("expand", [False, True])
@pytest.mark.parametrize("sync", [False, True])
def test_round_trip(group, expand, sync):
    buffer = v2_buffer(group)
    check_round_trip(buffer, Inputs(group), expand, sync)
    check_round_trip(buffer, Inputs(group, 1), expand, sync, async_with_compute_stream=True)


@on_ranks(3)
def test_without_multiple_reduction(group):
    buffer = v2_buffer(group, allow_multiple_reduction=False)
    for expand in (False, True):
        check_round_trip(buffer, Inputs(group), expand, sync=True)


@on_ranks(3)
def test_domain_sizes_need_no_buffer(group):
    for _ in range(10):  # each time, the fastest rank drops its connections first
        nodes, each = deep_ep.get_logical_domain_size(job.subgroups[3])
        assert nodes * each == 3 and (nodes == 1) == (len(set(group._nodes)) == 1)


@cpu_only
@on_ranks(4)
def test_across_nodes(group):
    group = topology.regroup(group, "2x2")
    buffer = deep_ep.ElasticBuffer(group, num_max_tokens_per_rank=MOST)
    assert buffer.get_physical_domain_size() == buffer.get_logical_domain_size() == (2, 2)
    assert deep_ep.get_physical_domain_size(group) == (2, 2)
    assert deep_ep.get_logical_domain_size(group, allow_hybrid_mode=False) == (1, 4)
    for sync in (False, True):
        check_round_trip(buffer, Inputs(group), True, sync)
    buffer.destroy()


@on_ranks(3)
@pytest.mark.parametrize(("expand", "exact"), [(False, False), (True, False), (True, True)])
def test_two_biases_cost_no_rounding(group, expand, exact):
    buffer, inputs = v2_buffer(group, allow_multiple_reduction=not exact), Inputs(group)
    both = [bias.float() + x for bias, x in zip(inputs.case.bias, inputs.case.x, strict=True)]
    for sync in (False, True):
        rows, _, _, handle = send(buffer, inputs, do_expand=expand, do_cpu_sync=sync)
        y = inputs.here(arrival_of(inputs, expand, rows, sync).y)
        with pytest.warns(RuntimeWarning, match="two biases"):
            summed, _, _ = buffer.combine(y, handle, bias=(inputs.bias, inputs.x))
        layout = "expert" if expand else "rank"
        assert_same(summed, inputs.summed(layout, bias=both, exact=exact, nodes=None))


@on_ranks(2)
def test_scales_by_column(group):
    buffer, inputs = v2_buffer(group), Inputs(group)
    (rows, scales), _, _, _ = send(
        buffer, inputs, quantized(inputs, inputs.x), use_tma_aligned_col_major_sf=True
    )
    expected = quantized(inputs, inputs.arrival("rank").x)
    assert_same(rows, expected[0])
    assert_same(scales, expected[1])
    assert scales.stride() == (1, -(-len(rows) // 4) * 4)


@on_ranks(2)
def test_the_handle_outlives_changes_to_the_ids(group):
    buffer, inputs = v2_buffer(group), Inputs(group, tokens=7)
    stats = inputs.here(torch.zeros(inputs.local, dtype=torch.int32))
    copied = send(buffer, inputs, cumulative_local_expert_recv_stats=stats)[3]
    shared = send(buffer, inputs, do_handle_copy=False, cumulative_local_expert_recv_stats=stats)[3]
    inputs.ids.zero_()
    assert shared.topk_idx is inputs.ids
    assert_same(copied.topk_idx, inputs.case.ids[group.rank])
    assert_same(stats, 2 * inputs.arrival("rank").counts)


@on_ranks(2, 4)
@pytest.mark.parametrize("overlap", [False, True])
def test_no_cpu_sync_in_a_graph(group, overlap):
    buffer, held = v2_buffer(group), Inputs(group)

    def step():
        waits = {"async_with_compute_stream": overlap}
        rows, ids, weights, handle = send(buffer, held, do_cpu_sync=False, **waits)
        y = moe(rows, ids, weights, held.first_expert).bfloat16()
        summed, _, event = buffer.combine(y, handle, **waits)
        del y
        with event:
            received = handle.psum_num_recv_tokens_per_scaleup_rank[-1]
        return summed, received

    replay = capture(step)
    for seed in (1, 2):
        inputs = Inputs(group, seed)
        held.load(inputs)
        summed, received = replay()
        assert_close(summed, moe(held.x, held.ids, held.weights))
        assert received == len(inputs.arrival("rank").x)


@on_ranks(3)
def test_barrier_waits_for_all(group):
    buffer = v2_buffer(group)
    buffer.barrier()  # the first also sets up
    time.sleep(0.2 * group.rank)
    came = time.monotonic()
    buffer.barrier(with_cpu_sync=True)
    left = time.monotonic()
    assert left >= max(job.gather(came))


@on_ranks(2)
def test_wrong_arguments_are_named(group):
    buffer, inputs = v2_buffer(group), Inputs(group, tokens=9)
    x, handle = inputs.x, send(buffer, inputs)[3]
    calls = {
        "num_cpu_bytes": lambda: v2_buffer(group, num_cpu_bytes=1 << 21),
        "num_experts is None": lambda: send(buffer, inputs, num_experts=None),
        "topk_idx is a NoneType": lambda: buffer.dispatch(x, num_experts=EXPERTS),
        "topk_idx is given with handle": lambda: send(buffer, inputs, handle=handle),
        "do_expand is True": lambda: buffer.dispatch(x, handle=handle, do_expand=True),
        "expert_alignment is 2": lambda: buffer.dispatch(x, handle=handle, expert_alignment=2),
        "x has 9 rows": lambda: send(buffer, inputs, num_max_tokens_per_rank=8),
        "handle is a NoneType": lambda: buffer.combine(x, None),
    }
    for message, call in calls.items():
        with pytest.raises(ep.InputError, match=message):
            call()
    check_round_trip(buffer, inputs, True, True)
