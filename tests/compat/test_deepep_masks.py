"""The drop-in's rank masks and wait statistics."""

import time
import warnings
from unittest import mock

import pytest
import torch
from drop_in import Inputs, v1_buffer
from support import job
from support.masks import without
from support.pool import on_ranks
from support.trips import assert_same
from test_deepep_low_latency import MOST, arrival_of, expected_sum, send

import ep
from ep.compat.deepep import runtime


def shrinking_buffer(group, timeout=30.0):
    job.cleanup.enter_context(warnings.catch_warnings(action="ignore", category=RuntimeWarning))
    with mock.patch.object(runtime, "MASK_TIMEOUT", timeout):
        return v1_buffer(group, low_latency_mode=True, enable_shrink=True)


def masked(buffer):
    status = torch.full((buffer.group_size,), 7, dtype=torch.int32, device=buffer._runtime.device)
    buffer.low_latency_query_mask_buffer(status)
    assert set(status.tolist()) <= {0, 1}
    return status.nonzero().flatten().tolist()


def round_trip(buffer, inputs):
    handle = send(buffer, inputs)[2]
    y = inputs.here(arrival_of(inputs).y)
    assert_same(
        buffer.low_latency_combine(y, inputs.ids, inputs.weights, handle)[0], expected_sum(inputs)
    )


@on_ranks(4)
def test_ranks_that_leave_in_each_of_the_three_calls(group):
    buffer, inputs = shrinking_buffer(group), Inputs(group, tokens=12)
    if group.rank == 1:
        return buffer.destroy()
    rows, counts, handle = send(buffer, inputs)
    assert masked(buffer) == [1]
    inputs.case = without(inputs.case, {1})
    arrival = arrival_of(inputs)
    assert_same(counts, arrival.counts)
    assert_same(rows.cpu()[arrival.defined], arrival.x[arrival.defined])
    if group.rank == 0:
        return buffer.destroy()
    summed = buffer.low_latency_combine(inputs.here(arrival.y), inputs.ids, inputs.weights, handle)[
        0
    ]
    inputs.case = without(inputs.case, {0})
    assert_same(summed, expected_sum(inputs))
    assert masked(buffer) == [0, 1]
    if group.rank == 3:
        return buffer.destroy()
    buffer.clean_low_latency_buffer(MOST, 256, 24)
    assert masked(buffer) == [0, 1, 3]
    inputs.case = without(inputs.case, {3})
    round_trip(buffer, inputs)


@on_ranks(3)
def test_vllms_recovery_and_masking_by_hand(group):
    buffer, inputs = shrinking_buffer(group), Inputs(group, tokens=12)
    round_trip(buffer, inputs)
    assert masked(buffer) == []
    job.barrier()
    if group.rank != 2:
        buffer.get_local_buffer_tensor(dtype=torch.int8, use_rdma_buffer=True).zero_()
        buffer.low_latency_clean_mask_buffer()
        buffer.low_latency_update_mask_buffer(2, True)
        assert masked(buffer) == [2]
        inputs.case = without(inputs.case, {2})
        round_trip(buffer, inputs)
        with pytest.raises(ep.InputError, match="cannot unmask a rank"):
            buffer.low_latency_update_mask_buffer(2, False)
    job.barrier()
    if group.rank == 2:
        with pytest.raises(ep.PeerError, match="this rank, 2, has been masked"):
            round_trip(buffer, inputs)


@pytest.mark.parametrize("call", ["dispatch", "combine"])
@on_ranks(3)
def test_wait_statistics_add_the_nanoseconds_of_their_call(group, call):
    buffer, inputs = v1_buffer(group), Inputs(group)
    round_trip(buffer, inputs)
    stats = {
        name: inputs.here(torch.ones(3, dtype=torch.int64)) for name in ("dispatch", "combine")
    }
    job.barrier()
    time.sleep(2 * (group.rank == 1 and call == "dispatch"))
    rows, _, handle = send(buffer, inputs, dispatch_wait_recv_cost_stats=stats["dispatch"])
    time.sleep(2 * (group.rank == 1 and call == "combine"))
    buffer.low_latency_combine(
        rows, inputs.ids, inputs.weights, handle, combine_wait_recv_cost_stats=stats["combine"]
    )
    long = [
        (name, rank) for name in stats for rank, ns in enumerate(stats[name].tolist()) if ns > 1e9
    ]
    assert long == [(call, 1)] * (group.rank != 1)
    assert all(each.min() >= 1 for each in stats.values())
