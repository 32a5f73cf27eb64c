"""An expert-parallel Mixture-of-Experts runtime for PyTorch."""

import ep._base.locate as _locate  # noqa: F401
from ep import compat, gemm  # noqa: F401  (compat registers its plug-ins)
from ep._base.errors import Error, InputError, PeerError
from ep._core import VERSION as _VERSION
from ep.comm.group import Group, init
from ep.comm.process_group import init_process_group
from ep.comm.rejoin import rejoin
from ep.exchange import ops as _ops
from ep.exchange.batch import Batch, Route
from ep.exchange.exchange import Exchange
from ep.exchange.fp8 import FP8
from ep.exchange.pending import Pending
from ep.moe import experts as _experts
from ep.nn.auxiliary import balance_loss
from ep.nn.experts import Experts, expert_parameters
from ep.nn.moe import MoE
from ep.nn.parallel import parallelize
from ep.nn.rebalancing import rebalance
from ep.nn.rebalancing.admission import admit
from ep.nn.router import Router

__version__ = _VERSION
COMMUNICATION_OPS = tuple(op.overload for op in (*_ops.ALL, _experts.forward, _experts.backward))
__all__ = [
    "COMMUNICATION_OPS",
    "FP8",
    "Batch",
    "Error",
    "Exchange",
    "Experts",
    "Group",
    "InputError",
    "MoE",
    "PeerError",
    "Pending",
    "Route",
    "Router",
    "admit",
    "balance_loss",
    "expert_parameters",
    "gemm",
    "init",
    "init_process_group",
    "parallelize",
    "rebalance",
    "rejoin",
]
