"""The allocator of shared CPU tensors."""

import random

import torch

from ep import backends
from ep.memory.host_heap import HostHeap

SIZE = 1 << 20


def test_blocks_never_overlap_and_merge_again():
    heap, dice = HostHeap(backends.load_backend("host")), random.Random(0)
    heap.grow(SIZE)
    live, refusals = {}, 0
    for number in range(2000):
        elements = dice.randint(1, 20_000)
        if heap.has_room(4 * elements):
            live[number] = heap.allocate((1, elements), torch.float32).fill_(number)
            assert live[number].data_ptr() % 16 == 0
        else:
            refusals += 1
            for old in dice.sample(sorted(live), len(live) // 2):
                assert live.pop(old).eq(old).all()
    assert refusals > 10
    live.clear()
    assert heap.has_room(SIZE)


def test_a_block_never_spans_two_segments():
    heap = HostHeap(backends.load_backend("host"))
    largest = max(heap.grow(SIZE).size for _ in range(4))
    assert heap.has_room(largest)
    assert not heap.has_room(largest + 1)


def test_a_tensor_outlives_its_heap():
    heap = HostHeap(backends.load_backend("host"))
    heap.grow(SIZE)
    view = heap.allocate((4, 8), torch.float32).fill_(7)[1]
    del heap
    assert view.tolist() == [7] * 8
