"""Going on without ranks that have died or stopped."""

import signal
import time
from unittest import mock

import pytest
from support import crowd
from support.crowd import Crowd
from support.environment import DEVICE, TIMEOUT
from support.pool import on_ranks
from support.resources import held
from support.trips import Trip, check_both_layouts, make_case, make_exchange

import ep
from ep.comm.channel import Channel
from ep.exchange.communicator import Communicator

within_and_between = pytest.mark.parametrize("nodes", ["", "2x2"], ids=["one node", "two nodes"])


def assert_works(group):
    with make_exchange(group, max_tokens=9) as exchange:
        case = make_case(exchange)
        check_both_layouts(exchange, case)
        Trip(exchange, case, static=True).check_gradients()


def go_on(group, timeout=TIMEOUT):
    smaller = group.shrink(timeout)
    assert smaller.old_ranks[smaller.rank] == group.rank
    assert (smaller.size, smaller.device) == (len(smaller.old_ranks), group.device)
    assert_works(smaller)
    return smaller.old_ranks


def lose_a_rank(rank, victim, moment):
    group = ep.init(DEVICE)
    assert group.old_ranks == (0, 1, 2, 3)
    steps = {"connecting": (Channel, "split"), "sharing": (Communicator, "share_segments")}
    if rank == victim and moment in steps:
        mock.patch.object(*steps[moment], side_effect=lambda *_: crowd.die()).start()
    with pytest.raises(ep.PeerError) as caught:
        exchange = make_exchange(group, timeout=10 * crowd.LIMIT if DEVICE == "cpu" else TIMEOUT)
        trip = Trip(exchange, make_case(exchange))
        if rank == victim and moment == "dispatch":
            crowd.die()
        batch = trip.dispatch()
        if rank == victim:
            crowd.die()
        trip.combine(batch)
        exchange.check()
    assert caught.value.ranks == (victim,)
    assert str(caught.value).startswith(f"rank {victim} exited")
    return go_on(group)


@within_and_between
@pytest.mark.parametrize(
    ("victim", "moment"), [(2, "connecting"), (0, "sharing"), (2, "dispatch"), (0, "combine")]
)
def test_the_survivors_name_the_dead_rank_and_go_on(nodes, victim, moment):
    survivors = tuple(rank for rank in range(4) if rank != victim)
    with Crowd(4, lose_a_rank, victim, moment, nodes=nodes) as ranks:
        assert ranks.results(survivors) == [survivors] * 3


def lose_one_after_another(rank):
    group, seen = ep.init(DEVICE), []
    while group.size > 1:
        if group.rank == 0:
            crowd.die()
        group = group.shrink(TIMEOUT)
        seen.append((group.old_ranks, group._nodes, group._network is None))
        assert_works(group)
    return seen


def test_a_group_shrinks_down_to_one_node_and_one_rank():
    with Crowd(4, lose_one_after_another, nodes="2x2") as ranks:
        (seen,) = ranks.results([3])
    assert seen == [((1, 2, 3), (0, 1, 1), False), ((1, 2), (0, 0), True), ((1,), (0,), True)]


def shares_before_and_after(rank):
    """On the CPU, ranks share the processors as they would a GPU's multiprocessors."""
    group = ep.init(DEVICE)
    with (
        mock.patch("os.sched_getaffinity", return_value=range(6)),
        mock.patch("torch.get_num_threads", return_value=6),
    ):
        before = make_exchange(group).num_sms
        if rank == 1:
            crowd.die()
        group = group.shrink(TIMEOUT)
        assert_works(group)
        return before, make_exchange(group).num_sms


def test_the_survivors_share_the_device_anew():
    with Crowd(3, shares_before_and_after) as ranks:
        for before, after in ranks.results([0, 2]):
            assert after // 3 == before // 2 > 0


def stop_a_rank(rank, victim):
    group = ep.init(DEVICE)
    assert_works(group)  # first uses are slow, and the timeout here is short
    exchange = make_exchange(group, timeout=3)
    trip = Trip(exchange, make_case(exchange))
    if rank == victim:
        crowd.stop()
    with pytest.raises(ep.PeerError, match=f"rank {victim} did not reach dispatch") as caught:
        trip.dispatch()
    assert caught.value.ranks == (victim,)
    if rank != victim:
        return go_on(group, 8)
    for _ in "ab":
        with pytest.raises(ep.Error, match=f"^this rank, {victim}, was left out") as caught:
            group.shrink()
        assert not isinstance(caught.value, ep.PeerError)


@pytest.mark.parametrize(("size", "nodes", "victim"), [(3, "", 1), (2, "2x1", 0)])
def test_a_stopped_rank_is_left_out_and_forms_no_rival_group(size, nodes, victim):
    survivors = tuple(rank for rank in range(size) if rank != victim)
    with Crowd(size, stop_a_rank, victim, nodes=nodes) as ranks:
        assert ranks.results(survivors) == [survivors] * len(survivors)
        ranks.wake(victim)  # the others have exited, which must not mislead it
        ranks.results([victim])


def wait_elsewhere(rank):
    """Ranks 1 and 2 have not heard of any failure, and would wait for rank 0."""
    group = ep.init(DEVICE)
    exchange = make_exchange(group)
    trip = Trip(exchange, make_case(exchange))
    if rank > 0:
        with pytest.raises(ep.PeerError, match="exited, closed or gave up") as caught:
            trip.dispatch() if rank == 1 else make_exchange(group)
        assert 0 in caught.value.ranks
    assert go_on(group) == (0, 1, 2)
    with pytest.raises(ep.PeerError):
        trip.dispatch()
    for call in (group.shrink, lambda: make_exchange(group)):
        with pytest.raises(
            ep.InputError, match=r"has shrunk; use the one that shrink\(\) returned"
        ):
            call()


def test_shrinking_ends_the_old_group_and_the_waits_in_it():
    with Crowd(3, wait_elsewhere) as ranks:
        ranks.results(range(3))


def interrupt_shrinking(rank):
    group = ep.init(DEVICE)
    if rank == 0:
        with pytest.raises(KeyboardInterrupt):
            crowd.suffer(signal.SIGINT, 0.5)
            group.shrink(10 * crowd.LIMIT)
        with pytest.raises(ep.Error, match="its shrink was interrupted"):
            make_exchange(group)
        return None
    crowd.stop()
    return go_on(group)


def test_ctrl_c_while_shrinking():
    with Crowd(2, interrupt_shrinking) as ranks:
        ranks.results([0])
        ranks.wake(1)
        assert ranks.results([1]) == [(1,)]


@on_ranks(2)
def test_a_wrong_timeout_changes_nothing(group):
    for timeout in (0, float("inf"), "1"):
        with pytest.raises(ep.InputError, match=f"timeout is {timeout!r}; it must be a positive"):
            group.shrink(timeout)
    assert_works(group)


@on_ranks(3)
def test_shrinking_holds_no_more_than_before(group):
    assert_works(group)
    time.sleep(0.1)  # the system lists a thread for a moment after it has been joined
    before = held()
    for _ in range(50):
        group = group.shrink(TIMEOUT)
    assert all(count <= before[name] for name, count in held().items())
    assert group.size == 3
    assert_works(group)
