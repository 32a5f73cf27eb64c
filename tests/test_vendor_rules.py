"""Rules of CUDA, HIP and EFA that no machine here shows, on the stand-ins in stand_ins/."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.stand_ins import CSRC, SOURCES, build, real_libfabric

ROOT = Path(__file__).parents[1]
HEADERS = {
    "cuda": ("cuda.h", ["/usr/local/cuda"]),
    "hip": ("hip/hip_runtime_api.h", ["/opt/rocm", ROOT / "build/toolchains/rocm/usr"]),
}


def python(program, *arguments, start=(), **environment):
    command = [sys.executable, *start, "-c", program, *arguments]
    environment = os.environ | {name: str(value) for name, value in environment.items()}
    ended = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=400)
    assert ended.returncode == 0, ended.stderr
    return ended.stdout


def broken_rule(folder, vendor, *sources):
    header, roots = HEADERS[vendor]
    folders = [Path(root, "include") for root in roots if Path(root, "include", header).exists()]
    if not folders:
        pytest.skip(f"needs {header}")
    library = folder / "libcuda.so.1"
    build(library, *sources, f"-DEP_PLATFORM_{vendor.upper()}", "-isystem", folders[0])
    program = """if True:
        import ctypes, sys
        check = ctypes.CDLL(sys.argv[1]).check_rules
        check.restype = ctypes.c_char_p
        print(check().decode())
    """
    return python(program, library).strip()


@pytest.mark.parametrize("vendor", HEADERS)
def test_the_current_device_and_the_last_error(tmp_path, vendor):
    more = ["-D__HIP_PLATFORM_AMD__", CSRC / "platform/hip/runtime.cpp"] if vendor == "hip" else []
    assert broken_rule(tmp_path, vendor, SOURCES / "runtime.cpp", *more) == "none"


def test_cudas_device_buffers_and_fabric_handles(tmp_path):
    tested = (CSRC / "platform/cuda" / name for name in ("device_buffers.cpp", "segment.cpp"))
    assert broken_rule(tmp_path, "cuda", SOURCES / "driver.cpp", *tested) == "none"


ON_EFA = """if True:
    import ctypes, os, pathlib, torch, ep
    ctypes.CDLL("libfabric.so.1")  # as MPI may, before ep does
    group = ep.init("cpu")
    assert group._network.provider == "efa"
    exchange = ep.Exchange(group, num_experts=2, hidden=8, top_k=1, timeout=200)
    x, ids = torch.rand(5, 8).bfloat16(), torch.full((5, 1), 1 - group.rank)

    def trip():
        batch = exchange.dispatch(x, ids)
        assert torch.equal(exchange.combine(batch.x, batch.route, weights=None), x)

    trip()
    assert len(list(torch.utils.data.DataLoader(range(2), num_workers=1))) == 2
    trip()
    group._channel.all_gather(None, "the test")
    if group.rank == 0:
        pathlib.Path(os.environ["EFA_FAULT"]).touch()
    try:
        for _ in range(1000):
            trip()
    except ep.PeerError as error:
        print(error)
"""


def test_efa(tmp_path, monkeypatch):
    monkeypatch.delenv("FI_EFA_FORK_SAFE", raising=False)  # this process has imported ep
    real = real_libfabric()
    build(tmp_path / "libfabric.so.1", SOURCES / "efa.cpp")
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    torchrun += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "--no-python"]
    said = python(
        ON_EFA,
        start=[*torchrun, sys.executable],
        LD_LIBRARY_PATH=tmp_path,
        REAL_LIBFABRIC=real,
        EFA_FAULT=tmp_path / "fault",
        EP_RANKS_PER_NODE=1,
    )
    assert "the provider reports: No buffer space available (its own code is 4100)" in said
