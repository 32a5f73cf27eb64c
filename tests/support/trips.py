"""Seeded inputs, and round trips through an exchange that are checked against the reference."""

import torch

import ep
from support import job, reference
from support.environment import TIMEOUT

LAYOUTS = ("expert", "rank")
DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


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


class Trip:
    """This rank's part in a case. Its inputs are on the device, so only the checks synchronize."""

    def __init__(self, exchange, case, layout="expert", align=1):
        rank, device = exchange.group.rank, exchange.group.device
        self.exchange, self.layout, self.align = exchange, layout, align
        self.arrival = reference.dispatch(case, rank, layout, align)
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
        options = {"layout": self.layout, "align": self.align}
        return self.exchange.dispatch(**arguments | options | changes)

    def combine(self, batch, **changes):
        arguments = {"y": self.y, "route": batch.route, "weights": self.y_weights}
        return self.exchange.combine(**arguments | {"bias": self.bias} | changes)

    def visible_y(self, batch):
        return self.exchange.empty(batch.route).copy_(self.y)

    def check_batch(self, batch):
        with job.noting(f"{self.layout} layout"):
            for name in ("counts", "offsets", "rank_counts", "topk_idx", "weights", "x"):
                found = getattr(batch, name)
                assert_same(found, getattr(self.arrival, name), f"batch.{name}")
                assert found is None or found.device == self.exchange.group.device
            ranks, tokens = batch.source()
            assert_same(ranks, self.arrival.source_rank, "the source ranks")
            assert_same(tokens, self.arrival.source_token, "the source tokens")

    def check_result(self, result, name="the result"):
        assert result.device == self.exchange.group.device
        assert_same(result, self.result, f"in {self.layout} layout, {name}")

    def run(self):
        batch = self.dispatch()
        self.check_batch(batch)
        visible = self.visible_y(batch)
        self.check_result(self.combine(batch), "the sum of an ordinary y")
        self.check_result(self.combine(batch, y=visible), "the sum of a peer-visible y")
        for y in (self.y, visible):
            assert_same(y, self.arrival.y, "y after combine")
        return batch


def check_both_layouts(exchange, case, align=1):
    Trip(exchange, case, "expert", align).run()
    Trip(exchange, case, "rank").run()
