"""What calls must give when ranks are masked."""

import dataclasses
import warnings

import torch

from ep.testing import reference
from support import job, topology
from support.trips import make_exchange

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
