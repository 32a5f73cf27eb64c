"""The calls that SGLang 1.0.1 makes, in its order and with its arguments."""

import pytest
from drop_in import (
    EXPERTS,
    HIDDEN,
    TOP_K,
    Inputs,
    deep_ep,
    moe,
    process_group,
    quantized,
    v1_dispatch,
)
from replays import (
    MOST,
    check_in_graph,
    check_layer,
    grouped_experts,
    masked_experts,
    wait_if_any,
    widened,
)
from support.pool import on_ranks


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
