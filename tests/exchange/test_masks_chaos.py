"""Kills or stops random CPU ranks under masks. The others check every result, and admit a new one.

EP_TEST_CHAOS  the number of runs, or a range of seeds such as 100-149. The default is 6.
"""

import itertools
import random
import signal
import time
import warnings
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist
from support import crowd
from support.crowd import Crowd, note
from support.layers import TOLERANCES, feed_forward, make_weights
from support.masks import masked_ranks, without
from support.trips import Trip, make_case

import ep
from ep.comm import masks

TOPOLOGIES = {"": (2, 3, 4, 5), "2x2": (4,), "0,1,1,2,0": (2, 3, 5)}
# A kill must be noticed long before the timeout. A stop is noticed by nothing else.
TIMEOUTS = {signal.SIGKILL: 10 * crowd.LIMIT, signal.SIGSTOP: 5.0}
EXPERTS_EACH, HIDDEN, INTERMEDIATE, MOST_TOKENS = 2, 512, 16, 96
CALM_STEPS = 6


class Plan(NamedTuple):
    seed: int
    nodes: str
    size: int
    signal: signal.Signals
    victims: list[int]
    has_copies: bool
    exact: bool
    rejoins: bool


def draw(seed):
    generator = random.Random(seed)
    nodes = generator.choice(["", "", *TOPOLOGIES])
    size = generator.choice(TOPOLOGIES[nodes])
    number = signal.SIGSTOP if seed % 3 == 2 else signal.SIGKILL
    has_copies, exact, twice, rejoins = (
        generator.random() < odds for odds in (0.5, 0.25, 0.5, 0.3)
    )
    victims = generator.sample(range(size), 2 if size > 2 and twice and not has_copies else 1)
    return Plan(seed, nodes, size, number, victims, has_copies, exact, rejoins)


def subsets(ranks):
    return (set(each) for n in range(len(ranks) + 1) for each in itertools.combinations(ranks, n))


class Server:
    def __init__(self, group, plan):
        warnings.filterwarnings("ignore", "ep: (the exchange goes on|a rank is masked)")
        masks.LIVENESS_CHECK_SECONDS = 1.0
        self.plan, self.rank, self.checked = plan, group.rank, 0
        self.doom = None  # what to do just before the next calls
        self.exchange = ep.Exchange(
            group,
            num_experts=EXPERTS_EACH * plan.size,
            hidden=HIDDEN,
            top_k=3,
            dtype=torch.float32,
            max_tokens=MOST_TOKENS,
            replicas=EXPERTS_EACH * plan.has_copies,
            exact=plan.exact,
            timeout=TIMEOUTS[plan.signal],
            on_failure="mask",
        )
        self.experts = ep.Experts(self.exchange, INTERMEDIATE)
        self.weights = make_weights(self.exchange.num_experts, HIDDEN, INTERMEDIATE, torch.float32)
        self.seconds = {}  # the shortest of each kind of step

    def load(self):
        self.experts.load_state_dict(self.weights, strict=False)

    def calls(self, kind, function):
        """Gives their result, and the ranks that were masked before them and during them."""
        before = masked_ranks(self.exchange)
        if self.doom is not None and kind in self.seconds:
            self.doom(kind, self.seconds[kind])
        start = time.monotonic()
        result = function()
        self.exchange.check()
        self.seconds[kind] = min(time.monotonic() - start, self.seconds.get(kind, 1))
        return result, before, masked_ranks(self.exchange) - before

    def step(self, number):
        generator = random.Random(10**6 * self.plan.seed + number)
        tokens = [generator.randint(0, MOST_TOKENS) for _ in range(self.plan.size)]
        case = make_case(self.exchange, tokens, seed=generator.getrandbits(30))
        static = number % 2 == 1
        if number % 6 < 2:
            layouts = ["expert", "padded"] + ["rank"] * (not self.plan.exact)
            self.round_trip(Trip(self.exchange, case, generator.choice(layouts), static=static))
        else:
            self.layer(case, static)
        if number % 6 == 5:
            self.calls("host", generator.choice([self.exchange.trim, self.nap, self.rebalance]))

    def nap(self):
        self.exchange.sleep()
        self.exchange.wake()

    def rebalance(self):
        ep.rebalance(self.experts)

    def round_trip(self, trip):
        kind = "static trip" if trip.options["static"] else "trip"
        # The rows come back as they are, so that the sums show what the dispatch delivered.
        weights = torch.ones_like(trip.weights)

        def there_and_back():
            batch = trip.dispatch(topk_weights=weights)
            if trip.layout == "rank":
                y = batch.x * (batch.topk_idx >= 0).sum(1, keepdim=True)
                return self.exchange.combine(y, batch.route, weights=None)
            return self.exchange.combine(batch.x, batch.route, weights=batch.weights)

        def expected(lost):
            return trip.x * (without(trip.case, lost).ids[self.rank] >= 0).sum(1, keepdim=True)

        out, before, new = self.calls(kind, there_and_back)
        self.require_one_of(out, [expected(before | lost) for lost in self.losses(new)])

    def layer(self, case, static):
        x, ids, weights = (each[self.rank] for each in (case.x, case.ids, case.weights))
        kind = "static layer" if static else "layer"
        out, before, new = self.calls(kind, lambda: self.experts(x, ids, weights, static=static))
        copies = self.experts._placement.plan

        def expected(lost):
            """With copies, only the slots that were on their way to those ranks are lost."""
            if copies is None:
                kept = without(case, before | lost).ids[self.rank]
            else:
                targets = [copies.targets[e][self.rank] for e in range(self.exchange.num_experts)]
                kept = torch.where(torch.tensor([r in lost for r in targets])[ids], -1, ids)
            return feed_forward(self.weights, x, kept, weights)

        self.require_one_of(
            out, [*map(expected, self.losses(new) if copies is None else subsets(new))]
        )
        if copies is not None:
            assert self.exchange.lost_experts == []

    def losses(self, new):
        """Between nodes, the answers that a rank gave before it failed count."""
        return subsets(new) if self.plan.nodes else [new]

    def require_one_of(self, out, candidates):
        bound = 5 * TOLERANCES[torch.float32]
        fits = torch.stack([((out - each).abs() <= bound).all(1) for each in candidates])
        assert fits.any(0).all(), f"tokens {(~fits.any(0)).nonzero().flatten().tolist()} are wrong"
        assert self.plan.nodes or fits.all(1).any(), (
            "the tokens differ in the experts that they lost"
        )
        self.checked += 1


