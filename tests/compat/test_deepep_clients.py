"""The calls that vLLM 0.35, SGLang 1.0.1 and torchtitan 0.4 make, in their order and with their
arguments, around toy experts. The clients themselves need GPUs and kernels of their own."""

import pytest
import torch
from drop_in import (
    EXPERTS,
    HIDDEN,
    TOP_K,
    Inputs,
    assert_close,
    deep_ep,
    expert,
    moe,
    process_group,
    quantized,
    v1_dispatch,
)
from support.capture import capture
from support.pool import on_ranks

from ep.exchange.fp8 import dequantize

MOST = 16


def widened(rows):
    return dequantize(*rows, 128, torch.float32) if isinstance(rows, tuple) else rows


def wait_if_any(event):
    if event.event is not None:
        event.current_stream_wait()


def check_layer(found, inputs):
    assert found.dtype is torch.bfloat16
    assert_close(found, moe(inputs.x, inputs.ids, inputs.weights), 0.05)


def check_in_graph(step, held):
    replay = capture(step)
    for seed in (1, 2):
        held.load(Inputs(held.group, seed))
        check_layer(replay(), held)


def masked_experts(inputs, rows, counts):
    rows, device = widened(rows), counts.device
    y = expert(rows, inputs.first_expert + torch.arange(inputs.local, device=device)[:, None])
    valid = torch.arange(rows.shape[1], device=device) < counts[:, None]
    return torch.where(valid[..., None], y, torch.nan).bfloat16()


def grouped_experts(inputs, rows, weights, ends):
    rows = widened(rows)
    numbers = torch.arange(len(rows), dtype=torch.int32, device=ends.device)
    numbers = inputs.first_expert + torch.searchsorted(ends, numbers, right=True)
    return (expert(rows, numbers) * weights[:, None]).bfloat16()


@on_ranks(2, 4)
@pytest.mark.parametrize("fp8", [False, True])
def test_vllm_high_throughput(group, fp8):
    """Two micro-batches take turns, as with dual-batch overlap."""
    buffer = deep_ep.Buffer(
        group=process_group(group),
        num_nvl_bytes=1 << 30,
        num_rdma_bytes=0,
        low_latency_mode=False,
        num_qps_per_rank=1,
        explicitly_destroy=True,
    )
    deep_ep.Buffer.set_num_sms(20)
    batches, received, sums = [Inputs(group, seed) for seed in range(2)], [], []
    for inputs in batches:
        x = quantized(inputs, inputs.x) if fp8 else inputs.x
        previous = buffer.capture()
        per_rank, per_node, per_expert, in_rank, _ = buffer.get_dispatch_layout(
            topk_idx=inputs.ids,
            num_experts=EXPERTS,
            previous_event=previous,
            async_finish=False,
            allocate_on_comm_stream=False,
        )
        results = buffer.dispatch(
            x=x,
            handle=None,
            num_tokens_per_rank=per_rank,
            num_tokens_per_rdma_rank=per_node,
            is_token_in_rank=in_rank,
            num_tokens_per_expert=per_expert,
            topk_idx=inputs.ids,
            topk_weights=inputs.weights,
            expert_alignment=1,
            config=deep_ep.Buffer.get_dispatch_config(group.size),
            previous_event=previous,
            async_finish=True,
            allocate_on_comm_stream=False,
        )
        received.append(results)
    for inputs, (rows, ids, weights, counts, handle, event) in zip(batches, received, strict=True):
        wait_if_any(event)
        assert counts == [(ids == local).sum() for local in range(inputs.local)]
        y = moe(widened(rows), ids, weights, inputs.first_expert).bfloat16()
        results = buffer.combine(
            x=y,
            handle=handle,
            topk_weights=None,
            config=deep_ep.Buffer.get_combine_config(group.size),
            previous_event=buffer.capture(),
            async_finish=True,
            allocate_on_comm_stream=False,
        )
        sums.append(results)
    for inputs, (summed, _, event) in zip(batches, sums, strict=True):
        wait_if_any(event)
        check_layer(summed, inputs)
    buffer.destroy()


