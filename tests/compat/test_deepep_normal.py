"""The normal calls of the drop-in's V1 Buffer."""

import gc
import weakref

import pytest
import torch
from drop_in import (
    EXPERTS,
    HIDDEN,
    TOP_K,
    Inputs,
    assert_close,
    deep_ep,
    exchanges_of,
    quantized,
    v1_buffer,
    v1_dispatch,
)
from support import reference, topology
from support.capture import capture
from support.environment import cpu_only
from support.pool import on_ranks
from support.trips import DTYPES, assert_same

import ep


def ranks_of_tokens(inputs):
    homes = reference.homes(inputs.case, inputs.ids.cpu())
    return (homes[:, :, None] == torch.arange(inputs.group.size)).any(1)


def check_layout(buffer, inputs):
    per_rank, per_node, per_expert, in_rank, _ = buffer.get_dispatch_layout(inputs.ids, EXPERTS)
    expected, ids = ranks_of_tokens(inputs), inputs.ids.cpu()
    assert_same(in_rank, expected)
    assert_same(per_rank, expected.sum(0).int())
    assert_same(per_expert, torch.bincount(ids[ids >= 0], minlength=EXPERTS).int())
    nodes = torch.tensor(inputs.group._nodes)
    by_node = [expected[:, nodes == node].any(1).sum() for node in nodes.unique()]
    assert_same(per_node, torch.stack(by_node).int() if len(by_node) > 1 else None)


