"""The allocator of shared CPU tensors."""

import random

import torch

from ep._base import backends
from ep.exchange.memory.host_heap import HostHeaps

SIZE = 1 << 20


def make_heap():
    return HostHeaps(backends.load_backend("host")).create(SIZE)


def test_blocks_never_overlap_and_merge_again():
    heap, dice = make_heap(), random.Random(0)
    live, refusals = {}, 0
    for number in range(2000):
        live[number] = heap.allocate((1, dice.randint(1, 20_000)), torch.float32)
        if live[number] is not None:
            assert live[number].fill_(number).data_ptr() % 16 == 0
            assert not heap.is_idle()
        else:
            del live[number]
            refusals += 1
            for old in dice.sample(sorted(live), len(live) // 2):
                assert live.pop(old).eq(old).all()
    assert refusals > 10
    live.clear()
    assert heap.is_idle()


def test_a_block_never_leaves_its_segment():
    heap = make_heap()
    assert heap.allocate((SIZE + 1,), torch.uint8) is None
    assert heap.allocate((SIZE,), torch.uint8).data_ptr() == heap.segment.pointer


def test_a_tensor_outlives_its_heap():
    heap = make_heap()
    view = heap.allocate((4, 8), torch.float32).fill_(7)[1]
    del heap
    assert view.tolist() == [7] * 8
