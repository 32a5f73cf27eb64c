"""The kernel behind `get_dispatch_layout`, on this device and on emulated AMD wavefronts."""

import pytest
import torch
from support import emulation
from support.environment import ON_GPU
from support.pool import on_ranks
from support.trips import assert_same

from ep import _core
from ep._base.backends import load_dispatch_layout

EMULATED = emulation.library_of("gfx950")
# Tokens, top-k, experts, and each rank's node.
CASES = [
    (0, 2, 4, (0, 0)),
    (1, 1, 1, (0,)),
    (1100, 8, 256, (0,) * 8),
    (70, 3, 777, (0, 1, 0)),
    (33, 40, 512, tuple(range(256))),
]


def check_cases(device, load):
    for tokens, top_k, experts, nodes in CASES:
        for dtype in (torch.int32, torch.int64):
            generator = torch.Generator().manual_seed(tokens)
            ids = torch.randint(-3, experts + 2, (tokens, top_k), generator=generator)
            if dtype is torch.int64:
                ids[::7, 0] = 1 << 32  # its low half names an expert
            valid = (ids >= 0) & (ids < experts)
            homes = torch.where(valid, ids // (experts // len(nodes)), -1)
            in_rank = (homes[:, :, None] == torch.arange(len(nodes))).any(1)
            by_node = [in_rank[:, torch.tensor(nodes) == n].any(1).sum() for n in sorted({*nodes})]
            expected = (
                in_rank.sum(0).int(),
                torch.stack(by_node).int() if len(by_node) > 1 else None,
                torch.bincount(ids[valid], minlength=experts).int(),
                in_rank,
            )
            found = load(nodes).count(ids.to(device, dtype), experts)
            for have, want in zip(found, expected, strict=True):
                assert_same(have, want)


@on_ranks(1)
def test_counts_skip_what_names_no_expert(group):
    check_cases(group.device, lambda nodes: load_dispatch_layout(group.device, nodes))


@pytest.mark.skipif(ON_GPU or not EMULATED.exists(), reason="needs `make native-tests`, on x86-64")
def test_on_wavefronts():
    check_cases("cpu", lambda nodes: _core.DispatchLayout(str(EMULATED), nodes))
