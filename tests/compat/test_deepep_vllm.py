"""The calls that vLLM 0.35 makes, in its order and with its arguments."""

import pytest
import torch
from drop_in import (
    EXPERTS,
    HIDDEN,
    TOP_K,
    Inputs,
    deep_ep,
    moe,
    process_group,
    quantized,
)
from replays import (
    MOST,
    check_in_graph,
    check_layer,
    masked_experts,
    wait_if_any,
    widened,
)
from support.pool import on_ranks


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
