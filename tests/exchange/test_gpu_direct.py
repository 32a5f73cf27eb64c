"""The direct path between nodes, on a stand-in for a GPU's memory and for a NIC that reaches it.

The host faults on that memory, and kernels see the NIC's writes only after a flush.
"""

import contextlib
import ctypes
import io
import os
import warnings
from unittest import mock

import pytest
from support import job, stand_ins, topology
from support.chains import check_every_kind_of_trip
from support.masks import ServedLayer, masking, without
from support.pool import Pool
from support.providers import require_provider
from support.trips import Trip, check_both_layouts, make_case, make_exchange

import ep
from ep._base import backends
from ep.comm import fabric
from ep.comm import group as groups

PROVIDER = "tcp;ofi_rxm"


@pytest.fixture(scope="module")
def gpus(tmp_path_factory):
    require_provider(PROVIDER)
    real, folder = stand_ins.real_libfabric(), tmp_path_factory.mktemp("stand_ins")
    sources = (stand_ins.SOURCES / name for name in ("gpu.cpp", "hmem.cpp"))
    stand_ins.build(folder / "libfabric.so.1", *sources)
    environment = {
        "LD_LIBRARY_PATH": str(folder),
        "REAL_LIBFABRIC": str(real),
        "REAL_BACKEND": str(backends.library_path("host")),
        "FI_PROVIDER": PROVIDER,
        **dict.fromkeys(("EP_TEST_NODES", "EP_TEST_EMULATE", "EP_GPUDIRECT"), ""),
    }
    with contextlib.closing(Pool(4, "cpu", environment, forked=False)) as pool:
        yield pool


def stand_in():
    library = ctypes.CDLL("libfabric.so.1")
    library.device_bytes.restype = ctypes.c_size_t
    return library


def on_gpus(group, nodes="2x2", **environment):
    """Gives the new group, and what this rank has printed."""
    with mock.patch.object(backends, "library_path", return_value="libfabric.so.1"):
        backends.load_backend.cache_clear()
        backends.load_backend("host")
    job.cleanup.enter_context(mock.patch.object(fabric, "_is_gpu", return_value=True))
    job.cleanup.enter_context(mock.patch.dict(os.environ, environment))
    fabric._try_direct.cache_clear()
    groups._announce.cache_clear()
    with contextlib.redirect_stderr(io.StringIO()) as printed:
        return topology.regroup(group, nodes), printed.getvalue()


def cross_directly(group, nodes, staging, fault):
    before = [stand_in().registrations(by_dmabuf) for by_dmabuf in (False, True)]
    group, printed = on_gpus(group, nodes, STAND_IN_FAULT=fault)
    assert printed.endswith("; the NICs read and write GPU memory\n") == (group.rank == 0)
    with topology.staging(staging):
        exchange = make_exchange(group, hidden=1024, max_tokens=200)
        needed = ep.Exchange.memory_needed(
            group, num_experts=16, hidden=1024, top_k=4, max_tokens=1
        )
    assert needed > stand_in().device_bytes() > 0
    check_every_kind_of_trip(exchange, make_case(exchange, [200, 0, 31, 150]))
    assert sum(job.gather(sum(exchange.traffic("network")))) > 0
    made = [stand_in().registrations(by_dmabuf) - before[by_dmabuf] for by_dmabuf in (False, True)]
    assert made == ([2, 0] if fault else [0, 2])  # the probe's and the exchange's
    exchange.close()
    assert stand_in().device_bytes() == 0


@pytest.mark.parametrize(
    ("nodes", "staging", "fault"),
    [("2x2", "", ""), ("4x1", "2x8192", "no dmabuf"), ("0,1,1,1", "", "")],
)
def test_rows_cross_from_gpu_memory_with_the_references_bits(gpus, nodes, staging, fault):
    gpus.run(4, cross_directly, nodes, staging, fault)


def test_a_release_before_dmabufs_registers_by_address(gpus):
    gpus.run(4, cross_directly, "2x2", "", "old")


