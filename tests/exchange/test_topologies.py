"""A cross-section of the exchange's tests, on the CPU, with the ranks cut into nodes."""

import pytest
import test_async_calls
import test_input_errors
import test_peer_errors
import test_properties
import test_reuse
import test_rounding
import test_routing
import test_static_errors
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from support import job, reference
from support.chains import ALL_LAYOUTS, Chain, make_small_exchange, routings
from support.pool import nodes_pool
from support.trips import LAYOUTS, Trip, assert_same, make_case, make_exchange
from test_manual_backward import step_by_hand

import ep

TINY = "2x512"  # staging with which every call takes many rounds
# Nodes and staging. The native tests have tiny ones on many ranks.
TOPOLOGIES = {
    "2x2": ("2x2", ""),
    "2x2, tiny": ("2x2", TINY),
    "3x2": ("3x2", ""),
    "2x8": ("2x8", ""),
    "20x1": ("20x1", ""),
    "uneven": ("0,1,1,1,1,2,2", ""),
    "uneven, interleaved, tiny": ("0,1,1,0,1", TINY),
}


@pytest.fixture(scope="module", params=TOPOLOGIES)
def nodes(request):
    with nodes_pool(*TOPOLOGIES[request.param]) as pool:
        yield pool


def uneven_tokens(group, most):
    """Rank 1 is idle."""
    return [0 if rank == 1 else most - 7 * rank % most for rank in range(group.size)]


def wide_exchange(group, **settings):
    return make_exchange(group, **{"num_experts": 2 * group.size + 1, "top_k": 6} | settings)


def every_layout(group):
    assert max(group._nodes) > 0
    exchange = wide_exchange(group, max_tokens=40, num_sms=1 + group.rank % 2)
    case = make_case(exchange, uneven_tokens(group, 40))
    for layout in ALL_LAYOUTS:
        for static in (False, True):
            trip = Trip(exchange, case, layout, 1 if layout == "rank" else 4, static)
            trip.run()
            trip.check_gradients()
    exchange.check()


def fp8_rows(group):
    exchange = wide_exchange(group, hidden=200, max_tokens=10)
    case = make_case(exchange, uneven_tokens(group, 10))
    for layout, scale_layout in zip(ALL_LAYOUTS, ("column", "row", "ue8m0"), strict=True):
        for static in (False, True):
            trip = Trip(exchange, case, layout, static=static)
            trip.check_fp8(ep.FP8(scale_layout=scale_layout))


def exact_sums(group):
    """The reference for these knows nothing of nodes."""
    exchange = wide_exchange(group, exact=True, max_tokens=20)
    case = make_case(exchange, uneven_tokens(group, 20))
    case.nodes = None
    for layout, static in [("expert", False), ("expert", True), ("padded", False)]:
        trip = Trip(exchange, case, layout, static=static)
        trip.run()
        trip.check_gradients()


def backward_by_autograd_and_by_hand(group):
    exchange = make_small_exchange(group, num_experts=group.size + 1)
    cases = routings(exchange, 3, uneven_tokens(group, 12))
    for layout, case in zip(ALL_LAYOUTS, cases, strict=True):
        for static in (False, True):
            options = {"capacity": 36 * group.size} if layout == "padded" else {}
            chain = Chain(exchange, layout=layout, static=static, **options)
            chain.run(case)
            chain.check(cases[0], step_by_hand(chain, chain.inputs(cases[0])))


def order_of_sums(group):
    """Each node rounds once, so the bits differ from those of a single node."""
    exchange = wide_exchange(group, top_k=12)
    case = make_case(exchange, 20)
    case.weights = [part**5 for part in case.weights]
    trip = Trip(exchange, case)
    assert_same(trip.combine(trip.dispatch()), trip.result)
    case.nodes = None
    differs = not torch.equal(reference.combine(case, group.rank, "expert"), trip.result)
    assert any(job.gather(differs)) == (len(set(group._nodes)) < group.size)


def rows_on_the_network(group):
    exchange = wide_exchange(group, top_k=8, max_tokens=30)
    nodes, sent, within, between = group._nodes, 0, 0, 0
    # Growing sizes make dispatch launch again, which must not send twice.
    for seed, (tokens, static) in enumerate([(5, False), (90, False), (30, True), (0, False)]):
        case = make_case(exchange, tokens, seed=seed)
        pairs = [
            (source, token, node)
            for source, ids in enumerate(case.ids)
            for token, experts in enumerate(ids.tolist())
            for node in {nodes[exchange.placement[e]] for e in experts if e >= 0}
            if node != nodes[source]
        ]
        for layout in LAYOUTS:
            trip = Trip(exchange, case, layout, static=static)
            trip.check_result(trip.combine(trip.dispatch()))
            sent += sum(source == group.rank for source, _, _ in pairs)
            between += len(pairs)
            within += sum(reference.crossings(case, rank)[0] for rank in range(group.size))
        assert exchange.traffic("network").dispatched == sent
        for over, rows in [("network", between), ("node", within), ("all", between + within)]:
            totals = [sum(each) for each in zip(*job.gather(exchange.traffic(over)), strict=True)]
            assert totals == [rows, rows], f"over {over}: {totals} rows, not {rows} each way"
    assert sent > 0


SECTIONS = {
    "layouts": (every_layout,),
    "fp8": (fp8_rows,),
    "exact": (exact_sums,),
    "backward": (backward_by_autograd_and_by_hand,),
    "order of sums": (order_of_sums,),
    "rows on the network": (rows_on_the_network,),
    "rounding": (test_rounding.check_products_are_not_fused,),
    "idle ranks": (test_routing.test_idle_ranks_still_serve_their_experts,),
    "moving skew": (test_routing.test_skew_that_moves_while_the_token_count_stays,),
    "async": (test_async_calls.test_each_rank_waits_in_its_own_order, True),
    "no barrier": (test_reuse.run_rounds, 30),
    "wrong combine": (test_input_errors.test_wrong_combine_argument,),
    "static error": (test_static_errors.test_the_error_comes_at_check, "expert"),
    "small beside large": (test_static_errors.test_small_batches_beside_large_ones,),
}


@pytest.mark.parametrize("section", SECTIONS)
def test_section(nodes, section):
    nodes.run(nodes.size, *SECTIONS[section])


def test_a_late_peer_is_waited_for(nodes):
    nodes.run(nodes.size, test_peer_errors.test_a_late_peer_is_waited_for)


def test_a_peer_that_has_closed(nodes):
    nodes.run(nodes.size, test_peer_errors.test_a_peer_that_has_closed, "combine")


def test_any_configuration_matches_the_reference(nodes):
    ranks = nodes.size

    @settings(
        max_examples=6 if ranks <= 8 else 2,
        derandomize=True,
        deadline=None,
        suppress_health_check=list(HealthCheck),
        phases=[Phase.generate],
    )
    @given(
        test_properties.exchanges(ranks),
        st.lists(test_properties.calls(ranks), min_size=2, max_size=2),
    )
    def check_example(settings_by_rank, calls):
        nodes.run(ranks, test_properties.run_calls, settings_by_rank, calls)

    check_example()
