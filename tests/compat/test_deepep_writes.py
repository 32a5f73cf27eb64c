"""Clients write to what they gave a dispatch or got from it, and then use its handle."""

import pytest
import torch
from drop_in import EXPERTS, Inputs, assert_close, deep_ep, v1_buffer, v1_dispatch, v2_buffer
from support import job
from support.capture import capture
from support.environment import cpu_only
from support.pool import on_ranks
from support.trips import assert_same
from test_deepep_low_latency import arrival_of, expected_sum, send

import ep


def combine(buffer, inputs, handle, ids=None, weights=None):
    y = inputs.here(arrival_of(inputs).y)
    ids = inputs.ids if ids is None else ids
    weights = inputs.weights if weights is None else weights
    return buffer.low_latency_combine(y, ids, weights, handle)[0]


def without_second_slot(inputs):
    return expected_sum(inputs, [each * torch.tensor([1, 0, 1, 1]) for each in inputs.case.weights])


@on_ranks(2)
@pytest.mark.parametrize("inference", [False, True])
def test_a_slot_is_dropped_by_a_write_that_torch_does_not_count(group, inference):
    with torch.inference_mode(inference):
        buffer, inputs = v1_buffer(group), Inputs(group, tokens=9)
        _, _, handle = send(buffer, inputs)
        (inputs.ids if inference else inputs.ids.data)[:, 1] = -1
        assert torch.equal(combine(buffer, inputs, handle).cpu(), without_second_slot(inputs))


@on_ranks(2)
def test_a_slot_is_dropped_between_two_graphs(group):
    buffer, inputs = v1_buffer(group), Inputs(group, tokens=9)
    y, sent = inputs.here(arrival_of(inputs).y), []
    dispatch = capture(lambda: sent.append(send(buffer, inputs)))
    dispatch()
    summing = capture(
        lambda: buffer.low_latency_combine(y, inputs.ids, inputs.weights, sent[-1][2])
    )
    dispatch()
    inputs.ids[:, 1] = -1
    assert torch.equal(summing()[0].cpu(), without_second_slot(inputs))


@on_ranks(2)
def test_a_weight_goes_with_its_expert_in_any_slot(group):
    buffer, inputs = v1_buffer(group), Inputs(group, tokens=9)
    _, _, handle = send(buffer, inputs)
    summed = combine(buffer, inputs, handle, inputs.ids.flip(1), inputs.weights.flip(1))
    assert torch.equal(summed.cpu(), expected_sum(inputs))


@on_ranks(2)
def test_an_expert_that_was_named_twice_or_never(group):
    buffer, inputs = v1_buffer(group), Inputs(group, tokens=3)
    inputs.ids[:] = torch.tensor([5, 20, 5, -1])
    rows, _, handle = send(buffer, inputs)
    inputs.ids[2, 3] = 7
    summed, _, _ = buffer.low_latency_combine(rows, inputs.ids, inputs.weights, handle)
    assert_close(summed[:2], (inputs.x * inputs.weights[:, :3].sum(1, keepdim=True))[:2])
    assert summed[2].isnan().all()


@cpu_only  # on a GPU each rank hears of it in another call
@on_ranks(2)
def test_wrong_ids_for_a_combine_reach_the_peers(group):
    buffer, inputs = v1_buffer(group), Inputs(group, tokens=9)
    _, _, handle = send(buffer, inputs)
    with pytest.raises(ep.InputError, match=["failed on rank 1", "topk_idx has shape"][group.rank]):
        combine(buffer, inputs, handle, inputs.ids[: 9 - group.rank])


@on_ranks(2)
@pytest.mark.parametrize("sync", [False, True])
def test_a_v2_handle_outlasts_writes_to_the_results(group, sync):
    buffer, inputs = v2_buffer(group), Inputs(group, tokens=9)
    _, ids, weights, handle, _ = buffer.dispatch(
        inputs.x, inputs.ids, inputs.weights, num_experts=EXPERTS, do_cpu_sync=sync
    )
    counts = handle.num_unaligned_recv_tokens_per_expert
    first_ids, first_counts, stats = ids.clone(), counts.clone(), torch.zeros_like(counts)
    for tensor in (ids, weights, counts, inputs.ids):
        tensor.fill_(1)
    again = buffer.dispatch(inputs.x, handle=handle, cumulative_local_expert_recv_stats=stats)
    assert_same(again[1], first_ids)
    assert_same(stats, first_counts)
    assert_same(handle.psum_num_recv_tokens_per_expert, first_counts.cumsum(0).int())


@on_ranks(2)
def test_a_handle_serves_the_buffers_of_its_group_and_no_others(group):
    first, second, inputs = v1_buffer(group), v1_buffer(group), Inputs(group, tokens=9)
    _, _, handle = send(first, inputs)
    assert_same(combine(second, inputs, handle), expected_sum(inputs))
    if group.rank == 0:
        alone = deep_ep.Buffer(job.subgroups[1])
        with pytest.raises(ep.InputError, match="handle is from a buffer of another group"):
            combine(alone, inputs, handle)


@on_ranks(2)
def test_ranks_that_disagree_on_the_worst_case_all_raise(group):
    buffer, inputs = v1_buffer(group), Inputs(group, tokens=9)
    with pytest.raises(ep.InputError, match=r"disagree on num_worst_tokens: \[20, 21\]"):
        v1_dispatch(buffer, inputs.x, inputs.ids, inputs.weights, num_worst_tokens=20 + group.rank)
    rows, *_ = v1_dispatch(buffer, inputs.x, inputs.ids, inputs.weights, num_worst_tokens=20)
    assert len(rows) == 20
