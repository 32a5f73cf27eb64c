"""The calls that torchtitan 0.4 makes, in its order and with its arguments."""

from drop_in import (
    EXPERTS,
    HIDDEN,
    TOP_K,
    Inputs,
    assert_close,
    deep_ep,
    moe,
    process_group,
)
from replays import MOST, check_in_graph, check_layer, grouped_experts
from support.pool import on_ranks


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
