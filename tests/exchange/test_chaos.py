"""Kills or stops a random CPU rank at a random moment. The others check every value and go on.

EP_TEST_CHAOS  the number of runs, or a range of seeds such as 100-149. The default is 9.
"""

import collections
import contextlib
import itertools
import os
import random
import signal
import time
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from support import crowd
from support.crowd import Crowd, note
from support.trips import LAYOUTS, Trip, make_case

import ep
from ep.comm import launchers
from ep.comm.bootstrap import StoreGather
from ep.comm.channel import LIVENESS_CHECK_SECONDS

PHASES = ("init", "set-up", "growth", "planned", "static", "backward", "layer", "close", "shrink")
TOPOLOGIES = {"": (2, 3, 4, 5), "2x2": (4,), "0,1,1,2,0": (2, 3, 5)}
# A kill must be noticed long before the timeout. A stop is noticed by nothing else.
TIMEOUTS = {signal.SIGKILL: 10 * crowd.LIMIT, signal.SIGSTOP: 5.0}
MOST_CYCLES = 200
INIT_ROUNDS = 4  # on one node; there are more between nodes


class Plan(NamedTuple):
    seed: int
    nodes: str
    size: int
    signal: signal.Signals
    phase: str
    victims: list[int]  # a second one is killed while the group shrinks
    moments: list[float]  # as parts of the phase's length


def draw(seed):
    generator = random.Random(seed)
    nodes = generator.choice(["", *TOPOLOGIES])
    size = generator.choice(TOPOLOGIES[nodes])
    number = generator.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGSTOP])
    phase = PHASES[seed % len(PHASES)]
    victims = generator.sample(range(size), 2 if size > 2 and generator.random() < 0.3 else 1)
    return Plan(seed, nodes, size, number, phase, victims, [generator.random() for _ in victims])


class Life:
    """One rank's cycles, each of all the phases. The first two measure them."""

    def __init__(self, rank, plan):
        self.rank, self.plan, self.timeout = rank, plan, TIMEOUTS[plan.signal]
        self.names = list(range(plan.size))  # the first numbers of the group's ranks
        self.lengths = collections.defaultdict(list)
        self.is_doomed = self.has_seen_trouble = False

    @contextlib.contextmanager
    def phase(self, name):
        plan = self.plan
        note("phase", name)
        if not self.is_doomed and self.rank in plan.victims:
            lengths = self.lengths[name]
            if self.rank == plan.victims[0] and name == plan.phase and len(lengths) > 1:
                self.doom(plan.signal, min(lengths) * plan.moments[0])
            elif self.rank != plan.victims[0] and name == "shrink" and self.has_seen_trouble:
                self.doom(signal.SIGKILL, min(lengths, default=0.01) * plan.moments[1])
        start = time.monotonic()
        yield
        self.lengths[name].append(time.monotonic() - start)

    def doom(self, number, seconds):
        self.is_doomed = True
        note("doomed", time.monotonic() + seconds)
        crowd.suffer(number, seconds)

    def doom_in_init(self):
        """It runs once, so it cannot be measured first. Its rounds stand in for the clock."""
        swap, rounds = StoreGather._swap, itertools.count()
        chosen, part = divmod(INIT_ROUNDS * self.plan.moments[0], 1)

        def doom_and_swap(gather, own):
            if next(rounds) == chosen:
                self.doom(self.plan.signal, 0.01 * part)
            return swap(gather, own)

        StoreGather._swap = doom_and_swap

    def blame(self, error):
        self.has_seen_trouble = True
        note("error", (time.monotonic(), {self.names[rank] for rank in error.ranks}, str(error)))

    def live(self):
        launchers.SET_UP_TIMEOUT = min(2 * self.timeout, 20)
        if (self.rank, self.plan.phase) == (self.plan.victims[0], "init"):
            self.doom_in_init()
        try:
            with self.phase("init"):
                group = ep.init("cpu")
        except ep.PeerError as error:
            return self.blame(error)
        for number in range(MOST_CYCLES):
            try:
                self.cycle(group, number)
                if not set(self.names) & set(self.plan.victims):
                    return self.names
            except ep.PeerError as error:
                self.blame(error)
            with self.phase("shrink"):
                group = group.shrink(self.timeout + 2 * LIVENESS_CHECK_SECONDS)
            self.names = [self.names[old] for old in group.old_ranks]
            self.has_seen_trouble |= group.size < self.plan.size
            assert self.names[group.rank] == self.rank
            note("group", (number, self.names))
        raise AssertionError("the victim lives on")

    def cycle(self, group, number):
        generator = random.Random(1000 * self.plan.seed + number)
        settings = {"num_experts": 7, "hidden": 512, "top_k": 3, "max_tokens": 40}
        with self.phase("set-up"):
            exchange = ep.Exchange(group, **settings, timeout=self.timeout)

        def trip(fewest, most, static=False):
            tokens = [generator.randint(fewest, most) for _ in range(group.size)]
            case = make_case(exchange, tokens, seed=generator.getrandbits(30))
            return Trip(exchange, case, generator.choice(LAYOUTS), static=static)

        with exchange:
            for name, each in (("growth", trip(300, 500)), ("planned", trip(0, 300))):
                self.round_trips(name, each)
            self.round_trips("static", trip(0, 40, static=True))
            gradients = trip(0, 100)
            with self.phase("backward"):
                gradients.check_gradients()
            note("checked", 1)
            self.train(exchange, trip(20, 40))
            with self.phase("close"):
                exchange.close()

    def train(self, exchange, trip):
        """Every step of the overlapped layer that returns must give the first one's bits."""
        experts, results = ep.Experts(exchange, 16), []
        x, weights = trip.x.detach().requires_grad_(), trip.weights
        with self.phase("layer"):
            for static, experts.recompute_dispatch in itertools.product((False, True), repeat=2):
                out = experts(x, trip.ids, weights, static=static)
                found = out, *torch.autograd.grad(out, (x, *experts.parameters()), out.detach())
                exchange.check()
                results.append(found)
                assert all(map(torch.equal, found, results[0]))

    def round_trips(self, name, trip):
        """The values are checked afterwards, so that the phase is spent in the calls."""
        batches, results = [], []
        try:
            with self.phase(name):
                for _ in range(3):
                    batch = trip.dispatch()
                    trip.exchange.check()  # only this vouches for a static call
                    batches.append(batch)
                    result = trip.combine(batch, y=trip.visible_y(batch))
                    trip.exchange.check()
                    results.append(result)
        finally:
            for batch in batches:
                trip.check_batch(batch)
            for result in results:
                trip.check_result(result)
            note("checked", len(batches) + len(results))


