"""Exchanges for a test, and the round trips of `ep.testing` through them."""

import torch

import ep
from ep.comm.collectives import HostCollectives
from ep.testing.trips import Trip, difference
from ep.testing.trips import make_case as make_case
from ep.testing.trips import tracked as tracked
from support import job
from support.environment import TIMEOUT

LAYOUTS = ("expert", "rank")
DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def group_of_one(group):
    return ep.Group(HostCollectives(), group.device)


def make_exchange(group, **settings):
    """Closed when the test ends, so that a rank that fails releases its peers at once."""
    defaults = {"num_experts": 16, "hidden": 64, "top_k": 4, "timeout": TIMEOUT}
    return job.cleanup.enter_context(ep.Exchange(group, **defaults | settings))


def assert_same(found, expected, name="the result"):
    """The same bits, except that any NaN stands for any other."""
    if text := difference(found, expected):
        raise AssertionError(f"{name} {text}")


def is_peer_visible(exchange, tensor):
    return exchange._communicator.is_visible(tensor)


def check_both_layouts(exchange, case, align=1):
    Trip(exchange, case, "expert", align).run()
    Trip(exchange, case, "rank").run()