def check_round_trip(buffer, inputs, **options):
    arrival = inputs.arrival("rank")
    rows, ids, weights, counts, handle, event = v1_dispatch(
        buffer, inputs.x, inputs.ids, inputs.weights, expert_alignment=4, **options
    )
    event.current_stream_wait()
    assert_same(rows, arrival.x)
    assert_same(ids, arrival.topk_idx)
    assert_same(weights, arrival.weights)
    assert counts == [-(-count // 4) * 4 for count in arrival.counts.tolist()]

    prefixes, _, _, source_tokens, in_rank, _ = handle
    assert_same(prefixes[:, inputs.group.rank], arrival.rank_counts.cumsum(0).int())
    assert_same(source_tokens, arrival.source_token.int())
    assert_same(in_rank, ranks_of_tokens(inputs))

    y = inputs.here(arrival.y)
    summed, sums, event = buffer.combine(y, handle, weights + 1, inputs.bias, **options)
    event.current_stream_wait()
    assert_same(summed, inputs.summed("rank", bias=inputs.case.bias))
    # Every rank that a token went to adds to all its slots.
    own = torch.where(inputs.ids >= 0, inputs.weights, 0)
    torch.testing.assert_close(sums, own + in_rank.sum(1, keepdim=True))


@on_ranks(1, 2, 3, 8)
@pytest.mark.parametrize("overlap", [False, True])
def test_round_trip(group, overlap):
    buffer = v1_buffer(group)
    for seed in range(2):
        check_layout(buffer, Inputs(group, seed))
        check_round_trip(buffer, Inputs(group, seed), async_finish=overlap)
    assert len(exchanges_of(buffer)) == 2  # for the rows and for the weights


@cpu_only
@on_ranks(4)
def test_across_nodes(group):
    group = topology.regroup(group, "2x2")
    buffer = deep_ep.Buffer(group)
    check_layout(buffer, Inputs(group))
    check_round_trip(buffer, Inputs(group))
    buffer.destroy()


@on_ranks(2)
def test_one_buffer_serves_any_shape(group):
    buffer = v1_buffer(group)
    for dtype, hidden in zip(DTYPES, (HIDDEN, 72, 5), strict=True):
        check_round_trip(buffer, Inputs(group, hidden=hidden, dtype=dtype))


@on_ranks(3)
def test_new_rows_along_a_handle(group):
    buffer, first = v1_buffer(group), Inputs(group)
    handle = v1_dispatch(buffer, first.x, first.ids, None)[4]
    for hidden, dtype in ((HIDDEN, torch.bfloat16), (10, torch.float32)):
        other = Inputs(group, hidden=hidden, dtype=dtype)
        rows, *rest, _ = buffer.dispatch(-other.x, handle=handle)
        assert rest == [None] * 4
        arrival = other.arrival("rank")
        assert_same(rows, -arrival.x)
        assert_same(buffer.combine(other.here(arrival.y), handle)[0], other.summed("rank"))


@on_ranks(2)
def test_quantized_rows_travel_as_bytes(group):
    buffer, inputs = v1_buffer(group), Inputs(group, tokens=9, hidden=1024)

    def forms(x):
        rows, scales = quantized(inputs, x)
        exponents = reference.pack_exponents(reference.quantize(x.cpu(), 32, pow2=True)[1])
        yield rows, scales
        yield rows, scales.T.contiguous().T
        yield rows, inputs.here(exponents)
        yield rows.view(torch.int8), scales[:, 0]
        yield rows

    for sent, expected in zip(forms(inputs.x), forms(inputs.arrival("rank").x), strict=True):
        first, _, _, _, handle, _ = v1_dispatch(buffer, sent, inputs.ids, inputs.weights)
        for found in (first, buffer.dispatch(sent, handle=handle)[0]):
            assert type(found) is type(expected)
            pairs = (
                zip(found, expected, strict=True) if type(found) is tuple else [(found, expected)]
            )
            for pair in pairs:
                assert_same(*pair)
        y = inputs.here(inputs.arrival("rank").y)
        assert_same(buffer.combine(y, handle)[0], inputs.summed("rank"))


@on_ranks(3)
def test_dispatch_without_ids(group):
    buffer, inputs = v1_buffer(group), Inputs(group)
    _, _, per_expert, in_rank, _ = buffer.get_dispatch_layout(inputs.ids, EXPERTS)
    rows, ids, weights, counts, handle, _ = buffer.dispatch(
        inputs.x, is_token_in_rank=in_rank, num_tokens_per_expert=per_expert
    )
    arrival = inputs.arrival("rank")
    assert_same(rows, arrival.x)
    assert (ids, weights, counts) == (None, None, arrival.counts.tolist())
    assert_close(buffer.combine(rows, handle)[0], inputs.x * in_rank.sum(1, keepdim=True))


@on_ranks(3)
def test_worst_case_rows_in_a_graph(group):
    """The bound is tight, so one rank has more than its share of it."""
    buffer, tokens, worst = v1_buffer(group), [12, 3, 0], 15
    held = Inputs(group, tokens=tokens)

    def step():
        rows, ids, weights, counts, handle, _ = v1_dispatch(
            buffer, held.x, held.ids, held.weights, num_worst_tokens=worst
        )
        assert counts == []
        return rows, ids, *buffer.combine(rows, handle, weights)[:2]

    replay = capture(step)
    for seed in (1, 2):
        inputs = Inputs(group, seed, tokens=tokens)
        held.load(inputs)
        rows, ids, summed, sums = replay()
        arrival = inputs.arrival("rank", static=True, capacity=worst)
        assert_same(rows.cpu()[arrival.defined], arrival.x[arrival.defined])
        assert_same(ids, arrival.topk_idx)
        assert_close(summed.cpu(), inputs.x.cpu() * ranks_of_tokens(inputs).sum(1, keepdim=True))
        assert torch.equal(sums, torch.where(inputs.ids >= 0, inputs.weights, 0))


@on_ranks(2)
def test_nothing_is_recorded_or_kept(group):
    """Clients bring their own backward pass, whose context holds the handle."""
    buffer, inputs = v1_buffer(group), Inputs(group, tokens=5)
    x, weights = inputs.x.requires_grad_(), inputs.weights.requires_grad_()
    rows, _, weights, _, handle, _ = v1_dispatch(buffer, x, inputs.ids, weights)
    assert not any(t.requires_grad for t in (rows, weights, buffer.combine(rows, handle)[0]))
    references = [weakref.ref(rows), weakref.ref(weights)]
    del rows, weights
    gc.collect()
    assert [reference() for reference in references] == [None, None]


@on_ranks(2)
def test_torch_defaults_do_not_matter(group):
    inputs = Inputs(group)
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.device("meta"), torch.inference_mode():
            buffer = v1_buffer(group)
            rows, _, weights, _, handle, _ = v1_dispatch(
                buffer, inputs.x, inputs.ids, inputs.weights
            )
            sums = buffer.combine(rows, handle, weights)[1]
            source_tokens = list(handle)[3]
    finally:
        torch.set_default_dtype(torch.float32)
    assert_same(source_tokens, inputs.arrival("rank").source_token.int())
    assert torch.equal(sums, torch.where(inputs.ids >= 0, inputs.weights, 0))


@on_ranks(2)
def test_one_ranks_bad_input_raises_on_all(group):
    buffer, inputs = v1_buffer(group), Inputs(group, tokens=5)
    ids = inputs.ids.clone()
    if group.rank == 1:
        ids[2, 1] = 1000
    with pytest.raises(ep.InputError, match=r"topk_idx\[2, 1\] is 1000"):
        v1_dispatch(buffer, inputs.x, ids, inputs.weights)
    rows, _, _, _, handle, _ = v1_dispatch(buffer, inputs.x, inputs.ids, inputs.weights)
    with pytest.raises(ep.InputError, match="has shape"):
        buffer.combine(rows[group.rank :], handle)
    check_round_trip(buffer, inputs)


@on_ranks(2)
def test_wrong_arguments_are_named(group):
    buffer, inputs = v1_buffer(group), Inputs(group, tokens=5)
    x, ids, weights = inputs.x, inputs.ids, inputs.weights
    rows, _, _, _, handle, _ = v1_dispatch(buffer, x, ids, weights)
    calls = {
        "num_experts is 7": lambda: buffer.get_dispatch_layout(ids, 7),
        "num_tokens_per_expert": lambda: buffer.dispatch(x, topk_idx=ids),
        "topk_weights is given without": lambda: buffer.dispatch(x, handle, topk_weights=weights),
        "topk_idx is given with handle": lambda: buffer.dispatch(x, handle, topk_idx=ids),
        "handle is a tuple": lambda: buffer.combine(rows, tuple(handle)),
        "bias is a tuple of 3": lambda: buffer.combine(rows, handle, bias=(x, x, x)),
        "x is a pair of torch.bfloat16": lambda: v1_dispatch(buffer, (x, weights), ids, None),
        "x has shape": lambda: v1_dispatch(buffer, x[0], ids, None),
        "expert_alignment is 0": lambda: v1_dispatch(buffer, x, ids, None, expert_alignment=0),
        "disagree on top_k": lambda: v1_dispatch(buffer, x, ids[:, : TOP_K - 1 - group.rank], None),
    }
    for message, call in calls.items():
        with pytest.raises(ep.InputError, match=message):
            call()
    check_round_trip(buffer, inputs)
    buffer.destroy()
    with pytest.raises(ep.InputError, match="destroyed"):
        v1_dispatch(buffer, x, ids, weights)