def serve_until(server, first_step, is_over):
    """All ranks stop after the same step. Gives the next one."""
    channel = server.exchange._communicator.channel
    for number in itertools.count(first_step):
        server.step(number)
        if number % 6 == 5 and all(each.value for each in channel.all_gather(is_over(), "test")):
            return number + 1


def serve_a_while(server, first_step):
    for number in range(first_step, first_step + CALM_STEPS):
        server.step(number)
    return server.checked, sorted(masked_ranks(server.exchange))


def outlive(server, store):
    plan = server.plan
    number = serve_until(server, 0, lambda: masked_ranks(server.exchange) >= set(plan.victims))
    note("masked")
    number = serve_until(server, number, lambda: store.check(["woken"]))
    while plan.rejoins:
        server.step(number)
        store.set("step", str(number := number + 1))
        if ep.admit(server.experts, store) is not None:
            break
    return serve_a_while(server, number)


@torch.no_grad()
def live(rank, plan, path):
    server = Server(ep.init("cpu"), plan)
    server.load()
    server.layer(make_case(server.exchange), False)
    server.rebalance()
    if rank in plan.victims:
        generator = random.Random(plan.seed + rank)
        chosen = generator.choice(["trip", "static trip", "layer", "static layer", "host"])

        def doom(kind, seconds):
            if kind == chosen:
                server.doom = None
                note("doomed", kind)
                number = plan.signal if rank == plan.victims[0] else signal.SIGKILL
                crowd.suffer(number, max(seconds * generator.random(), 1e-6))

        server.doom = doom
    try:
        return outlive(server, dist.FileStore(path, -1))
    except ep.PeerError as error:
        if rank not in plan.victims or "has been masked" not in str(error):
            raise
        return "masked"


@torch.no_grad()
def replace(_, plan, path):
    store = dist.FileStore(path, -1)
    server = Server(ep.rejoin(store, plan.victims[0], "cpu"), plan)
    if not plan.has_copies:
        server.load()
    ep.admit(server.experts, store, loaded=not plan.has_copies)
    return serve_a_while(server, int(store.get("step")))


@pytest.mark.parametrize("seed", crowd.chaos_seeds(6))
def test_a_random_fault_under_masks(seed, tmp_path, record_property):
    plan, path = draw(seed), str(tmp_path / "store")
    first = plan.victims[0]
    survivors = [rank for rank in range(plan.size) if rank not in plan.victims]
    with Crowd(plan.size, live, plan, path, nodes=plan.nodes) as ranks:
        ranks.await_note("masked", survivors)
        if plan.signal is signal.SIGSTOP:  # it goes on with whatever it was writing
            ranks.wake(first)
            assert ranks.results([first]) == ["masked"], ranks.describe()
        dist.FileStore(path, -1).set("woken", "")
        results = []
        if plan.rejoins:
            with Crowd(1, replace, plan, path) as new:
                results += new.results([0])
        results += ranks.results(survivors)
    assert all(masked == sorted(plan.victims[plan.rejoins :]) for _, masked in results), plan
    checked = sum(count for count, _ in results)
    record_property("run", (*plan[1:], ranks.values(first, "doomed")[0], checked))
