"""The drop-in's EPBuffer of DeepEP 2.5, and its redundant experts."""

import pytest
import torch
from drop_in import EXPERTS, TOP_K, Inputs, assert_close, deep_ep, expert, moe, process_group
from support import job, topology
from support.environment import TIMEOUT, gpu_only
from support.pool import on_ranks
from support.trips import assert_same

import ep

MOST, LOCAL, SLOTS = 16, 3, 4
DEFERRED = {"async_with_compute_stream": True, "defer_epilogue": True}


def make_buffer(group, plan=0, nodes=None):
    comm = process_group(group)
    comm = comm if nodes is None else topology.regroup(group, nodes)
    limits = {"num_cpu_timeout_secs": TIMEOUT, "num_gpu_timeout_secs": TIMEOUT}
    return deep_ep.EPBuffer(comm, None, MOST, 0, TOP_K, False, plan, **limits)


def mapping_of(buffer, node, seed, experts=LOCAL):
    """With empty slots, and experts that have several copies, on one rank too."""
    ranks, random = buffer.num_nvlink_ranks, torch.Generator().manual_seed(seed * 8 + node)
    table = torch.randint(-1, ranks * experts, (ranks, SLOTS), generator=random, dtype=torch.int32)
    return table.masked_fill(table // experts == torch.arange(ranks)[:, None], -1)


def values(seed, *shape):
    return torch.randint(100, shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("expand", [False, True])
@pytest.mark.parametrize("sync", [False, True])
@on_ranks(3)
def test_round_trip(group, expand, sync):
    buffer, inputs = make_buffer(group), Inputs(group)
    layout = "expert" if expand else "rank"
    options = {"num_experts": EXPERTS, "do_expand": expand, "do_cpu_sync": sync}
    *now, handle, event = buffer.dispatch(inputs.x, inputs.ids, inputs.weights, **options)
    assert event.wait() is None
    *later, _ = buffer.dispatch(inputs.x, inputs.ids, inputs.weights, **options, **DEFERRED).wait()
    arrival = inputs.arrival(layout, static=not sync, capacity=len(now[0]))
    for rows, ids, weights in (now, later):
        assert_same(rows.cpu()[arrival.defined], arrival.x[arrival.defined])
        assert_same(ids, arrival.topk_idx)
        assert_same(weights, arrival.weights)

    y = inputs.here(arrival.y)
    sums, _, _ = buffer.combine(y, handle, bias=inputs.bias)
    assert_same(sums, inputs.summed(layout, bias=inputs.case.bias))
    bias = torch.zeros_like(inputs.bias)
    event = buffer.combine(y, handle, now[2], (None, bias), **DEFERRED)
    bias.copy_(inputs.bias)  # as a shared expert would, while the rows travel
    sums, weights = event.current_stream_wait()
    assert_same(sums, inputs.here(inputs.summed(layout)) + inputs.bias)
    assert_same(weights, inputs.weights * (inputs.ids >= 0))
    assert event.wait() is None


@pytest.mark.parametrize("nodes", [None, "2x2"])
@on_ranks(4)
def test_weights_reach_their_copies(group, nodes):
    kinds = {(50, 100): torch.bfloat16, (7,): torch.uint8, (): torch.float32}
    plan = deep_ep.BufferAllocator()
    copies = [plan.allocate((SLOTS, *shape), dtype) for shape, dtype in kinds.items()]
    buffer = make_buffer(group, plan, nodes)
    assert buffer.num_lb_bytes == 3 * deep_ep.get_num_allocation_alignment()
    node, place = divmod(group.rank, buffer.num_nvlink_ranks)
    for seed in range(3):
        mapping = mapping_of(buffer, node, seed)
        wholes = [values(seed, group.size * LOCAL, *shape).to(t) for shape, t in kinds.items()]
        own = [whole.split(LOCAL)[group.rank].to(group.device) for whole in wholes]
        own[0] = own[0].flatten(1)  # only the bytes have to agree
        for each in copies:
            each.fill_(101)
        waits = {"previous_event": buffer.capture()} if seed else {}
        buffer.lb_prefetch_weights(copies, own, mapping.to(group.device), **waits).wait()
        for found, whole in zip(copies, wholes, strict=True):
            expected = whole.split(buffer.num_nvlink_ranks * LOCAL)[node][mapping[place]]
            expected[mapping[place] < 0] = 101
            assert_same(found, expected)


@pytest.mark.parametrize("nodes", [None, "2x2"])
@on_ranks(4)
def test_gradients_reach_their_experts(group, nodes):
    buffer, width = make_buffer(group, nodes=nodes), 3000
    ranks = buffer.num_nvlink_ranks
    node, place = divmod(group.rank, ranks)
    for seed in range(3):
        mapping = mapping_of(buffer, node, seed)
        of_copies = values(seed + node, ranks, SLOTS, width).float()
        of_experts = values(seed + node + 9, ranks * LOCAL, width).float()
        copies, own = of_copies[place], of_experts.split(LOCAL)[place]
        copies, own = (each.to(group.device, copy=True) for each in (copies, own))
        buffer.lb_reduce_grads(copies, own, mapping.to(group.device)).wait()
        of_experts.index_add_(0, mapping[mapping >= 0], of_copies[mapping >= 0])
        assert_same(own, of_experts.split(LOCAL)[place])
        assert_same(copies, of_copies[place])


@on_ranks(4)
def test_a_layer_that_sends_tokens_to_copies(group):
    """An expert's weight is its number. Each one that has a copy leaves all its tokens to that."""
    local, inputs = EXPERTS // group.size, Inputs(group)
    buffer = make_buffer(group, deep_ep.get_num_allocation_alignment(), f"1x{group.size}")
    copies = buffer.runtime.lb_storage[: 8 * SLOTS].view(torch.int64).zero_()
    own = inputs.here(torch.arange(local) + inputs.first_expert)
    mapping = mapping_of(buffer, 0, 0, local)
    fetched = buffer.lb_prefetch_weights(copies, own, inputs.here(mapping))
    numbers = torch.arange(group.size * (local + SLOTS)).view(group.size, -1)
    places = torch.cat([numbers[:, :local].flatten(), torch.tensor([-1])])
    places[mapping[mapping >= 0]] = numbers[:, local:][mapping >= 0]
    rows, ids, weights, handle, _ = buffer.dispatch(
        inputs.x, inputs.here(places)[inputs.ids], inputs.weights, num_experts=numbers.numel()
    )
    fetched.wait()
    answers = expert(rows[:, None], torch.cat([own, copies])[ids]) * weights[..., None]
    y = torch.where(ids[..., None] >= 0, answers, 0).sum(1).bfloat16()
    assert any(job.gather(bool((ids >= local).any())))
    assert_close(buffer.combine(y, handle)[0], moe(inputs.x, inputs.ids, inputs.weights))


@on_ranks(2)
def test_one_ranks_wrong_arguments_raise_on_all(group):
    buffer, device = make_buffer(group, nodes="1x2"), group.device

    def table(*rows):
        return torch.tensor(rows, dtype=torch.int32, device=device)

    def ones(*shape):
        return torch.ones(shape, device=device)

    right = ones(1, 8), ones(2, 8), table([2], [0])
    cases = {
        "disagree on redundancy_mapping": {2: table([3], [0])},
        r"redundancy_mapping has shape \[1, 1\]": {2: table([2])},
        "disagree on the call, the number of experts": {1: ones(3, 8)},
        r"redundant_expert_\w+ has \[16\] bytes": {0: ones(1, 4)},
        r"redundant_expert_\w+ has shape \[2, 8\]": {0: ones(2, 8)},
        "is not contiguous": {1: ones(8, 2).T},
        "has a NoneType": {1: None},
        "is empty": {1: ones(0, 8)},
    }
    for call in (buffer.lb_prefetch_weights, buffer.lb_reduce_grads):
        for text, changes in cases.items():
            arguments = dict(enumerate(right)) | (changes if group.rank else {})
            with job.noting(text), pytest.raises(ep.InputError, match=text):
                call(*arguments.values())
        for wrong in (1, 4, -2):
            with pytest.raises(ep.InputError, match=f"gives rank 0 the expert {wrong};"):
                call(*right[:2], table([wrong], [0]))
    with pytest.raises(ep.InputError, match=r"expert_grads has dtype torch\.bfloat16"):
        buffer.lb_reduce_grads(right[0].bfloat16(), right[1].bfloat16(), right[2])
    buffer.lb_reduce_grads(*right).wait()
    assert right[1][:, 0].tolist() == [2, 1]


@on_ranks(2)
def test_the_rest_of_the_module(group):
    plan = deep_ep.BufferAllocator()
    buffer, inputs = make_buffer(group, plan, "2x1"), Inputs(group)
    assert deep_ep.get_physical_domain_size(buffer) == (2, 1)
    assert deep_ep.comm.get_logical_domain_size(buffer) == (2, 1)
    deep_ep.comm.barrier(buffer, wait_comm_stream=False, with_cpu_sync=True)
    refused = {
        "has been given to a buffer": lambda: plan.allocate(4, torch.uint8),
        "lb_allocation_plan_or_num_bytes is -1": lambda: make_buffer(group, -1),
        "with defer_epilogue": lambda: buffer.dispatch(inputs.x, inputs.ids, defer_epilogue=True),
        "EPBuffer.resize is not supported": lambda: buffer.resize(0, 0),
        "PPBuffer is not supported": lambda: deep_ep.PPBuffer(buffer.group),
    }
    for text, call in refused.items():
        with job.noting(text), pytest.raises(ep.InputError, match=text):
            call()
    buffer.destroy()
    with pytest.raises(ep.InputError, match="has been destroyed"):
        buffer.lb_reduce_grads(inputs.x, inputs.x, inputs.ids)


@gpu_only
@on_ranks(2)
def test_a_graph_cannot_move_redundant_experts(group):
    buffer, x = make_buffer(group), torch.ones(1, 8, device=group.device)
    mapping = torch.full((buffer.num_nvlink_ranks, 1), -1, dtype=torch.int32, device=group.device)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        x += 1
        with pytest.raises(ep.InputError, match="no graph can capture it"):
            buffer.lb_prefetch_weights(x, x, mapping)
