"""An exchange gives its memory back while it sleeps."""

from unittest import mock

import pytest
import torch
from layer_steps import ExpertsStep, make_layer
from support import job, topology
from support.capture import capture
from support.environment import ON_GPU, gpu_only
from support.pool import on_ranks
from support.resources import shared_bytes
from support.trips import Trip, make_case, make_exchange

import ep
from ep.exchange.memory.scratch import Scratch

MB = 10**6
LARGE = {"hidden": 4096, "max_tokens": 256}


def used_bytes():
    """By all ranks together, as they share the GPU; on the CPU, what this one maps."""
    found = shared_bytes()
    if ON_GPU:
        job.barrier()
        free, total = torch.cuda.mem_get_info()
        found = max(job.gather(total - free))
    return found


@pytest.mark.parametrize("on_failure", ["raise", "mask"])
@pytest.mark.parametrize("nodes", ["1x4", "2x2"])
@on_ranks(4)
def test_sleep_gives_the_memory_back(group, nodes, on_failure):
    def use(exchange):
        case = make_case(exchange, 256)
        for static in (False, True):
            Trip(exchange, case, static=static).check_fp8(ep.FP8())

    group = topology.regroup(group, nodes)
    with make_exchange(group, **LARGE, on_failure=on_failure) as first:
        use(first)  # which loads the kernels
    before, most = used_bytes(), 8 * MB * (4 if ON_GPU else 1)
    exchange = make_exchange(group, **LARGE, on_failure=on_failure)
    for _ in range(2):
        use(exchange)
        assert used_bytes() - before > most
        exchange.sleep()
        assert used_bytes() - before < most
        exchange.wake()
    use(exchange)


@pytest.mark.parametrize("settings", [{}, {"exact": True}, {"replicas": 1}], ids=str)
@pytest.mark.parametrize("nodes", ["1x4", "2x2"])
@on_ranks(4)
def test_graphs_and_routes_outlast_a_sleep(group, nodes, settings):
    exchange = make_exchange(topology.regroup(group, nodes), max_tokens=16, **settings)
    case = make_case(exchange)
    step, trip = ExpertsStep(*make_layer(exchange), case), Trip(exchange, case, static=True)
    with torch.no_grad():
        replay = capture(lambda: step.experts(step.x, step.ids, step.topk_weights, static=True))
        expected, batch = replay(), trip.dispatch()
    exchange.sleep()
    # So that the new scratch cannot lie where the old one did.
    others = [make_exchange(exchange.group, max_tokens=16, **settings) for _ in range(2)]
    exchange.wake()
    for other in others:
        other.close()
    with torch.no_grad():
        assert torch.equal(replay(), expected)
    trip.check_result(trip.combine(batch))
    step.run()


@on_ranks(2)
def test_calls_raise_until_it_wakes(group):
    exchange = make_exchange(group, max_tokens=16)
    trip = Trip(exchange, make_case(exchange))
    exchange.wake()
    batch = trip.dispatch()
    for _ in range(2):
        exchange.sleep()
    exchange.check()  # as a saver does
    for call in (
        trip.dispatch,
        lambda: trip.dispatch(static=True),
        lambda: trip.dispatch(layout="none"),
        lambda: trip.combine(batch),
        exchange.trim,
    ):
        with pytest.raises(ep.InputError, match=r"the exchange is asleep; call wake\(\) first"):
            call()
    exchange.wake()
    trip.run()


@gpu_only
@on_ranks(2)
def test_a_replay_during_sleep_gives_nan(group):
    exchange = make_exchange(group, max_tokens=16)
    trip = Trip(exchange, make_case(exchange), static=True)
    replay = capture(lambda: trip.combine(trip.dispatch()))
    exchange.sleep()
    assert replay().isnan().all()
    exchange.wake()
    trip.check_result(replay())


@on_ranks(2)
def test_all_sleep_on_if_one_lacks_the_memory(group):
    exchange = make_exchange(group, max_tokens=16)
    exchange.sleep()
    lacking = mock.Mock(side_effect=ep.Error("out of memory"))
    real = Scratch.allocate_reserved
    with (
        mock.patch.object(Scratch, "allocate_reserved", lacking if group.rank else real),
        pytest.raises(ep.Error, match="wake failed on rank 1: out of memory"),
    ):
        exchange.wake()
    with pytest.raises(ep.InputError, match="asleep"):
        exchange.trim()
    exchange.wake()
    Trip(exchange, make_case(exchange), static=True).run()
