"""libfabric's ofi_rxm keeps buffers for messages, which ep never sends."""

import os
import resource
from pathlib import Path

import pytest
from support.crowd import Crowd
from support.providers import require_provider
from support.trips import check_both_layouts, make_case, make_exchange

import ep

SETTING = "FI_OFI_RXM_BUFFER_SIZE"


@pytest.fixture(autouse=True)
def rxm():
    require_provider("tcp;ofi_rxm")


def private_bytes():
    resident, shared = Path("/proc/self/statm").read_text().split()[1:3]
    return (int(resident) - int(shared)) * resource.getpagesize()


def join(size=None):
    os.environ.pop(SETTING, None)
    os.environ.update({"FI_PROVIDER": "tcp;ofi_rxm"} | ({SETTING: size} if size else {}))
    return ep.init("cpu")


def bytes_of_an_exchange(rank):
    group, sizes = join(), []
    for _ in range(2):  # the first also loads code
        exchange = make_exchange(group)
        check_both_layouts(exchange, make_case(exchange))
        sizes.append(private_bytes())
    assert SETTING not in os.popen("env").read()  # other programs keep libfabric's default
    return sizes[1] - sizes[0]


def test_an_exchange_takes_little_memory_by_default():
    with Crowd(2, bytes_of_an_exchange, nodes="2x1") as ranks:
        assert max(ranks.results(range(2))) < 30 << 20


def disagree(rank):
    with pytest.raises(ep.Error, match=f"buffers of .* bytes \\({SETTING}\\)"):
        make_exchange(join("4096" if rank else None))


def test_ranks_whose_buffers_differ_raise():
    """rxm would turn their connections down, and they would wait."""
    with Crowd(2, disagree, nodes="2x1") as ranks:
        ranks.results(range(2))
