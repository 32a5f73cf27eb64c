"""Shrinking, and who is named for a failure. Ranks are threads, with faults at chosen messages."""

import contextlib
import itertools
import queue
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
from test_channel import TIMEOUT, connect

import ep
from ep.comm import channel as channel_module
from ep.comm.connection import Kind

NODES = (0, 0, 1, 1, 2)


class Killed(BaseException):
    pass


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def channels(stack):
    return connect(stack, nodes=NODES)


def kill(channel):
    channel.plane.close()  # with no LEAVE message


def kill_at_message(channel, count, order):
    """Its broadcasts go out in a random order, and end after `count` single messages."""
    send, sent = channel.send, itertools.count()

    def send_until_killed(ranks, kind, value=None):
        for rank in order.sample(sorted(ranks), len(ranks)):
            if kind is not Kind.LEAVE and next(sent) == count:
                raise Killed
            send([rank], kind, value)

    channel.send = send_until_killed


def shrink_all(stack, channels, ranks, timeout=TIMEOUT):
    """Gives the new channel and the members, or the error, by rank."""

    def shrink(rank):
        try:
            successor, members = channels[rank].shrink(timeout)
        except (Killed, ep.Error) as error:
            return error
        stack.callback(successor.close)
        return successor, members

    with ThreadPoolExecutor(len(ranks)) as threads:
        return dict(zip(ranks, threads.map(shrink, ranks), strict=True))


def assert_they_talk(channels):
    with ThreadPoolExecutor(len(channels)) as threads:
        rounds = threads.map(lambda own: own.all_gather(own.rank, "a test"), channels)
        assert [[m.value for m in own] for own in rounds] == [[*range(len(channels))]] * len(
            channels
        )


@pytest.mark.parametrize("seed", range(40))
def test_deaths_at_any_message_leave_one_view(stack, channels, seed):
    order = random.Random(seed)
    dead, *doomed = order.sample(range(5), 2 + seed % 2)
    survivors = sorted({*range(5)} - {dead, *doomed})
    kill(channels[dead])
    for rank in doomed:
        kill_at_message(channels[rank], order.randrange(10), order)
    found = shrink_all(stack, channels, [*survivors, *doomed])
    (members,) = {found[rank][1] for rank in survivors}
    assert {*survivors} <= {*members} <= {*survivors, *doomed}

    # A rank that died after its proposal is still a member, until the next time.
    for rank in doomed:
        if not isinstance(found[rank], Killed):
            assert found[rank][1] == members
            kill(found[rank][0])
    again = shrink_all(stack, {rank: found[rank][0] for rank in survivors}, survivors)
    assert {tuple(members[r] for r in old) for _, old in again.values()} == {tuple(survivors)}
    assert_they_talk([successor for successor, _ in again.values()])


def test_a_decision_is_adopted_by_a_rank_that_missed_a_proposal(stack, channels):
    """Rank 4's proposal reaches only rank 0, and it then says no more."""
    channels[4].send([0], Kind.PROPOSAL, [])
    found = shrink_all(stack, channels, range(4))
    assert {members for _, members in found.values()} == {(0, 1, 2, 3, 4)}


def test_the_messages_of_a_broken_round_do_not_reach_the_new_group(stack, channels):
    channels[1].send([0, 2], Kind.DATA, "stale")
    with pytest.raises(ep.PeerError):
        channels[3].all_gather("stale", "a test", timeout=0.01)
    assert_they_talk([own for own, _ in shrink_all(stack, channels, range(5)).values()])


def test_a_silent_majority_is_left_out(stack, channels):
    assert shrink_all(stack, channels, [4], 0.1)[4][1] == (4,)
    for error in shrink_all(stack, channels, range(4)).values():
        assert "was left out when rank 4 shrank the group" in str(error)


@pytest.mark.parametrize("attempt", range(10))
def test_of_ranks_that_evict_each_other_at_most_one_side_goes_on(stack, channels, attempt):
    found = shrink_all(stack, channels, range(5), 1e-4 * 2**attempt)
    views = {rank: own[1] for rank, own in found.items() if not isinstance(own, ep.Error)}
    working = {view for view in views.values() if all(views.get(rank) == view for rank in view)}
    assert len(working) <= 1, views


def split_all(stack, channels):
    """As an exchange's are."""
    with ThreadPoolExecutor(len(channels)) as threads:
        splits = list(threads.map(lambda own: own.split(TIMEOUT), channels))
    for own in splits:
        stack.callback(own.close)
    return splits


def await_leaving(channel, *ranks):
    with channel.plane.lock:
        assert channel.plane.wait(lambda: all(channel.peers[r].has_left for r in ranks), TIMEOUT)


def test_a_report_is_passed_on_unchanged(stack, channels):
    own = split_all(stack, channels)
    own[2].leave(ep.PeerError("rank 4 did not come", [4]))
    await_leaving(own[1], 2)
    own[1].leave(own[1].explain_gone([2], "dispatch"))
    await_leaving(own[0], 1)
    error = own[0].explain_gone([1], "combine")
    assert str(error) == 'rank 4 made combine fail; rank 2 reports "rank 4 did not come"'
    assert error.ranks == (4,)
    await_leaving(own[4], 2)
    assert own[4].explain_gone([2], "combine").ranks == (4,)


def test_a_dead_rank_is_named_before_one_that_has_closed(stack, channels):
    own = split_all(stack, channels)
    own[1].close()
    await_leaving(own[0], 1)
    assert own[0].explain_gone([1], "combine").ranks == (1,)
    kill(own[3])
    await_leaving(own[0], 3)
    assert own[0].explain_gone([1], "combine").ranks == (3,)


def test_a_rank_that_has_closed_is_named_before_one_that_it_made_give_up(stack, channels):
    own = split_all(stack, channels)
    own[1].close()
    await_leaving(own[2], 1)
    own[2].leave(own[2].explain_gone([1], "dispatch"))
    await_leaving(own[0], 1, 2)
    error = own[0].explain_gone([1, 2], "combine")
    assert (str(error), error.ranks) == ("rank 1 exited, closed or gave up during combine", (1,))


def test_a_timeout_names_the_rank_that_does_not_answer(stack, channels):
    own = split_all(stack, channels)
    with own[3].plane.lock, mock.patch.object(channel_module, "LIVENESS_CHECK_SECONDS", 1):
        error = own[0].explain_late([1, 2], "combine", 7)  # as if rank 3 were stopped
    assert (str(error), error.ranks) == ("rank 3 did not reach combine within 7 s", (3,))
    assert own[0].explain_late([1, 2], "combine", 7).ranks == (1, 2)


def test_a_failed_kernel_that_nobody_asks_about_releases_the_peers(stack, channels, monkeypatch):
    monkeypatch.setattr(channel_module, "GRACE_SECONDS", 0.1)
    own, gone, has_failed = split_all(stack, channels), queue.Queue(), threading.Event()
    own[0].watch(gone.put)
    own[1].watch(lambda rank: has_failed.set(), None, has_failed.is_set)
    kill(own[4])
    assert {gone.get(timeout=TIMEOUT), gone.get(timeout=TIMEOUT)} == {1, 4}
    assert own[0].explain_gone([1], "combine").ranks == (4,)
