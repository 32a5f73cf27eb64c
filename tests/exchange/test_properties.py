"""Random configurations, the same on every run."""

import warnings

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from support.environment import MAX_RANKS, ON_GPU
from support.trips import DTYPES, LAYOUTS, Trip, make_case, make_exchange

import ep


def by_rank(values, ranks):
    return st.lists(values, min_size=ranks, max_size=ranks)


@st.composite
def calls(draw, ranks):
    layout = draw(st.sampled_from([*LAYOUTS, "padded"]))
    aligns = st.sampled_from([1] if layout == "rank" else [1, 2, 3, 16, 128])
    formats = st.builds(
        ep.FP8,
        block=st.sampled_from([128, 16, 32, 8, 24]),
        pow2=st.booleans(),
        scale_layout=st.sampled_from(["row", "column", "ue8m0"]),
    )
    return {
        "layout": layout,
        "static": draw(st.booleans()),
        "fp8": draw(formats),
        "align": draw(by_rank(aligns, ranks)),
        "id_dtype": draw(by_rank(st.sampled_from([torch.int64, torch.int32]), ranks)),
        "tokens": draw(by_rank(st.integers(0, 12) | st.integers(0, 200), ranks)),
        "skip": draw(st.sampled_from([0.2, 0, 0.8])),
        "repeat": draw(st.sampled_from([0, 0.5, 1])),
        "weighted": draw(st.booleans()),
        "bias": draw(st.booleans()),
        "seed": draw(st.integers(0, 1000)),
    }


@st.composite
def exchanges(draw, ranks):
    experts = draw(st.integers(1, 80))
    placements = st.lists(st.integers(0, ranks - 1), min_size=experts, max_size=experts)
    shared = {
        "num_experts": experts,
        "hidden": draw(st.integers(1, 70) | st.sampled_from([8, 128, 264])),
        "top_k": draw(st.integers(1, 9) | st.sampled_from([31, 32, 40])),
        "dtype": draw(st.sampled_from(DTYPES)),
        "placement": draw(placements | st.none()),
        "exact": draw(st.sampled_from([False, False, True])),
        "max_tokens": draw(st.sampled_from([200, 200, None, 12])),
    }
    own = {
        "num_sms": st.sampled_from([None, 1, 2, 3]),
        "max_arena_bytes": st.sampled_from([None, None, 0]),
    }
    return [shared | options for options in draw(by_rank(st.fixed_dictionaries(own), ranks))]


def run_calls(group, settings_by_rank, calls):
    warnings.filterwarnings("ignore", "ep: the arena is full")
    exchange = make_exchange(group, **settings_by_rank[group.rank])
    for call in calls:
        options = {name: call[name] for name in ("seed", "skip", "weighted", "bias")}
        case = make_case(exchange, call["tokens"], **options)
        torch.manual_seed(call["seed"] + 1)
        case.ids = [
            torch.where(torch.rand(ids.shape) < call["repeat"], ids[:, :1], ids).to(dtype)
            for ids, dtype in zip(case.ids, call["id_dtype"], strict=True)
        ]
        layout = "expert" if exchange.exact and call["layout"] == "rank" else call["layout"]
        align, most = call["align"][group.rank], max(call["tokens"])
        options = {}
        if call["static"] and exchange.max_tokens is not None and most <= exchange.max_tokens:
            options = {"static": True, "max_tokens": most}
            if layout == "padded":  # the default leaves no room for an expert that is named twice
                busiest = torch.cat(case.ids).flatten().add(1).bincount(minlength=2)[1:].max()
                options["capacity"] = (int(busiest) // align + 1) * align
        trip = Trip(exchange, case, layout, align, **options)
        with torch.set_grad_enabled(call["seed"] % 2 == 0):
            trip.run()
            trip.check_fp8(call["fp8"])
        trip.check_gradients()
    exchange.check()


@pytest.mark.parametrize("ranks", range(1, MAX_RANKS + 1))
def test_any_configuration_matches_the_reference(pool, ranks):
    @settings(
        max_examples=(16 if ranks in (2, 4, 8) else 8) // (2 if ON_GPU else 1),
        derandomize=True,
        deadline=None,
        suppress_health_check=list(HealthCheck),
        # Shrinking runs hundreds of examples, which is better done on the CPU.
        phases=[Phase.generate] if ON_GPU else [Phase.generate, Phase.shrink],
        report_multiple_bugs=False,
    )
    @given(exchanges(ranks), st.lists(calls(ranks), min_size=2, max_size=3))
    def check(settings_by_rank, calls):
        pool.run(ranks, run_calls, settings_by_rank, calls)

    check()