def live(rank, plan):
    try:
        return Life(rank, plan).live()
    except ep.Error as error:
        if rank != plan.victims[0] or "was left out" not in str(error):
            raise
        return "left out"


def files_of(process):
    """Those that it has open or mapped now, sockets included."""
    names, folder = set(), Path(f"/proc/{process}")
    with contextlib.suppress(OSError):
        names |= {line.split(None, 5)[-1] for line in (folder / "maps").read_text().splitlines()}
        for path in (folder / "fd").iterdir():
            with contextlib.suppress(OSError):
                names.add(os.readlink(path))
    return names


def holders_of(folder):
    """The processes that run there, which any child of a rank would."""
    for path in Path("/proc").glob("[0-9]*/cwd"):
        with contextlib.suppress(OSError):
            if path.readlink() == folder:
                yield path.parent.name


def start(rank, plan, folder):
    os.chdir(folder)
    return live(rank, plan)


@pytest.mark.parametrize("seed", crowd.chaos_seeds(9))
def test_a_random_fault(seed, tmp_path, record_property):
    plan = draw(seed)
    first, victims = plan.victims[0], set(plan.victims)
    survivors = [rank for rank in range(plan.size) if rank not in victims]
    environment = {"TMPDIR": str(tmp_path), "HOME": str(tmp_path)}
    with Crowd(
        plan.size, start, plan, tmp_path, nodes=plan.nodes, environment=environment
    ) as ranks:
        ranks.await_note("doomed", [first])
        held = set().union(*(files_of(process.pid) for process in ranks.processes))
        results = ranks.results(survivors)
        struck_in = ranks.values(first, "phase")[-1]
        if plan.signal is signal.SIGSTOP:
            ranks.wake(first)
            assert ranks.results([first]) in (["left out"], [None]), ranks.describe()
        ranks.await_exit(victims)
        story = f"{plan}\n{ranks.describe()}"

    # Ranks that have no group yet cannot shrink it. All others go on together.
    members = [rank for rank, result in zip(survivors, results, strict=True) if result]
    assert members == survivors or struck_in in ("init", "set-up"), story
    assert [result for result in results if result] == [members] * len(members), story
    groups = collections.defaultdict(set)
    for number, names in itertools.chain(*(ranks.values(rank, "group") for rank in members)):
        groups[number].add(tuple(names))
    assert all(len(views) == 1 for views in groups.values()), story

    (struck_at,) = ranks.values(first, "doomed")
    errors = [ranks.values(rank, "error") for rank in survivors]
    # On a busy machine a short timeout can run out before the fault.
    errors = [[error for error in own if error[0] > struck_at] for own in errors]
    for _, blamed, text in itertools.chain(*errors):
        assert blamed and blamed <= victims, f"{text}\n{story}"
    # After its last call the victim is not missed until the group shrinks.
    assert any(errors) or struck_in in PHASES[-3:] or ranks.values(first, "error"), story

    assert not list(holders_of(tmp_path))
    assert not list(tmp_path.iterdir())
    assert not [name for name in held if name.startswith("/dev/shm/")]
    tables = "".join(Path(f"/proc/net/{name}").read_text() for name in ("unix", "tcp"))
    assert not held & {f"socket:[{word}]" for word in tables.split()}

    delay = max((own[0][0] - struck_at for own in errors if own), default=None)
    checked = sum(sum(ranks.values(rank, "checked")) for rank in survivors)
    record_property("run", (plan.signal.name, struck_in, plan.nodes, len(victims), delay, checked))
