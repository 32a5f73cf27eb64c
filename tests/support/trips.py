"""Seeded inputs, and round trips through an exchange that are checked against the reference."""

import dataclasses

import torch

import ep
from ep.comm.launchers import Bootstrap
from support import job, reference
from support.environment import TIMEOUT

LAYOUTS = ("expert", "rank")
DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def group_of_one(group):
    return ep.Group(Bootstrap(0, 1, lambda value: [value]), group.device)


def make_exchange(group, **settings):
    """Closed when the test ends, so that a rank that fails releases its peers at once."""
    defaults = {"num_experts": 16, "hidden": 64, "top_k": 4, "timeout": TIMEOUT}
    return job.cleanup.enter_context(ep.Exchange(group, **defaults | settings))


def make_case(exchange, tokens=9, *, seed=0, ids=None, skip=0.1, weighted=True, bias=True):
    """The same on every rank. `tokens` is one count or a list by rank; `ids` is a list by rank."""
    generator = torch.Generator().manual_seed(seed)
    if ids is not None:
        ids = [torch.as_tensor(part, dtype=torch.int64).reshape(-1, exchange.top_k) for part in ids]
        tokens = [len(part) for part in ids]
    elif isinstance(tokens, int):
        tokens = [tokens] * exchange.group.size
    slots = (sum(tokens), exchange.top_k)
    if ids is None:
        drawn = torch.randint(exchange.num_experts, slots, generator=generator)
        drawn[torch.rand(slots, generator=generator) < skip] = -1
        ids = list(drawn.split(tokens))

    def normal(columns, dtype):
        return list(torch.randn(sum(tokens), columns, generator=generator).to(dtype).split(tokens))

    return reference.Case(
        placement=torch.tensor(exchange.placement),
        x=normal(exchange.hidden, exchange.dtype),
        ids=ids,
        weights=normal(exchange.top_k, torch.float32) if weighted else None,
        bias=normal(exchange.hidden, exchange.dtype) if bias else None,
        exact=exchange.exact,
        nodes=exchange.group._nodes,
    )


def assert_same(found, expected, name="the result"):
    """The same bits, except that any NaN stands for any other."""
    if found is None or expected is None:
        assert found is expected, f"{name} is {found}, not {expected}"
        return
    found, expected = found.detach().cpu(), expected.detach().cpu()
    kinds = [(tensor.dtype, list(tensor.shape)) for tensor in (found, expected)]
    assert kinds[0] == kinds[1], f"{name} is {kinds[0]}, not {kinds[1]}"
    bits = _INTEGERS[found.itemsize]
    if torch.equal(found.view(bits), expected.view(bits)):
        return
    wrong = (found.view(bits) != expected.view(bits)) & ~(found.isnan() & expected.isnan())
    if wrong.any():
        first = tuple(wrong.nonzero()[0].tolist())
        raise AssertionError(
            f"{name} {kinds[0]} differs in {int(wrong.sum())} places; at {list(first)} it is"
            f" {found[first].item()!r}, not {expected[first].item()!r}"
        )


def is_peer_visible(exchange, tensor):
    return exchange._link.arena.table.locate(tensor).visible


def tracked(tensor):
    return None if tensor is None else tensor.detach().clone().requires_grad_()


