"""The example kernel as an engine. Without a GPU, its source is compiled for the processor."""

import ctypes
import dataclasses
import itertools
from types import SimpleNamespace

import pytest
import torch
from cases import Case, Operands, check
from support.capture import capture
from support.compilers import EXAMPLE, compiled, cubin, find, for_this_gpu
from support.environment import DEVICE, ON_GPU
from support.layers import feed_forward, make_weights

import ep
from ep.gemm.activations import Activation
from ep.gemm.code_object import CodeObject, Kernel
from ep.gemm.code_object_engine import CodeObjectEngine, GemmArguments
from ep.gemm.code_object_image import read_image
from ep.gemm.engine import Traits, Unsupported
from ep.gemm.planning import registry

ON_THE_PROCESSOR = """
#include <bit>
#include <cstddef>
#include <cstdint>
#define __device__
#define __global__
struct { unsigned x; } blockIdx, blockDim, threadIdx, gridDim;
using __half = _Float16;
struct BFloat16 {
  uint16_t bits;
  explicit BFloat16(float value) {
    const auto wide = std::bit_cast<uint32_t>(value);
    bits = (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
  explicit operator float() const { return std::bit_cast<float>(uint32_t{bits} << 16); }
};
%s
extern "C" void launch(unsigned blocks, unsigned threads, const EpGemmArguments* arguments) {
  gridDim.x = blocks;
  blockDim.x = threads;
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
    for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x) simple_gemm(*arguments);
  }
}
"""
SMALL = Case(inputs=37, outputs=22, gap=3)


def for_the_processor(source):
    return compiled(source, find("g++"), "-x", "c++", "-std=c++20", "-shared", "-fPIC")


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    if ON_GPU:
        return CodeObject(for_this_gpu(EXAMPLE)).kernel("simple_gemm")
    path = tmp_path_factory.mktemp("kernel") / "simple_gemm.so"
    path.write_bytes(for_the_processor(ON_THE_PROCESSOR % EXAMPLE.partition("#endif")[2]))
    library = ctypes.CDLL(str(path))

    def launch(native, grid, block, shared_bytes, packed, stream):
        library.launch(grid[0], block[0], packed)

    owner = SimpleNamespace(
        device=torch.device("cpu"),
        _require_open=lambda: None,
        _image=SimpleNamespace(kernels={"simple_gemm": 120}),
        _native=SimpleNamespace(launch=launch),
    )
    limits = SimpleNamespace(max_threads=1024, max_shared_bytes=0, argument_bytes=None)
    return Kernel(owner, "simple_gemm", limits)


def engine_of(kernel, **options):
    return CodeObjectEngine(kernel, **{"grid": None if ON_GPU else 3, "block": 32, **options})


def test_the_python_structure_is_the_headers():
    names = [name for name, _ in GemmArguments._fields_]
    source = '#include <cstddef>\n#include "ep_gemm.h"\n'
    source += f"static_assert(sizeof(EpGemmArguments) == {ctypes.sizeof(GemmArguments)});\n"
    for name, field in ((name, getattr(GemmArguments, name)) for name in names):
        source += f"static_assert(offsetof(EpGemmArguments, {name}) == {field.offset});\n"
        source += f"static_assert(sizeof(EpGemmArguments::{name}) == {field.size});\n"
    assert for_the_processor(source)
    assert ctypes.sizeof(GemmArguments) == 120


def test_the_example_compiles_to_a_cubin():
    assert read_image(cubin(EXAMPLE, "sm_90"), "cuda").kernels == {"simple_gemm": None}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_gemms(kernel, dtype):
    changes = [{}, {"bias": True}, {"transposed": True}, {"weight_gradient": True}]
    for change in changes:
        check(engine_of(kernel), DEVICE, dataclasses.replace(SMALL, dtype=dtype, **change))


