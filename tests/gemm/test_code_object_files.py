"""What is found out about a code object and its arguments before any driver sees them."""

import ctypes
import os
import struct
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from support.compilers import cubin, hsaco

import ep
from ep.gemm.code_object import CodeObject, Kernel, pack
from ep.gemm.code_object_image import read_image

SOURCE = """
extern "C" __global__ void plain(int* p) { *p = 1; }
__global__ void mangled(int* p) { *p = 2; }
"""
BUILDS = {
    "cubin": lambda: cubin(SOURCE, "sm_86"),
    "hsaco": lambda: hsaco(SOURCE, "gfx942", bundled=False),
    "bundle": lambda: hsaco(SOURCE, "gfx90a", "gfx942"),
}
CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("build", "platform", "architectures"),
    [
        ("cubin", "cuda", {"sm_86"}),
        ("hsaco", "hip", {"gfx942"}),
        ("bundle", "hip", {"gfx90a", "gfx942"}),
    ],
)
def test_vendor_architecture_and_kernels_are_read(build, platform, architectures):
    image = read_image(BUILDS[build](), "cuda")
    assert (image.platform, image.architectures) == (platform, architectures)
    assert set(image.kernels) == {"plain", "_Z7mangledPi"}
    image.require_kernel("plain")
    with pytest.raises(ep.InputError, match=r"no kernel 'mangled'; it has .*'plain'.*extern \"C\""):
        image.require_kernel("mangled")


@pytest.mark.parametrize("bundled", [False, True])
def test_arguments_of_the_wrong_size_are_refused_for_an_hsaco(bundled):
    """HIP would launch with whatever lies behind them."""
    source = """
    struct Large { int words[100]; };
    extern "C" __global__ void mixed(char, int* p, short) { *p = __builtin_amdgcn_grid_size_x(); }
    extern "C" __global__ void large(int* p, Large given) { *p = given.words[99]; }
    extern "C" __global__ void nothing() {}
    """
    image = read_image(hsaco(source, "gfx942", bundled=bundled), "hip")
    owner = mock.Mock(_image=image, device=CPU)
    native = mock.Mock(argument_bytes=None, max_threads=64, max_shared_bytes=0)
    for name, size in {"mixed": 18, "large": 408, "nothing": 0}.items():
        with pytest.raises(ep.InputError, match=f"have 8 bytes, .* '{name}' have {size}$"):
            Kernel(owner, name, native).launch(1, 1, [None])


def test_damaged_metadata_is_refused():
    with pytest.raises(ep.InputError, match="its metadata is damaged"):
        CodeObject(BUILDS["hsaco"]().replace(b".offset", b".offse\xc1"))


def test_cubins_of_cuda_12_keep_the_architecture_elsewhere():
    old = bytearray(BUILDS["cubin"]())
    old[8], old[48:52] = 7, struct.pack("<I", 0x5A0D5A)
    assert read_image(old, "cuda").architectures == {"sm_90"}


@pytest.mark.parametrize(
    ("build", "platform", "architecture", "message"),
    [
        ("cubin", "cuda", "sm_86", None),
        ("cubin", "cuda", "sm_89", None),
        ("cubin", "cuda", "sm_80", "is for sm_86, and this GPU is sm_80; .* -arch=sm_80"),
        ("cubin", "cuda", "sm_90", "is for sm_86, and this GPU is sm_90"),
        ("cubin", "hip", "gfx942", "for NVIDIA GPUs, .* hipcc --genco --offload-arch=gfx942"),
        ("bundle", "hip", "gfx90a", None),
        ("bundle", "hip", "gfx950", "is for gfx90a, gfx942, and this GPU is gfx950"),
        ("hsaco", "cuda", "sm_90", "for AMD GPUs, and this one is NVIDIA's"),
    ],
)
def test_which_gpus_it_runs_on(build, platform, architecture, message):
    image = read_image(BUILDS[build](), platform)
    if message is None:
        image.require_runs_on(platform, architecture)
    else:
        with pytest.raises(ep.InputError, match=message):
            image.require_runs_on(platform, architecture)


@pytest.mark.parametrize("build", BUILDS)
def test_a_file_cut_short_anywhere_is_refused(build):
    whole = BUILDS[build]()
    for size in [*range(24, len(whole), 61), len(whole) - 1]:
        with pytest.raises(ep.InputError, match="cut short"):
            CodeObject(whole[:size])


@pytest.mark.parametrize("build", ["cubin", "hsaco"])
def test_a_section_that_lies_outside_is_refused(build):
    damaged = bytearray(BUILDS[build]())
    [table] = struct.unpack_from("<Q", damaged, 40)
    struct.pack_into("<Q", damaged, table + 64 + 32, len(damaged))
    with pytest.raises(ep.InputError, match="cut short or damaged"):
        CodeObject(damaged)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (b"", "it is empty"),
        (SOURCE.encode(), "no cubin or hsaco"),
        (b"\x50\xed\x55\xba\x01\x00", "a fatbin"),
        (b"CCOB\x03\x00", "a compressed bundle"),
        (sys.executable, "code for a CPU"),
        (7, "source is 7; it must be a path, a name or bytes"),
    ],
)
def test_other_things_are_refused(source, message):
    with pytest.raises(ep.InputError, match=message):
        CodeObject(source)


def test_paths_and_names(tmp_path, monkeypatch):
    data, folder = BUILDS["cubin"](), tmp_path / "my kernels"
    folder.mkdir()
    (folder / "one.cubin").write_bytes(data)
    monkeypatch.delenv("EP_KERNEL_DIR", raising=False)
    assert read_image(folder / "one.cubin", "cuda").data == data
    with pytest.raises(ep.InputError, match=r"'one' was not found.*EP_KERNEL_DIR is not set"):
        CodeObject("one")

    monkeypatch.setenv("EP_KERNEL_DIR", f"{tmp_path / 'absent'}{os.pathsep}{folder}")
    for name in ("one", "one.cubin", Path("one.cubin")):
        assert read_image(name, "cuda").data == data
    with pytest.raises(ep.InputError, match=r"was not found.*my kernels/one\.hsaco"):
        read_image("one", "hip")
    with pytest.raises(ep.InputError, match="my kernels' is a folder"):
        CodeObject(folder)
    os.truncate(folder / "one.cubin", 1 << 36)
    with pytest.raises(ep.InputError, match="has 68,719,476,736 bytes; the limit is"):
        CodeObject("one.cubin")


@pytest.mark.skipif(torch.cuda.device_count() > 0, reason="needs a machine with no GPU")
def test_a_good_file_needs_a_gpu():
    with pytest.raises(ep.Error, match="needs a GPU"):
        CodeObject(BUILDS["cubin"]())


def test_lists_are_packed_as_c_aligns_them():
    tensor = torch.zeros(4)[1:]
    values = [ctypes.c_char(b"a"), tensor, np.int16(-2), np.float64(0.5), None, ctypes.c_int(3)]
    expected = struct.pack("@cPhdPi", b"a", tensor.data_ptr(), -2, 0.5, 0, 3)
    assert pack(values, CPU) == expected
    assert pack(bytearray(expected), CPU) == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([None, 3], r"arguments\[1\] is 3, which has no C type"),
        ([torch.zeros(1, device="meta")], r"arguments\[0\] is on meta; it must be on cpu"),
        (torch.zeros(1), "arguments is a Tensor"),
    ],
)
def test_what_cannot_be_packed(arguments, message):
    with pytest.raises(ep.InputError, match=message):
        pack(arguments, CPU)
