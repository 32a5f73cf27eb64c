"""Ranks in a container with Docker's 64 MB of /dev/shm, and with a memory limit."""

import contextlib
import os
import re
import resource
import subprocess
from pathlib import Path

import pytest
from support import job, topology
from support.environment import DEVICE, cpu_only
from support.namespaces import one_host
from support.pool import Pool
from support.trips import Trip, check_both_layouts, make_case, make_exchange

import ep

MIB = 1 << 20
CGROUPS = Path("/sys/fs/cgroup")  # in the container, an empty folder of its own
within_and_between = pytest.mark.parametrize("nodes", ["0,0", "0,1"])


@pytest.fixture(scope="module")
def host():
    with one_host() as host:
        mounts = f"mount -t tmpfs -o size=64m tmpfs /dev/shm && mount -t tmpfs tmpfs {CGROUPS}"
        subprocess.run([*host.enter, "sh", "-c", mounts], check=True, timeout=30)
        yield host


@pytest.fixture(scope="module")
def contained(host):
    environment = {"EP_TEST_NODES": ""}
    with contextlib.closing(Pool(2, DEVICE, environment, wrappers=[host.enter] * 2)) as pool:
        yield pool


def move_more_than_fits(group, nodes):
    sizes = os.statvfs("/dev/shm")
    assert sizes.f_blocks * sizes.f_frsize == 64 * MIB
    exchange = make_exchange(topology.regroup(group, nodes), hidden=4096, top_k=1, max_tokens=2500)
    assert exchange._communicator.scratch.reserved[0].size > 32 * MIB  # on each of two ranks
    Trip(exchange, make_case(exchange, 2500, bias=False)).run()
    assert not os.listdir("/dev/shm")


@within_and_between
def test_a_small_dev_shm_is_no_limit(contained, nodes):
    contained.run(2, move_more_than_fits, nodes)


@contextlib.contextmanager
def cgroup_with_room(room, cached=0):
    """The files that either version of cgroups would show. Nothing enforces them."""
    used = 1000 * MIB
    files = {"memory.max": used + room, "memory.current": used}
    files["memory.stat"] = f"anon 1\ninactive_file {cached}\ntotal_inactive_file 0"
    files |= {"memory/memory.limit_in_bytes": used + room, "memory/memory.usage_in_bytes": used}
    files["memory/memory.stat"] = f"inactive_file 0\ntotal_inactive_file {cached}"
    (CGROUPS / "memory").mkdir(exist_ok=True)
    job.barrier()
    for name, text in files.items():
        (CGROUPS / name).write_text(f"{text}\n")
    job.barrier()
    yield
    job.barrier()
    for name in files:
        (CGROUPS / name).unlink(missing_ok=True)
    job.barrier()


@contextlib.contextmanager
def out_of_memory(ranks, least):
    text = rf"failed on {ranks}: out of memory on cpu: ([\d,]+) more bytes are needed$"
    with pytest.raises(ep.Error, match=text) as caught:
        yield
    assert int(re.search(text, str(caught.value))[1].replace(",", "")) >= least


def pass_the_limit(group, nodes):
    group = topology.regroup(group, nodes)
    large = {"hidden": 4096, "max_tokens": 4000}
    with cgroup_with_room(120 * MIB), out_of_memory("ranks 0, 1", 60 * MIB):
        make_exchange(group, **large)
    with cgroup_with_room(120 * MIB, cached=500 * MIB):
        make_exchange(group, **large).close()

    exchange = make_exchange(group, hidden=4096)
    to_rank_1 = Trip(exchange, make_case(exchange, ids=[[15] * 1000] * 2))
    with cgroup_with_room(70 * MIB), out_of_memory("rank 1", 2000 * 8192):
        to_rank_1.dispatch()
    to_rank_1.run()


@cpu_only
@within_and_between
def test_a_memory_limit_is_an_error_on_all_ranks_and_not_a_kill(contained, nodes):
    contained.run(2, pass_the_limit, nodes)


def run_out_of_addresses(group, nodes):
    group, limits = topology.regroup(group, nodes), resource.getrlimit(resource.RLIMIT_AS)
    if group.rank == 1:
        used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 200 * MIB, limits[1]))
    try:
        # Far beyond the limit, since malloc may give back 64 MiB of addresses at any time.
        with out_of_memory("rank 1", 500 * MIB):
            make_exchange(group, hidden=4096, max_tokens=33000)
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
    exchange = make_exchange(group)
    check_both_layouts(exchange, make_case(exchange))


@cpu_only
@within_and_between
def test_a_ulimit_on_one_rank_is_an_error_on_all(contained, nodes):
    contained.run(2, run_out_of_addresses, nodes)


def die_with_open_exchanges(group):
    for nodes in ("0,0", "0,1"):
        exchange = make_exchange(topology.regroup(group, nodes))
        Trip(exchange, make_case(exchange)).run()
    job.barrier()
    job.die()


def test_nothing_is_left_after_kill_9(contained, host):
    contained.run(2, die_with_open_exchanges)
    assert not os.listdir(f"/proc/{host.pid}/root/dev/shm")
    shown = ["cat", "/proc/sysvipc/shm", "/proc/net/unix"]
    tables = subprocess.run([*host.enter, *shown], check=True, capture_output=True, timeout=30)
    assert len(tables.stdout.splitlines()) == 2, tables.stdout  # their headings