def test_activations(kernel):
    for on_host, change in itertools.product(
        (True, False),
        ({"keep": True, "bias": True}, {"backward": True, "transposed": True}),
    ):
        case = dataclasses.replace(SMALL, activation=Activation("swiglu"), on_host=on_host)
        check(engine_of(kernel), DEVICE, dataclasses.replace(case, **change))


def test_a_graph_follows_the_counts(kernel):
    operands = Operands(SMALL, DEVICE)
    engine = engine_of(kernel, grid=lambda arguments: arguments.experts + 1)
    replay = capture(lambda: engine.run(operands.problem, Traits()))
    operands.refill((9, 0, 11, 1))
    replay()
    operands.verify()


@pytest.mark.parametrize(
    ("options", "change", "lacks"),
    [
        ({}, {"weights": "fp8"}, "quantised weights"),
        ({"dtypes": [torch.float32]}, {}, "bfloat16"),
        ({"layouts": ["forward"]}, {"transposed": True}, "the input-gradient layout"),
        ({"layouts": ["forward"]}, {"weight_gradient": True}, "the weight-gradient layout"),
        ({"bias": False}, {"bias": True}, "a bias"),
        ({"alignment": 16}, {"gap": 2}, "rows that are not aligned to 16 bytes"),
    ],
)
def test_what_the_kernel_lacks_is_refused_by_name(kernel, options, change, lacks):
    engine = engine_of(kernel, **options)
    with pytest.raises(Unsupported, match=f"the simple_gemm engine does not support {lacks}"):
        check(engine, DEVICE, dataclasses.replace(SMALL, **change))


def test_aligned_rows_are_accepted_and_traits_are_not(kernel):
    check(engine_of(kernel, alignment=16), DEVICE, Case(inputs=16, outputs=8, gap=8))
    with pytest.raises(Unsupported, match="stages=3"):
        check(engine_of(kernel), DEVICE, SMALL, Traits(stages=3))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layouts": "forward"}, "layouts is 'forward'"),
        ({"dtypes": [torch.int8]}, "dtypes is"),
        ({"block": 0}, "block's x is 0"),
    ],
)
def test_bad_options(kernel, options, message):
    with pytest.raises(ep.InputError, match=message):
        engine_of(kernel, **options)


@pytest.mark.parametrize("static", [False, True])
def test_a_whole_layer(kernel, monkeypatch, static):
    launches = []

    def grid(arguments):
        launches.append(arguments.product)
        return 8

    monkeypatch.setattr(registry, "_engines", dict(registry._engines))
    ep.gemm.register_engine("mine", engine_of(kernel, grid=grid))
    weights = make_weights(5, 40, 24, torch.float32, bias=True)
    x, (scores, ids) = torch.randn(19, 40), torch.rand(19, 5).topk(2)
    shape = {"num_experts": 5, "hidden": 40, "top_k": 2, "max_tokens": 32}
    with ep.Exchange(ep.init(DEVICE), **shape, dtype=torch.float32) as exchange:
        experts = ep.Experts(exchange, 24, bias=True, engine="mine")
        experts.load_state_dict(weights)
        found_x = x.to(DEVICE, copy=True).requires_grad_()
        found = experts(found_x, ids.to(DEVICE), scores.to(DEVICE), static=static)
        found.square().sum().backward()
    ep.gemm.clear()

    leaves = {name: value.double().requires_grad_() for name, value in {**weights, "x": x}.items()}
    expected = feed_forward({name: leaves[name] for name in weights}, leaves["x"], ids, scores)
    expected.square().sum().backward()
    assert sorted(launches) == [0, 0, 0, 0, 1, 1]
    pairs = [(found, expected), (found_x.grad, leaves["x"].grad)]
    pairs += [(value.grad, leaves[name].grad) for name, value in experts.named_parameters()]
    for ours, theirs in pairs:
        torch.testing.assert_close(ours.cpu().double(), theirs, rtol=1e-4, atol=1e-4)
