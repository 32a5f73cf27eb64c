"""Ranks that end early, die while the group is made, or are interrupted."""

import datetime
import signal
import time
from unittest import mock

import pytest
import torch.distributed as dist
from support import crowd
from support.crowd import Crowd
from support.environment import DEVICE
from support.trips import Trip, make_case, make_exchange
from test_shrinking import go_on, within_and_between

import ep
from ep.comm import launchers, listener


def await_file(path):
    while not path.exists():
        time.sleep(0.02)


def exit_early(rank, gone):
    exchange = ep.Exchange(ep.init(DEVICE), num_experts=16, hidden=64, top_k=4, timeout=60)
    trip = Trip(exchange, make_case(exchange))
    batch = trip.dispatch()
    result = trip.combine(batch, y=trip.visible_y(batch))
    crowd.kept.append(exchange)  # until the process ends
    if rank != 0:
        await_file(gone)
        time.sleep(1.5)  # longer than a remote rank's grace
        exchange.check()
    trip.check_batch(batch)
    trip.check_result(result)


@within_and_between
def test_rank_0_exits_early_without_closing(nodes, tmp_path):
    with Crowd(4, exit_early, tmp_path / "gone", nodes=nodes) as ranks:
        ranks.results([0])
        (tmp_path / "gone").touch()
        ranks.results([1, 2, 3])


def join(rank, way, folder):
    """Gives the call that makes the group."""
    if way == "init":
        return lambda: ep.init(DEVICE)
    store, timeout = dist.FileStore(str(folder / "store"), 4), datetime.timedelta(hours=1)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=4, timeout=timeout)
    dist.barrier()
    return lambda: ep.Group(dist.group.WORLD, DEVICE)


def die_while_joining(rank, victim, way, folder):
    make = join(rank, way, folder)
    if rank == victim:
        mock.patch.object(listener.Listener, "__init__", lambda *_: crowd.die()).start()
    with pytest.raises(ep.PeerError) as caught:
        make()
    return str(caught.value), caught.value.ranks


@pytest.mark.parametrize(
    ("way", "victim", "nodes"), [("init", 2, ""), ("init", 0, "2x2"), ("gloo", 2, "")]
)
def test_a_death_while_the_group_is_made(way, victim, nodes, tmp_path):
    with Crowd(4, die_while_joining, victim, way, tmp_path, nodes=nodes) as ranks:
        errors = ranks.results([rank for rank in range(4) if rank != victim])
    assert errors == [(f"rank {victim} exited during making the group", (victim,))] * 3


def never_come(rank, victim):
    launchers.SET_UP_TIMEOUT = 5
    if rank != victim:
        with pytest.raises(ep.PeerError) as caught:
            ep.init(DEVICE)
        return caught.value.ranks


@pytest.mark.parametrize("victim", [0, 1])
def test_a_rank_that_never_comes_is_named(victim):
    with Crowd(2, never_come, victim) as ranks:
        assert ranks.results([1 - victim]) == [(victim,)]


def interrupt_joining(rank, victim, way, folder):
    make = join(rank, way, folder)
    if rank != victim:
        return await_file(folder / "over")
    with pytest.raises(KeyboardInterrupt):
        crowd.suffer(signal.SIGINT, 0.5)
        make()
    crowd.note("interrupted")


@pytest.mark.parametrize(("way", "victim"), [("init", 0), ("init", 1), ("gloo", 1)])
def test_ctrl_c_while_the_group_is_made(way, victim, tmp_path):
    with Crowd(4, interrupt_joining, victim, way, tmp_path) as ranks:
        ranks.await_note("interrupted", [victim])
        (tmp_path / "over").touch()


def interrupt_set_up(rank, interrupted):
    group = ep.init(DEVICE)
    if rank == 2:
        with pytest.raises(KeyboardInterrupt):
            crowd.suffer(signal.SIGINT, 0.5)
            make_exchange(group)
        interrupted.touch()
    await_file(interrupted)
    with pytest.raises(ep.PeerError, match="left set-up through KeyboardInterrupt") as caught:
        make_exchange(group)
    assert caught.value.ranks == (2,)
    return go_on(group)


@within_and_between
def test_ctrl_c_while_an_exchange_is_made(nodes, tmp_path):
    with Crowd(4, interrupt_set_up, tmp_path / "interrupted", nodes=nodes) as ranks:
        assert ranks.results(range(4)) == [(0, 1, 2, 3)] * 4
