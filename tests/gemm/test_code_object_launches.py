"""Kernels of a real cubin or hsaco, on a GPU."""

import ctypes
import gc
import struct
import weakref

import numpy as np
import pytest
import torch
from support.capture import capture
from support.compilers import cubin, for_this_gpu
from support.environment import PLATFORM, gpu_only

import ep
from ep.gemm.code_object import CodeObject

pytestmark = gpu_only

SOURCE = """
extern "C" __global__ void add(char small, float* values, double large, int count) {
  const int i = (blockIdx.y * gridDim.x + blockIdx.x) * blockDim.x + threadIdx.x;
  if (i < count) values[i] += small + large;
}
extern "C" __global__ void reverse(int* values, int count) {
  extern __shared__ int held[];
  for (int i = threadIdx.x; i < count; i += blockDim.x) held[i] = values[i];
  __syncthreads();
  for (int i = threadIdx.x; i < count; i += blockDim.x) values[i] = held[count - 1 - i];
}
extern "C" __global__ void slow(float* value) {
  for (const long long start = clock64(); clock64() - start < 100000000;) {}
  *value = 1;
}
extern "C" __global__ void nothing() {}
"""


@pytest.fixture
def code():
    with CodeObject(for_this_gpu(SOURCE)) as code:
        yield code


def add(kernel, values, **options):
    arguments = [np.int8(2), values, ctypes.c_double(0.5), ctypes.c_int(len(values))]
    kernel.launch((2, 2), 32, arguments, **options)


def test_from_a_path_a_name_and_bytes(tmp_path, monkeypatch):
    path = tmp_path / ("mine.cubin" if PLATFORM == "cuda" else "mine.hsaco")
    path.write_bytes(for_this_gpu(SOURCE))
    monkeypatch.setenv("EP_KERNEL_DIR", str(tmp_path))
    values = torch.zeros(100, device="cuda")
    for source in (path, "mine", path.read_bytes()):
        with CodeObject(source) as code:
            assert code.names == ["add", "nothing", "reverse", "slow"]
            add(code.kernel("add"), values)
    assert values.tolist() == [7.5] * 100


def test_a_packed_buffer_no_arguments_and_no_blocks(code):
    values = torch.zeros(5, device="cuda")
    packed = struct.pack("@bPdi", 1, values.data_ptr(), 2.0, 3)
    code.kernel("add").launch(1, 32, packed)
    code.kernel("add").launch(0, 32, packed)
    code.kernel("nothing").launch(1, 1)
    assert values.tolist() == [3, 3, 3, 0, 0]


def test_more_than_48_kib_of_shared_memory(code):
    values = torch.arange(15_000, dtype=torch.int32, device="cuda")
    code.kernel("reverse").launch(1, 256, [values, np.int32(15_000)], shared_bytes=60_000)
    assert values.tolist() == list(reversed(range(15_000)))


def test_streams(code):
    values, side = torch.zeros(1, device="cuda"), torch.cuda.Stream()
    slow, adder = code.kernel("slow"), code.kernel("add")
    torch.cuda.synchronize()
    slow.launch(1, 1, [values], stream=side)
    with torch.cuda.stream(side):
        add(adder, values)
        assert values.item() == 3.5


def test_a_tensor_is_not_reused_while_another_stream_writes_it(code):
    value, side = torch.zeros(1, device="cuda"), torch.cuda.Stream()
    torch.cuda.synchronize()
    code.kernel("slow").launch(1, 1, [value], stream=side)
    del value
    others = [torch.zeros(1, device="cuda") for _ in range(20)]
    torch.cuda.synchronize()
    assert not torch.cat(others).any()


def test_a_graph_outlives_the_code_object(code):
    values, kernel = torch.zeros(3, device="cuda"), code.kernel("add")
    replay = capture(lambda: add(kernel, values))
    code.close()
    replay()
    replay()
    assert values.tolist() == [7.5] * 3


def test_closing_during_a_capture_does_not_break_it(code):
    values, graph = torch.zeros(3, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        code.close()
        values += 1
    graph.replay()
    assert values.tolist() == [1] * 3


def test_a_kernel_keeps_its_owner_and_unloading_waits():
    values, kernel = torch.zeros(1, device="cuda"), CodeObject(for_this_gpu(SOURCE)).kernel("slow")
    owner = weakref.ref(kernel._owner)
    gc.collect()
    kernel.launch(1, 1, [values])
    del kernel
    assert owner() is None
    assert torch.cuda.current_stream().query()
    assert values.item() == 1


def test_mistakes_raise_and_leave_it_usable(code):
    values, kernel = torch.zeros(3, device="cuda"), code.kernel("add")
    mistakes = {
        "no kernel 'subtract'": lambda: code.kernel("subtract"),
        "threads at most": lambda: code.kernel("nothing").launch(1, (64, 64)),
        "grid's y is -1": lambda: code.kernel("nothing").launch((1, -1), 1),
        "shared_bytes is 1000000": lambda: add(kernel, values, shared_bytes=10**6),
        "stream is 0": lambda: add(kernel, values, stream=0),
        r"arguments\[1\] is on cpu": lambda: add(kernel, values.cpu()),
        "have 8 bytes, .* have 28": lambda: kernel.launch(1, 1, [values]),
        "device is 'cpu'": lambda: CodeObject(for_this_gpu(SOURCE), "cpu"),
    }
    if PLATFORM == "cuda":
        other = "sm_90" if torch.cuda.get_device_capability()[0] == 8 else "sm_80"
        mistakes[f"is for {other}"] = lambda: CodeObject(cubin(SOURCE, other))
    for message, mistake in mistakes.items():
        with pytest.raises(ep.InputError, match=message):
            mistake()
    add(kernel, values)
    code.close()
    assert values.tolist() == [2.5] * 3
    for late in (lambda: add(kernel, values), lambda: code.kernel("add")):
        with pytest.raises(ep.Error, match="is closed"):
            late()