@on_ranks(2, 4)
@pytest.mark.parametrize("ue8m0", [False, True])
def test_vllm_low_latency(group, ue8m0):
    held = Inputs(group)
    size = deep_ep.Buffer.get_low_latency_rdma_size_hint(
        num_max_dispatch_tokens_per_rank=MOST,
        hidden=HIDDEN,
        num_ranks=group.size,
        num_experts=EXPERTS,
    )
    buffer = deep_ep.Buffer(
        group=process_group(group),
        num_nvl_bytes=1 << 30,
        num_rdma_bytes=size,
        low_latency_mode=True,
        num_qps_per_rank=held.local,
        allow_nvlink_for_low_latency_mode=True,
        allow_mnnvl=False,
        explicitly_destroy=True,
        enable_shrink=False,
    )

    def step():
        formats = {"use_fp8": True, "round_scale": ue8m0, "use_ue8m0": ue8m0}
        rows, counts, handle, _, hook = buffer.low_latency_dispatch(
            held.x, held.ids, MOST, EXPERTS, **formats, async_finish=False, return_recv_hook=True
        )
        hook()
        out = torch.empty_like(held.x)
        _, _, hook = buffer.low_latency_combine(
            masked_experts(held, rows, counts),
            held.ids.clone(),  # it maps the ids anew
            held.weights,
            handle,
            async_finish=False,
            zero_copy=False,
            return_recv_hook=True,
            out=out,
        )
        hook()
        return out

    check_in_graph(step, held)
    mask = held.here(torch.ones(group.size, dtype=torch.int32))
    buffer.low_latency_clean_mask_buffer()
    buffer.low_latency_update_mask_buffer(0, False)
    buffer.low_latency_query_mask_buffer(mask)
    assert not mask.any()


@on_ranks(2, 4)
@pytest.mark.parametrize("reduces_often", [False, True])
def test_vllm_v2(group, reduces_often):
    held = Inputs(group)
    buffer = deep_ep.ElasticBuffer(
        group=process_group(group),
        num_max_tokens_per_rank=4 * MOST,
        hidden=HIDDEN,
        num_topk=TOP_K,
        use_fp8_dispatch=False,
        allow_hybrid_mode=False,
        num_allocated_qps=9,
        prefer_overlap_with_compute=False,
        allow_multiple_reduction=reduces_often,
        explicitly_destroy=True,
    )
    assert buffer.get_theoretical_num_sms(num_experts=EXPERTS, num_topk=TOP_K) > 0

    def step():
        rows, ids, weights, handle, event = buffer.dispatch(
            x=held.x,
            topk_idx=held.ids,
            topk_weights=held.weights,
            num_experts=EXPERTS,
            num_max_tokens_per_rank=min(MOST, buffer.num_max_tokens_per_rank),
            do_expand=False,
            do_cpu_sync=False,
            async_with_compute_stream=False,
        )
        received = handle.psum_num_recv_tokens_per_scaleup_rank[-1]
        wait_if_any(event)
        assert len(rows) == group.size * MOST
        real = torch.arange(len(rows), device=rows.device)[:, None] < received
        ids.copy_(torch.where(real & (ids >= 0), ids + held.first_expert, -1))  # in place
        summed, _, event = buffer.combine(
            x=moe(rows, ids, weights).bfloat16(),
            handle=handle,
            topk_weights=None,
            async_with_compute_stream=True,
            allocate_on_comm_stream=True,
        )
        wait_if_any(event)
        return summed

    check_in_graph(step, held)


@on_ranks(2, 4)
@pytest.mark.parametrize("hooks", [False, True])
def test_sglang_prefills_and_decodes_on_one_buffer(group, hooks):
    held, config = Inputs(group), deep_ep.Config(num_sms=24, num_max_nvl_chunked_send_tokens=8)
    sizes = (
        config.get_nvl_buffer_size_hint(2 * HIDDEN, group.size),
        max(
            config.get_rdma_buffer_size_hint(2 * HIDDEN, group.size),
            deep_ep.Buffer.get_low_latency_rdma_size_hint(MOST, HIDDEN, group.size, EXPERTS),
        ),
    )
    options = {"num_qps_per_rank": deep_ep.Buffer.num_sms, "allow_mnnvl": True, "use_fabric": True}
    buffer = deep_ep.Buffer(process_group(group), *sizes, low_latency_mode=True, **options)
    assert buffer.low_latency_mode and buffer.group_size == group.size

    def prefill(inputs):
        x = quantized(inputs, inputs.x)
        waits = {"async_finish": True, "allocate_on_comm_stream": True, "config": config}
        rows, ids, weights, counts, handle, event = v1_dispatch(
            buffer,
            x,
            inputs.ids,
            inputs.weights,
            previous_event=deep_ep.Buffer.capture(),
            expert_alignment=128,
            **waits,
        )
        event.current_stream_wait()
        assert counts == [128 * (ids == local).any() for local in range(inputs.local)]
        y = moe(widened(rows), ids, weights, inputs.first_expert).bfloat16()
        summed, _, event = buffer.combine(
            y, handle, previous_event=deep_ep.Buffer.capture(), **waits
        )
        event.current_stream_wait()
        return summed

    def decode():
        waits = {"async_finish": not hooks, "return_recv_hook": hooks}
        rows, counts, handle, event, hook = buffer.low_latency_dispatch(
            held.x,
            held.ids,
            MOST,
            EXPERTS,
            use_fp8=True,
            round_scale=False,
            use_ue8m0=False,
            **waits,
        )
        hook() if hooks else event.current_stream_wait()
        y = masked_experts(held, rows, counts)
        summed, event, hook = buffer.low_latency_combine(
            x=y, topk_idx=held.ids, topk_weights=held.weights, handle=handle, **waits
        )
        hook() if hooks else event.current_stream_wait()
        return summed

    for seed in range(2):
        prompt = Inputs(group, seed, tokens=50)
        check_layer(prefill(prompt), prompt)
        buffer.clean_low_latency_buffer(MOST, HIDDEN, EXPERTS)
        check_in_graph(decode, held)


