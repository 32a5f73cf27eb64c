"""The grouped engine without a GPU: its kernels are interpreted, and compiled for both vendors."""

import importlib
import itertools
import sys
from unittest import mock

import pytest
import torch
from products import ALIGNED, ODD, ROUTINGS, Layer, check_products, groups_of
from support import job
from support.environment import cpu_only
from support.pool import Pool, on_ranks

import ep
from ep.gemm import linear
from ep.gemm.tiles import Hardware

pytestmark = cpu_only

HOPPER = Hardware(multiprocessors=2, shared_bytes=227 << 10)  # so few that programs take turns
MI300 = Hardware(multiprocessors=2, shared_bytes=64 << 10)


def use_grouped_engine(hardware):
    from ep.gemm import grouped

    for patch in (
        mock.patch.object(grouped, "_hardware_of", lambda device: hardware),
        mock.patch.object(linear, "_engine", lambda groups: grouped.GroupedEngine(groups.offsets)),
    ):
        job.cleanup.enter_context(patch)


@pytest.fixture(scope="module")
def interpreter():
    """Triton reads the setting when it is imported."""
    pool = Pool(1, environment={"TRITON_INTERPRET": "1"})
    yield pool
    pool.close()


def range_of_tensors(*bounds):
    """Triton 3.6's interpreter calls int() on arrays, which numpy 2.4 forbids."""
    return range(*(b if isinstance(b, int) else b.handle.data.item() for b in bounds))


def interpret(group, routings, sizes, dtype, bias=True, hardware=HOPPER):
    job.cleanup.enter_context(mock.patch("ep.gemm.kernels.range", range_of_tensors, create=True))
    use_grouped_engine(hardware)
    check_products(routings, sizes, dtype, group.device, on_host=False, bias=bias)


# The interpreter cannot multiply bf16, which takes the same tiles as f16.
@pytest.mark.parametrize(
    ("sizes", "dtype", "hardware"),
    [
        (ALIGNED, torch.float16, HOPPER),
        (ALIGNED, torch.float16, MI300),
        (ODD, torch.float32, HOPPER),
    ],
    ids=["hopper", "mi300", "odd"],
)
def test_interpreted_products(interpreter, sizes, dtype, hardware):
    interpreter.run(1, interpret, ROUTINGS, sizes, dtype, hardware=hardware)


@pytest.mark.parametrize("sizes", [(8, 1), (1, 8), (0, 8), (8, 0)], ids=str)
def test_interpreted_edges(interpreter, sizes):
    routings = [([0, 1, 0, 17], 20), ([], 5), ([0, 0], 0)]
    interpreter.run(1, interpret, routings, sizes, torch.float16, bias=False)


def test_interpreted_with_many_experts(interpreter):
    routings = [([2] + [0] * 127 + [3], 9)]
    interpreter.run(1, interpret, routings, (5, 3), torch.float32)


@pytest.mark.parametrize(
    ("target", "hardware"),
    [(("cuda", 90, 32), HOPPER), (("hip", "gfx942", 64), MI300)],
    ids=["sm_90", "gfx942"],
)
@on_ranks(1)
def test_kernels_compile_and_fit(group, target, hardware):
    import triton
    from triton.backends.compiler import GPUTarget

    launch, compiled = triton.JITFunction.run, []

    def only_compile(kernel, *args, **options):
        compiled.append(launch(kernel, *args, **{**options, "warmup": True}))

    driver = mock.Mock()
    driver.get_current_device.return_value = target  # Triton keeps its kernels by device
    driver.get_current_target.return_value = GPUTarget(*target)
    job.cleanup.enter_context(mock.patch.object(triton.runtime.driver, "_active", driver))
    job.cleanup.enter_context(mock.patch.object(triton.JITFunction, "run", only_compile))
    use_grouped_engine(hardware)
    for dtype, rows in itertools.product((torch.bfloat16, torch.float32), (16, 100, 1000)):
        Layer(1, rows, ALIGNED, dtype, "cpu").run(groups_of([rows], "cpu", on_host=False))
    assert 0 < max(kernel.metadata.shared for kernel in compiled) <= hardware.shared_bytes
    assert not any("tf32" in kernel.asm["ttir"] for kernel in compiled)


def test_missing_triton_is_explained(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.delitem(sys.modules, "ep.gemm.grouped", raising=False)
    with pytest.raises(ep.Error, match="need Triton"):
        importlib.import_module("ep.gemm.grouped")
