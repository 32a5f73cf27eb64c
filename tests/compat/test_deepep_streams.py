"""The drop-in's events, and its tensors' lifetimes while calls overlap other work."""

import pytest
import torch
from drop_in import EXPERTS, Inputs, deep_ep, v1_buffer, v1_dispatch, v2_buffer
from support.environment import gpu_only
from support.pool import on_ranks
from support.trips import assert_same

import ep


def keep_busy():
    torch.cuda._sleep(15_000_000)


def scribble(like):
    """Takes and overwrites any memory of that size that the current stream has freed."""
    return [torch.full_like(like, torch.nan) for _ in range(4)]


@on_ranks(1)
def test_an_event_runs_its_hook_once(group):
    event, runs = deep_ep.Buffer.capture(), []
    event.register_hook_after_wait(lambda: runs.append(1))
    with event:
        assert not runs
    assert event.event is not None
    with event(release_handle=True):
        pass
    assert (runs, event.event) == ([1], None)


@gpu_only
@on_ranks(2)
@pytest.mark.parametrize("with_event", [False, True])
def test_overlapped_calls_wait_for_inputs_and_keep_them(group, with_event):
    buffer, inputs = v1_buffer(group), Inputs(group, tokens=64)
    arrival = inputs.arrival("rank")
    y = inputs.here(arrival.y)

    def late(tensor):
        copy = torch.full_like(tensor, torch.nan)
        keep_busy()
        copy.copy_(tensor)
        return copy, {
            "async_finish": True,
            "previous_event": buffer.capture() if with_event else None,
        }

    for _ in range(3):
        x, waits = late(inputs.x)
        rows, _, _, _, handle, event = v1_dispatch(buffer, x, inputs.ids, inputs.weights, **waits)
        del x
        scribble(inputs.x)
        source_tokens = handle[3]
        event.current_stream_wait()
        answers, waits = late(y)
        summed, _, event = buffer.combine(answers, handle, **waits)
        del answers
        scribble(y)
        event.current_stream_wait()
        assert_same(summed, inputs.summed("rank"))
        assert_same(rows, arrival.x)
        assert_same(source_tokens, arrival.source_token.int())


@gpu_only
@on_ranks(2)
@pytest.mark.parametrize("low_latency", [False, True])
def test_a_dropped_result_is_not_reused_while_it_is_read(group, low_latency):
    buffer = v1_buffer(group) if low_latency else v2_buffer(group)
    first, second = (Inputs(group, seed, tokens=16) for seed in range(2))

    def send(inputs, after):
        if low_latency:
            rows, _, _, event, _ = buffer.low_latency_dispatch(
                inputs.x, inputs.ids, 16, EXPERTS, use_fp8=False, async_finish=True
            )
        else:
            options = {"num_experts": EXPERTS, "do_cpu_sync": False, "previous_event": after}
            rows, *_, event = buffer.dispatch(
                inputs.x, inputs.ids, async_with_compute_stream=True, **options
            )
        event.current_stream_wait()
        return rows

    early = buffer.capture()
    rows = send(first, early)
    keep_busy()
    copy = rows.clone()
    del rows
    send(second, early)
    arrival = first.arrival("padded" if low_latency else "rank", static=True, capacity=32)
    assert_same(copy.cpu()[arrival.defined], arrival.x[arrival.defined])


@gpu_only
@on_ranks(2)
def test_a_first_call_cannot_be_captured(group):
    buffer, inputs = v1_buffer(group), Inputs(group, tokens=4)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        inputs.x.neg_()  # a graph must not be empty
        with pytest.raises(ep.InputError, match="once before the capture"):
            buffer.low_latency_dispatch(inputs.x, inputs.ids, 4, EXPERTS)