def stay_staged(group, faulty, settings, cause):
    group, printed = on_gpus(group, **settings if group.rank == faulty else {})
    if group.rank == 0:
        (line,) = printed.splitlines()
        since = line.partition("; rows pass through host memory, since ")[2]
        assert since.startswith("on rank 3 ") == (faulty == 3)
        assert cause in since
    exchange = make_exchange(group)
    check_both_layouts(exchange, make_case(exchange))
    assert stand_in().device_bytes() == 0


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("incapable", "the GPU says no"),
        ("full", "the GPU gives no memory for RDMA"),
        ("no hmem", "lo cannot use GPU memory (libfabric 2.2 offers no FI_HMEM there)"),
        ("copies", "the provider would copy with CUDA calls"),
        ("no registration", "registering 131072 bytes failed: Bad address. GPU memory needs"),
        ("no flush", "other bytes arrived"),
    ],
)
def test_rows_are_staged_and_one_line_says_why(gpus, fault, cause):
    gpus.run(4, stay_staged, 0, {"STAND_IN_FAULT": fault}, cause)


def test_one_rank_decides_for_all(gpus):
    gpus.run(4, stay_staged, 3, {"EP_GPUDIRECT": "0"}, "EP_GPUDIRECT is 0")


def insist(group):
    with pytest.raises(ep.Error, match="on ranks 0, 1: EP_GPUDIRECT is 1, but TCP cannot reach"):
        on_gpus(group, "2x1", EP_GPUDIRECT="1", FI_PROVIDER="^ofi_rxm")
    with pytest.raises(ep.InputError, match="EP_GPUDIRECT is 'yes'; it must be 0, 1 or unset"):
        on_gpus(group, "2x1", EP_GPUDIRECT="yes")


def test_the_setting_can_insist(gpus):
    gpus.run(2, insist)


def miss_the_flush(group):
    exchange = make_exchange(on_gpus(group, "2x1")[0], timeout=5)
    check_both_layouts(exchange, make_case(exchange))
    job.barrier()
    os.environ["STAND_IN_FAULT"] = "no flush"
    job.barrier()
    with pytest.raises((ep.PeerError, AssertionError)):
        check_both_layouts(exchange, make_case(exchange, seed=1))


def test_the_stand_in_needs_the_flush(gpus):
    gpus.run(2, miss_the_flush)


def sleep_and_wake(group):
    exchange = make_exchange(on_gpus(group, STAND_IN_FAULT="")[0], max_tokens=24)
    awake, trip = stand_in().device_bytes(), Trip(exchange, make_case(exchange), static=True)
    for attempt in range(3):
        trip.run()
        exchange.sleep()
        assert stand_in().device_bytes() == 0
        if attempt == 1:
            os.environ["STAND_IN_FAULT"] = "full" * (group.rank == 1)
            with pytest.raises(ep.Error, match="wake failed on rank 1: out of memory"):
                exchange.wake()
            assert stand_in().device_bytes() == 0
            os.environ["STAND_IN_FAULT"] = ""
        exchange.wake()
        assert stand_in().device_bytes() == awake > 8e6
    check_both_layouts(exchange, make_case(exchange))


def test_sleep_frees_the_staging_buffers(gpus):
    gpus.run(4, sleep_and_wake)


def sleep_under_a_mask(group):
    exchange = masking(on_gpus(group)[0])
    Trip(exchange, case := make_case(exchange)).run()
    if group.rank == 2:
        return exchange.close()
    for _ in range(2):
        exchange.sleep()
        assert stand_in().device_bytes() == 0
        exchange.wake()
        Trip(exchange, without(case, {2})).run()


def test_sleep_after_a_rank_has_left(gpus):
    gpus.run(4, sleep_under_a_mask)


def replace_ranks(group):
    layer = ServedLayer(on_gpus(group)[0])
    for leaving, wish in ((1, ""), (2, "0")):
        os.environ["EP_GPUDIRECT"] = wish  # which only a new rank reads
        with warnings.catch_warnings(record=True, action="always") as heard:
            layer.replace(leaving)
        layer.check()
        assert (stand_in().device_bytes() > 0) == (wish == "")
        is_told = any("since on rank 2 EP_GPUDIRECT is 0" in str(each.message) for each in heard)
        assert is_told == (wish == "0" and group.rank != leaving)


def test_a_new_rank_joins_directly_or_else_all_stage(gpus):
    gpus.run(4, replace_ranks)
