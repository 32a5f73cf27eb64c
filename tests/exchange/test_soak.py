"""Many rounds of random shapes and delays, with every value checked.

EP_TEST_SOAK_ROUNDS sets their number. Nothing in a round waits for the device, and on a GPU most
are replayed from graphs, so that a million take minutes.
"""

import os
import random
import time
import warnings

import pytest
import torch
from support import job
from support.capture import capture
from support.chains import ALL_LAYOUTS
from support.environment import ON_GPU
from support.trips import DTYPES, Trip, make_case, make_exchange

ROUNDS = int(os.environ.get("EP_TEST_SOAK_ROUNDS", 2000))
ROUNDS_OF_AN_EXCHANGE = min(max(ROUNDS // 40, 500), 25_000)
TRIPS = 24  # shapes of one exchange
RUN = 50 if ON_GPU else 4  # static rounds in one graph


class Checker:
    """Runs trips with their values scaled anew each time, so that stale rows cannot pass."""

    def __init__(self, exchange):
        device = exchange.group.device
        # Powers of two scale every result exactly; but f16 has too little range.
        powers = [1, -1, 2, -2, 4] if exchange.dtype != torch.float16 else [1, -1]
        self._scales = torch.tensor(powers, dtype=exchange.dtype, device=device)
        self._expected = {}
        self.wrong = torch.zeros((), dtype=torch.bool, device=device)

    def learn(self, trip):
        arrival = trip.arrival
        parts = arrival.x, arrival.defined[..., None], arrival.weights, arrival.counts, trip.result
        self._expected[trip] = [part.to(self.wrong.device) for part in parts]

    def run(self, trip, in_place=False):
        rows, defined, weights, counts, result = self._expected[trip]
        scale = self._scales.copy_(self._scales.roll(1))[0]
        batch = trip.dispatch(x=trip.x * scale)
        self.wrong |= ((batch.x != rows * scale) & defined).any()
        self.wrong |= (batch.weights != weights).any() | (batch.counts != counts).any()
        y = torch.mul(trip.y, scale, out=batch.x if in_place else None)
        self.wrong |= (trip.combine(batch, y=y, bias=trip.bias * scale) != result * scale).any()


def draw_exchange(group, dice):
    return make_exchange(
        group,
        num_experts=dice.choice([3, 8, 37]),
        hidden=dice.choice([7, 24, 200, 2048 if ON_GPU else 64]),
        top_k=dice.choice([1, 2, 5]),
        dtype=dice.choice(DTYPES),
        exact=dice.random() < 0.25,
        max_tokens=12,
        scratch_allowance=dice.choice([0, 1 << 30]),
    )


def draw_trip(exchange, dice, static):
    most = 12 if static else dice.choice([4, 40])
    tokens = [dice.choice([0, dice.randint(1, most), most]) for _ in range(exchange.group.size)]
    case = make_case(exchange, tokens, seed=dice.randrange(2**31), skip=dice.random() / 2)
    layout = dice.choice([name for name in ALL_LAYOUTS if name != "rank" or not exchange.exact])
    align = 1 if layout == "rank" else dice.choice([1, 4])
    capacity = 12 * exchange.group.size * exchange.top_k if static and layout == "padded" else None
    return Trip(exchange, case, layout, align, static, capacity=capacity)


def dawdle(dice):
    if dice.random() < 0.05:
        if ON_GPU:
            torch.cuda._sleep(dice.randrange(200_000))
        else:
            time.sleep(dice.random() / 2000)


@torch.no_grad()
def soak(group, seed, rounds):
    dice, own_dice = random.Random(seed), random.Random(f"{seed} {group.rank}")
    warnings.filterwarnings("ignore", "ep: a rank's .* bytes of scratch")
    exchange = draw_exchange(group, dice)
    checker = Checker(exchange)
    trips = [draw_trip(exchange, dice, static=number % 2 == 0) for number in range(TRIPS)]
    for trip in trips:
        checker.learn(trip)

    def record_run():
        chosen = dice.choices(trips[::2], k=RUN)

        def run():
            for trip in chosen:
                dawdle(own_dice)
                checker.run(trip)

        return capture(run)

    runs, done = [record_run() for _ in range(2)], 0
    while done < rounds:
        if dice.random() < 0.2:
            dice.choice(runs)()
            done += RUN
        else:
            dawdle(own_dice)
            checker.run(dice.choice(trips), in_place=own_dice.random() < 0.5)
            done += 1
    with job.noting(f"seed {seed}, {exchange}"):
        exchange.check()
        assert not checker.wrong


@pytest.mark.parametrize("seed", range(-(-ROUNDS // ROUNDS_OF_AN_EXCHANGE)))
def test_soak(pool, seed):
    pool.run([4, 2, 3, 8][seed % 4], soak, seed, ROUNDS_OF_AN_EXCHANGE)
