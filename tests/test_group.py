"""Groups, and their choice of device and back end."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support import job
from support.crowd import Crowd
from support.environment import DEVICE
from support.pool import on_ranks
from support.trips import check_both_layouts, make_case, make_exchange

import ep
from ep._base import backends


def assert_works(group):
    exchange = make_exchange(group)
    check_both_layouts(exchange, make_case(exchange))


@on_ranks(1, 3, 8)
def test_attributes(group):
    assert job.gather(group.rank) == list(range(group.size))
    assert group.device.type == DEVICE
    assert repr(group) == f"Group(rank={group.rank}, size={group.size}, device={group.device})"


@on_ranks(8)
def test_subgroups_work_side_by_side(group):
    members = [[1, 4, 6], [0, 2, 3, 5, 7]]
    comms = [dist.new_group(ranks) for ranks in members]
    own = 0 if group.rank in members[0] else 1
    with pytest.raises(ep.InputError, match="that this process belongs to"):
        ep.Group(comms[1 - own], group.device)
    subgroup = ep.Group(comms[own], group.device)
    assert (subgroup.rank, subgroup.size) == (members[own].index(group.rank), len(members[own]))
    job.barrier()
    dist.destroy_process_group(comms[own])  # it serves construction only
    # The two subgroups share a GPU without knowing of each other.
    exchange = make_exchange(subgroup, num_sms=2)
    check_both_layouts(exchange, make_case(exchange))


@on_ranks(8)
def test_init_joins_the_default_process_group(group):
    with mock.patch.object(ep.comm.launchers, "find_launcher", return_value=None):
        joined = ep.init(DEVICE)
    assert (joined.rank, joined.size, joined.device) == (group.rank, 8, group.device)
    assert_works(joined)


@on_ranks(2)
def test_the_default_device_is_a_gpu_if_there_is_one(group):
    if DEVICE == "cuda" or not torch.cuda.device_count():
        assert ep.Group(job.subgroups[2]).device == group.device
    on_cpu = ep.Group(job.subgroups[2], "cpu")
    assert on_cpu.device == torch.device("cpu")
    assert_works(on_cpu)


@pytest.mark.parametrize("comm", [None, 4, "gloo"])
def test_comm_must_be_a_communicator(comm):
    with pytest.raises(ep.InputError, match=f"comm is {comm!r}; it must be a torch.distributed"):
        ep.Group(comm)


@on_ranks(2)
def test_a_wrong_device_on_one_rank_raises_on_all(group):
    for device in ("abacus", "meta", 1.5):
        with pytest.raises(ep.InputError, match=f"on rank 1: device is {device!r}; it must be"):
            ep.Group(job.subgroups[2], device if group.rank else group.device)
    # Which of the two it is depends on the build.
    with pytest.raises(ep.Error, match=r"on rank 1: (device is 'cuda:99'|.* back end)"):
        ep.Group(job.subgroups[2], "cuda:99" if group.rank else group.device)
    if DEVICE == "cuda":
        with pytest.raises(ep.InputError, match="disagree on device"):
            ep.Group(job.subgroups[2], "cpu" if group.rank else group.device)


def ask_for_a_gpu(group, folder):
    with (
        mock.patch.object(backends._core, "__file__", str(folder / "_core.so")),
        mock.patch.object(backends, "load_backend", backends.load_backend.__wrapped__),
        pytest.raises(ep.Error) as caught,
    ):
        ep.Group(job.subgroups[group.size], "cuda")
    return str(caught.value)


def test_a_gpu_back_end_that_is_not_built(pool, tmp_path):
    for message in pool.run(2, ask_for_a_gpu, tmp_path):
        assert "on ranks 0, 1: this build of ep lacks the" in message
        assert "=ON pip install" in message


def test_a_gpu_back_end_that_does_not_load(pool, tmp_path):
    for name in ("cuda", "hip"):
        (tmp_path / f"libep_{name}.so").write_text("not a library")
    (message,) = pool.run(1, ask_for_a_gpu, tmp_path)
    assert "back end does not load" in message


def test_an_unknown_instruction_set(monkeypatch):
    monkeypatch.setenv("EP_CPU_ISA", "mmx")
    with pytest.raises(ep.Error, match="EP_CPU_ISA is 'mmx'; this processor has"):
        backends.load_backend.__wrapped__("host")


def join_through_a_gpu_back_end(rank):
    """NCCL's collectives run on the current GPU, so with no `set_device` all would be on GPU 0."""
    if DEVICE == "cuda":
        dist.init_process_group("nccl")  # which refuses two ranks on one GPU
    else:
        dist.init_process_group("cuda:gloo")  # which cannot communicate without a GPU
    for comm in (dist.group.WORLD, dist.group.WORLD, dist.new_group([0, 1])):
        group = ep.Group(comm, DEVICE)
        assert_works(group)
    return group.rank


def test_a_group_is_made_without_the_collectives_of_a_gpu_back_end():
    with Crowd(2, join_through_a_gpu_back_end) as ranks:
        assert ranks.results([0, 1]) == [0, 1]