def default_capacity(exchange, layout, align, max_tokens):
    tokens = exchange.group.size * (exchange.max_tokens if max_tokens is None else max_tokens)
    if layout == "expert":
        return tokens * exchange.top_k + len(exchange.local_experts) * (align - 1)
    return -(-tokens // align) * align


class Trip:
    """This rank's part in a case. Its inputs are on the device, so only the checks synchronize."""

    def __init__(
        self, exchange, case, layout="expert", align=1, static=False, max_tokens=None, capacity=None
    ):
        rank, device = exchange.group.rank, exchange.group.device
        self.exchange, self.case, self.layout = exchange, case, layout
        self.options = {"layout": layout, "align": align, "static": static}
        self.options |= {"max_tokens": max_tokens, "capacity": capacity}
        if static and capacity is None:
            capacity = default_capacity(exchange, layout, align, max_tokens)
        self.arrival = reference.dispatch(case, rank, layout, align, capacity, static)
        self.result = reference.combine(case, rank, layout)
        self.x, self.ids, self.weights, self.bias = (
            None if parts is None else parts[rank].to(device, copy=True)
            for parts in (case.x, case.ids, case.weights, case.bias)
        )
        self.y, self.y_weights = (
            None if tensor is None else tensor.to(device, copy=True)
            for tensor in (self.arrival.y, self.arrival.y_weights)
        )

    def dispatch(self, **changes):
        arguments = {"x": self.x, "topk_idx": self.ids, "topk_weights": self.weights}
        return self.exchange.dispatch(**arguments | self.options | changes)

    def combine(self, batch, **changes):
        arguments = {"y": self.y, "route": batch.route, "weights": self.y_weights}
        return self.exchange.combine(**arguments | {"bias": self.bias} | changes)

    def visible_y(self, batch):
        return self.exchange.empty(batch.route).copy_(self.y)

    def check_rows(self, found, expected, name):
        """Surplus rows may hold anything."""
        defined = self.arrival.defined
        assert found.shape == expected.shape, f"{name} is {found.shape}, not {expected.shape}"
        assert found.device == self.exchange.group.device
        assert_same(found.detach().cpu()[defined], expected[defined], name)

    def check_routing(self, batch):
        for name in ("counts", "offsets", "rank_counts", "topk_idx"):
            found = getattr(batch, name)
            assert_same(found, getattr(self.arrival, name), f"batch.{name}")
            assert found is None or found.device == self.exchange.group.device
        ranks, tokens = batch.source()
        assert_same(ranks, self.arrival.source_rank, "the source ranks")
        assert_same(tokens, self.arrival.source_token, "the source tokens")

    def check_batch(self, batch):
        with job.noting(f"{self.options}"):
            self.check_routing(batch)
            assert_same(batch.weights, self.arrival.weights, "batch.weights")
            self.check_rows(batch.x, self.arrival.x, "batch.x")

    def check_result(self, result, name="the result"):
        assert result.device == self.exchange.group.device
        assert_same(result, self.result, f"with {self.options}, {name}")

    def run(self):
        batch = self.dispatch()
        self.check_batch(batch)
        visible = self.visible_y(batch)
        self.check_result(self.combine(batch), "the sum of an ordinary y")
        self.check_result(self.combine(batch, y=visible), "the sum of a peer-visible y")
        for y in (self.y, visible):
            assert_same(y, self.arrival.y, "y after combine")
        return batch

    def check_gradients(self):
        """Each backward pass gets the other call's input, so the same reference serves."""
        with job.noting(f"gradients with {self.options}"):
            self._check_dispatch_gradients()
            self._check_combine_gradients()

    def _check_dispatch_gradients(self):
        x, weights = tracked(self.x), tracked(self.weights)
        batch = self.dispatch(x=x, topk_weights=weights)
        if weights is None:
            batch.x.backward(self.y)
        else:
            torch.autograd.backward([batch.x, batch.weights], [self.y, batch.weights.detach()])
            assert_same(weights.grad, self.weights * (self.ids >= 0) + 0.0, "topk_weights.grad")
        plain = dataclasses.replace(self.case, weights=None, bias=None)
        assert_same(
            x.grad, reference.combine(plain, self.exchange.group.rank, self.layout), "x.grad"
        )

    def _check_combine_gradients(self):
        y, weights, bias = tracked(self.y), tracked(self.y_weights), tracked(self.bias)
        result = self.combine(self.dispatch(), y=y, weights=weights, bias=bias)
        self.check_result(result)
        result.backward(self.x)
        rows = self.arrival.x
        if weights is not None:
            terms = rows.double() * self.arrival.y.double().nan_to_num(0)
            error = (weights.grad.cpu() - terms.sum(-1)).abs()
            assert (error <= 1e-5 * terms.abs().sum(-1)).all(), "weights.grad"
            rows = (rows.float() * self.arrival.y_weights[..., None] + 0.0).to(rows.dtype)
        self.check_rows(y.grad, rows, "y.grad")
        if bias is not None:
            assert_same(bias.grad, self.x, "bias.grad")

    def check_fp8(self, format):
        """Cast while sent, and cast beforehand; along a new route, and along an old one."""

        def quantize(x):
            packed = format.scale_layout == "ue8m0"
            rows, scales = reference.quantize(x.cpu(), format.block, format.pow2 or packed)
            return rows, reference.pack_exponents(scales) if packed else scales

        rows, scales = quantize(self.arrival.x)
        scales = scales * (self.arrival.source_rank >= 0)[..., None]  # padding is zero
        own_rows, own_scales = (part.to(self.x.device) for part in quantize(self.x))
        first = self.dispatch(quantize=format)
        batches = {
            "a cast": first,
            "cast rows": self.dispatch(x=own_rows, scales=own_scales, quantize=format),
            "a cast again": self.exchange.redispatch(self.x, first.route, quantize=format),
            "cast rows again": self.exchange.redispatch(
                own_rows, first.route, scales=own_scales, quantize=format
            ),
        }
        for name, batch in batches.items():
            with job.noting(f"{name}, {format}, {self.options}"):
                self.check_routing(batch)
                self.check_rows(batch.x.view(torch.uint8), rows.view(torch.uint8), "batch.x")
                self.check_rows(batch.scales, scales, "batch.scales")
        assert_same(first.weights, self.arrival.weights, "batch.weights")
        self.check_result(self.combine(first))
        return first


def check_both_layouts(exchange, case, align=1):
    Trip(exchange, case, "expert", align).run()
    Trip(exchange, case, "rank").run()
