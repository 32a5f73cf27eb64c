"""What calls must give when ranks are masked."""

import dataclasses
import os
import secrets
import time
import warnings

import torch
import torch.distributed as dist

import ep
from ep.testing import reference
from support import job, topology
from support.layers import assert_near_overall
from support.trips import make_case, make_exchange

TOPOLOGIES = ("1x4", "2x2")


def masking(group, nodes="", **settings):
    """Its warnings are off, until the test ends."""

    job.cleanup.enter_context(warnings.catch_warnings())
    warnings.filterwarnings("ignore", "ep: the exchange goes on without")
    group = topology.regroup(group, nodes) if nodes else group
    return make_exchange(group, **{"on_failure": "mask", "max_tokens": 24} | settings)


def without(case, ranks):
    """Those ranks send nothing, and their experts are skipped."""
    lost = torch.tensor([rank in ranks for rank in case.placement.tolist()])
    ids = [torch.where((part >= 0) & lost[part], -1, part) for part in case.ids]
    ids = [torch.full_like(part, -1) if rank in ranks else part for rank, part in enumerate(ids)]
    return dataclasses.replace(case, ids=ids)


def sums_without(trip, ranks):
    return reference.combine(without(trip.case, ranks), trip.exchange.group.rank, trip.layout)


def masked_ranks(exchange):
    return {rank for rank, is_active in enumerate(exchange.active.tolist()) if not is_active}


def shared_store():
    return dist.FileStore(os.path.join(job.rank.folder, job.gather(secrets.token_hex())[0]), -1)


def admit_one(model, store):
    deadline = time.monotonic() + 60
    while (rank := ep.admit(model, store)) is None:
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return rank


class ServedLayer:
    """A layer with a copy of each expert, whose ranks can be replaced."""

    def __init__(self, group):
        self._store, self._rank = shared_store(), group.rank
        torch.manual_seed(0)
        self._build(group)
        self._x = make_case(self.exchange).x[group.rank].to(group.device)
        job.cleanup.enter_context(torch.no_grad())
        self._expected = self.moe(self._x).cpu().double()
        ep.rebalance(self.moe)

    def _build(self, group):
        self.exchange = masking(group, replicas=4, hidden=128)
        self.moe = ep.MoE(self.exchange, 128)

    def replace(self, rank):
        if self._rank == rank:
            self.exchange.close()
            self._build(ep.rejoin(self._store, rank, self._x.device))
        assert admit_one(self.moe, self._store) == rank

    def check(self):
        assert_near_overall(self.moe(self._x), self._expected, self._x.dtype)
