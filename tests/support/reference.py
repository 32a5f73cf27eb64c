"""The reference of `ep.testing`, and what only the tests expect of dispatch and combine."""

import torch

from ep.bench.traffic import Cluster
from ep.testing import reference
from ep.testing.reference import Case as Case
from ep.testing.reference import combine as combine
from ep.testing.reference import dispatch as dispatch
from ep.testing.reference import homes as homes
from ep.testing.reference import pack_exponents as pack_exponents
from support.environment import fp8_dtype


def default_placement(experts, ranks):
    parts = torch.arange(experts).tensor_split(ranks)
    return [rank for rank, part in enumerate(parts) for _ in part]


def crossings(case, rank):
    """How often this rank's tokens must cross within nodes, and between them."""
    cluster = Cluster(case.nodes or [0] * len(case.x), case.placement.tolist())
    return cluster.load(rank, case.ids[rank].long()).totals()[1:]


def quantize(x, block=128, pow2=False):
    return reference.quantize(x, fp8_dtype(), block, pow2)
