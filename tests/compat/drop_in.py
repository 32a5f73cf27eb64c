"""The drop-in as clients import it, seeded inputs for it, and toy experts with a reference."""

import sys
import types
from unittest import mock

import torch
from support import job, reference
from support.environment import ON_GPU, TIMEOUT
from support.trips import make_case

from ep.compat.__main__ import FOLDER
from ep.compat.deepep import runtime

with mock.patch.object(sys, "path", [str(FOLDER), *sys.path]):
    import deep_ep

EXPERTS, TOP_K, HIDDEN = 24, 4, 256


def process_group(group):
    """What a client would give a buffer. Buffers are closed when the test ends."""
    make = runtime.Runtime.__init__

    def make_and_close_later(self, *arguments, **options):
        make(self, *arguments, **options)
        job.cleanup.callback(self.close)

    job.cleanup.enter_context(mock.patch.object(runtime.Runtime, "__init__", make_and_close_later))
    job.cleanup.enter_context(mock.patch.object(runtime, "TIMEOUT", TIMEOUT))
    if not ON_GPU:
        job.cleanup.enter_context(mock.patch.object(torch.cuda, "is_available", lambda: False))
    return job.subgroups[group.size]


def v1_buffer(group, **options):
    return deep_ep.Buffer(process_group(group), **options)


def v2_buffer(group, **options):
    limits = {"num_cpu_timeout_secs": TIMEOUT, "num_gpu_timeout_secs": TIMEOUT}
    return deep_ep.ElasticBuffer(
        process_group(group), **{"num_max_tokens_per_rank": 16} | limits | options
    )


def exchanges_of(buffer):
    return [each for made in buffer._runtime._exchanges.values() for each in made]


class Inputs:
    """This rank's `x`, `ids`, `weights` and `bias`. The last of several ranks has no tokens.

    As with a real router, no token names an expert twice.
    """

    def __init__(self, group, seed=0, *, tokens=None, hidden=HIDDEN, dtype=torch.bfloat16):
        self.group, self.local = group, EXPERTS // group.size
        self.first_expert = group.rank * self.local
        if tokens is None:
            tokens = [0 if 0 < r == group.size - 1 else 13 - r for r in range(group.size)]
        elif isinstance(tokens, int):
            tokens = [tokens] * group.size
        generator = torch.Generator().manual_seed(seed)
        ids = torch.rand(sum(tokens), EXPERTS, generator=generator).topk(TOP_K).indices
        ids[torch.rand(ids.shape, generator=generator) < 0.1] = -1
        settings = types.SimpleNamespace(
            group=group,
            _nodes=group._nodes,
            top_k=TOP_K,
            hidden=hidden,
            dtype=dtype,
            exact=False,
            placement=reference.default_placement(EXPERTS, group.size),
        )
        case = self.case = make_case(settings, seed=seed, ids=ids.split(tokens))
        case.weights = [weights.abs() for weights in case.weights]  # so that sums do not cancel
        self.x, self.ids, self.weights, self.bias = (
            self.here(parts[group.rank]) for parts in (case.x, case.ids, case.weights, case.bias)
        )

    def here(self, tensor):
        return tensor.to(self.group.device, copy=True)

    def arrival(self, layout, **options):
        return reference.dispatch(self.case, self.group.rank, layout, **options)

    def summed(self, layout, **changes):
        """The combine of the arrival's `y`, with weights and a bias only if they are given."""
        fields = vars(self.case) | {"weights": None, "bias": None} | changes
        return reference.combine(reference.Case(**fields), self.group.rank, layout)

    def load(self, other):
        for name in ("x", "ids", "weights"):
            getattr(self, name).copy_(getattr(other, name))


def v1_dispatch(buffer, x, ids, weights, **options):
    """With the layout call that all clients make first."""
    waits = ("previous_event", "async_finish", "allocate_on_comm_stream")
    per_rank, per_node, per_expert, in_rank, event = buffer.get_dispatch_layout(
        ids, EXPERTS, **{name: options[name] for name in waits if name in options}
    )
    if options.get("async_finish"):
        options["previous_event"] = event
    return buffer.dispatch(
        x,
        num_tokens_per_rank=per_rank,
        num_tokens_per_rdma_rank=per_node,
        is_token_in_rank=in_rank,
        num_tokens_per_expert=per_expert,
        topk_idx=ids,
        topk_weights=weights,
        **options,
    )


def expert(rows, numbers):
    """Each row through its own expert, in f32."""
    return torch.tanh(rows.float() * (0.5 + numbers[..., None] / EXPERTS)) + rows.float() / 4


def moe(x, ids, weights, first_expert=0):
    """A whole layer or, on a rank's rows and local ids, its part of one."""
    answers = expert(x[:, None], ids + first_expert) * weights[..., None]
    return torch.where(ids[..., None] >= 0, answers, 0).sum(1)


def assert_close(found, expected, tolerance=0.02):
    assert found.shape == expected.shape
    error = (found.float() - expected.float()).norm(dim=-1)
    assert (error <= tolerance * expected.float().norm(dim=-1) + 1e-6).all(), error


def quantized(inputs, x, **options):
    return tuple(map(inputs.here, reference.quantize(x.cpu(), **options)))