@on_ranks(2, 4)
def test_sglang_v2(group):
    held = Inputs(group)
    buffer = deep_ep.ElasticBuffer(
        process_group(group),
        num_max_tokens_per_rank=MOST,
        hidden=HIDDEN,
        num_topk=TOP_K,
        use_fp8_dispatch=True,
        allow_hybrid_mode=True,
        sl_idx=0,
        prefer_overlap_with_compute=False,
    )
    assert buffer.num_bytes > 0

    def step(x, expand, sync):
        rows, ids, weights, handle, event = buffer.dispatch(
            x,
            topk_idx=held.ids,
            topk_weights=held.weights,
            num_experts=EXPERTS,
            num_max_tokens_per_rank=MOST,
            expert_alignment=128,
            num_sms=0,
            use_tma_aligned_col_major_sf=isinstance(x, tuple),
            do_cpu_sync=sync,
            do_expand=expand,
        )
        wait_if_any(event)
        if expand:
            y = grouped_experts(held, rows, weights, handle.psum_num_recv_tokens_per_expert)
        else:
            assert handle.psum_num_recv_tokens_per_scaleup_rank[-1].item() == len(ids)
            y = moe(widened(rows), ids, weights, held.first_expert).bfloat16()
        summed, _, event = buffer.combine(y, handle=handle, topk_weights=weights)
        wait_if_any(event)
        return summed

    for expand in (False, True):
        check_layer(step(quantized(held, held.x), expand, sync=True), held)
    check_in_graph(lambda: step(held.x, expand=True, sync=False), held)


def titan_buffer(group):
    ranks = process_group(group)

    def hint(tokens):
        return deep_ep.ElasticBuffer.get_buffer_size_hint(
            ranks, tokens, HIDDEN, num_topk=TOP_K, use_fp8_dispatch=False
        )

    buffer = deep_ep.ElasticBuffer(
        ranks,
        num_bytes=hint(MOST),
        num_max_tokens_per_rank=MOST,
        hidden=HIDDEN,
        num_topk=TOP_K,
        use_fp8_dispatch=False,
        deterministic=True,
        explicitly_destroy=True,
    )
    # It keeps a buffer by these, and fails if that one's token bound is too low.
    assert buffer.group == ranks and buffer.deterministic
    assert hint(MOST) <= buffer.num_bytes < hint(MOST + 1)
    return buffer


def titan_dispatch(buffer, inputs, static):
    return buffer.dispatch(
        inputs.x,
        topk_idx=inputs.ids,
        topk_weights=inputs.weights,
        num_experts=EXPERTS,
        num_max_tokens_per_rank=MOST,
        num_sms=buffer.get_theoretical_num_sms(EXPERTS, TOP_K),
        do_expand=static,
        do_cpu_sync=not static,
    )[:4]


def titan_combine(buffer, y, handle):
    summed, _, event = buffer.combine(
        y, handle=handle, topk_weights=None, async_with_compute_stream=True
    )
    event.current_stream_wait()
    return summed


@on_ranks(2, 4)
def test_torchtitan_trains(group):
    """With activation checkpointing: the backward pass pairs a replay with the first handle."""
    buffer, inputs = titan_buffer(group), Inputs(group)
    rows, ids, weights, handle = titan_dispatch(buffer, inputs, static=False)
    assert sum(handle.num_recv_tokens_per_expert_list) == (ids >= 0).sum()
    y = moe(rows, ids, weights, inputs.first_expert).bfloat16()
    check_layer(titan_combine(buffer, y, handle), inputs)

    rows, ids, weights, _ = titan_dispatch(buffer, inputs, static=False)
    y = moe(rows.requires_grad_(), ids, weights.requires_grad_(), inputs.first_expert).bfloat16()
    y.backward(
        buffer.dispatch(inputs.bias, handle=handle, num_sms=handle.num_sms, do_cpu_sync=False)[0]
    )
    gradients = buffer.combine(rows.grad, handle=handle, topk_weights=weights.grad)[:2]

    leaves = inputs.x.requires_grad_(), inputs.weights.requires_grad_()
    moe(leaves[0], inputs.ids, leaves[1]).backward(inputs.bias.float())
    for found, leaf in zip(gradients, leaves, strict=True):
        assert_close(found, leaf.grad, 0.05)


@on_ranks(2, 4)
def test_torchtitan_generates(group):
    buffer, held = titan_buffer(group), Inputs(group)

    def step():
        rows, _, weights, handle = titan_dispatch(buffer, held, static=True)
        y = grouped_experts(held, rows, weights, handle.psum_num_recv_tokens_per_expert)
        return titan_combine(buffer, y, handle)

    check_in_graph(step, held)
