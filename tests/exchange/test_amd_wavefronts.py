"""The HIP back end's own source, on wavefronts of 64 lanes that the CPU emulates.

The sizes lie on both sides of 32 and 64 lanes, and of the 512 and 1,024 bytes that they move.
"""

import contextlib
import ctypes
import functools
import itertools
import re
import warnings

import pytest
import test_fp8_rows
import test_inline_tokens
import test_input_errors
import test_low_latency
import test_manual_backward
import test_masks
import test_overflow
import test_peer_errors
import test_rounding
import test_routing
import test_static_errors
import test_static_shapes
import torch
from support import emulation, job, reference, topology
from support.chains import ALL_LAYOUTS
from support.layers import assert_near_overall
from support.pool import nodes_pool
from support.trips import DTYPES, Trip, assert_same, make_case, make_exchange

import ep
from ep._base import backends
from ep.exchange.switch import RUN_TIME

FORMATS = {"gfx942": torch.float8_e4m3fnuz, "gfx950": torch.float8_e4m3fn}
pytestmark = pytest.mark.skipif(
    not emulation.library_of("gfx942").exists(), reason="needs `make native-tests`, on x86-64"
)


@pytest.fixture(scope="module")
def pools():
    with contextlib.ExitStack() as stack:

        @functools.cache
        def pool_of(architecture):
            return stack.enter_context(nodes_pool("1x3", EP_TEST_EMULATE=architecture))

        yield pool_of


@pytest.fixture
def run(pools):
    return pools("gfx942").run


def in_nodes(group, nodes, staging, body, arguments):
    with topology.staging(staging):
        body(topology.regroup(group, nodes), **arguments)


def round_trips(group, tokens, layouts=ALL_LAYOUTS, align=1, listed=False, **settings):
    """Both protocols and both passes. The ranks differ in their tokens and in their blocks."""
    warnings.filterwarnings("ignore", "ep: the arena is full")
    settings = {"num_sms": 1 + group.rank % 2, "max_tokens": tokens} | settings
    exchange = make_exchange(group, **settings)
    assert (exchange._layer.kernel.hidden != RUN_TIME) == listed
    case = make_case(exchange, [tokens, tokens // 3, tokens - 1][: group.size])
    Trip(exchange, case).dispatch()
    crossings = sum(sum(reference.crossings(case, rank)) for rank in range(group.size))
    assert sum(job.gather(exchange.traffic().dispatched)) == crossings
    busiest = int(torch.cat(case.ids).flatten().add(1).bincount()[1:].max())
    for layout in layouts:
        options = {"align": 1 if layout == "rank" else align}
        for static in (False, True):
            if static and layout == "padded":
                options["capacity"] = (busiest // align + 1) * align
            trip = Trip(exchange, case, layout, static=static, **options)
            trip.run()
            if layout == layouts[0]:
                trip.check_gradients()
    exchange.check()


def fp8_trips(group, hidden, block, dtype):
    exchange = make_exchange(group, hidden=hidden, dtype=dtype, top_k=3, max_tokens=5, num_sms=1)
    case = make_case(exchange, 5)
    for number, scale_layout in enumerate(test_fp8_rows.SCALE_LAYOUTS):
        for static in (False, True):
            trip = Trip(exchange, case, ALL_LAYOUTS[(number + static) % 3], static=static)
            trip.check_fp8(ep.FP8(block, scale_layout=scale_layout))


def identity(group):
    exchange = make_exchange(group)
    batch = Trip(exchange, make_case(exchange)).dispatch(quantize="fp8")
    return backends.load_backend("host").architectures(), batch.x.dtype


@pytest.mark.parametrize("architecture", FORMATS)
def test_the_ranks_run_the_emulated_kernels(pools, architecture):
    assert pools(architecture).run(1, identity) == [(architecture, FORMATS[architecture])]


@pytest.mark.parametrize(
    ("kernel", "cooperative", "objection"),
    [
        ("none", True, "^$"),
        ("none", False, "not cooperative"),
        ("half a ballot", True, "at a ballot, and thread .* at the block's barrier"),
        ("half a grid", True, "only a part of the grid"),
        ("two barriers", True, "different barriers"),
        ("misaligned", True, "misaligned vector"),
        ("overrun", True, "beyond the shared memory"),
    ],
)
def test_the_emulation_objects_to_a_wrong_kernel(kernel, cooperative, objection):
    launch = ctypes.CDLL(str(emulation.library_of("gfx942"))).launch_wrong_kernel
    launch.restype = ctypes.c_char_p
    assert re.search(objection, launch(kernel.encode(), cooperative).decode())


SUMS = ("expert", "rank")
SHAPES = {
    "top-3": {"tokens": 70, "top_k": 3, "num_experts": 7, "align": 4},
    "top-10 of 130": {"tokens": 40, "top_k": 10, "num_experts": 130, "align": 3},
    "top-24 of 400": {"tokens": 20, "top_k": 24, "num_experts": 400},
    "top-33": {"tokens": 20, "top_k": 33, "num_experts": 70, "layouts": SUMS},
    "top-64": {"tokens": 9, "top_k": 64, "num_experts": 200, "layouts": SUMS},
    "top-65": {"tokens": 9, "top_k": 65, "num_experts": 9, "layouts": SUMS},
    "top-128": {"tokens": 21, "top_k": 128, "num_experts": 300, "layouts": SUMS},
    "exact": {"tokens": 20, "top_k": 5, "hidden": 776, "exact": True, "layouts": ("padded",)},
    "exact top-70": {"tokens": 9, "top_k": 70, "exact": True, "layouts": ("expert",)},
    "H 131": {"tokens": 9, "hidden": 131, "align": 2, "layouts": SUMS},
    "H 392, f16": {"tokens": 9, "hidden": 392, "dtype": torch.float16, "align": 2},
    "H 4360, f32": {"tokens": 9, "hidden": 4360, "dtype": torch.float32, "top_k": 7},
    "no arena": {"tokens": 20, "hidden": 520, "max_arena_bytes": 0, "layouts": SUMS},
    "T 200": {"tokens": 200, "top_k": 8, "hidden": 8, "num_sms": 2, "layouts": SUMS},
    "T 1100": {"tokens": 1100, "hidden": 8, "num_sms": 4, "layouts": ("expert",)},
}


@pytest.mark.parametrize("shape", SHAPES)
def test_one_node(run, shape):
    run(2, round_trips, **SHAPES[shape])


def low_latency_trips(group, **shape):
    """Gives how many launches were of the low-latency kernels."""
    count = ctypes.CDLL(str(emulation.library_of("gfx942"))).count_low_latency_launches
    before = count()
    test_low_latency.static_trips(group, **shape)
    return count() - before


@pytest.mark.parametrize("shape", test_low_latency.SHAPES)
def test_the_low_latency_kernels(run, shape):
    assert min(run(3, low_latency_trips, **test_low_latency.SHAPES[shape])) > 0


@pytest.mark.parametrize("hidden", [2560, 7168])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_listed_shapes(run, dtype, hidden):
    run(2, round_trips, 9, ("expert",), listed=True, hidden=hidden, dtype=dtype)


@pytest.mark.parametrize(
    ("nodes", "staging", "shape"),
    [
        ("0,0,1", "1x65536", "top-3"),
        ("0,1", "", "top-10 of 130"),
        ("0,1", "2x512", "top-65"),
        ("0,1", "", "H 392, f16"),
        ("0,1,2", "", "exact"),
        ("0,1", "", "top-65"),
        ("0,1", "", "T 200"),
    ],
)
def test_several_nodes(run, nodes, staging, shape):
    arguments = {"layouts": SUMS} | SHAPES[shape]
    run(topology.ranks_of(nodes), in_nodes, nodes, staging, round_trips, arguments)


@pytest.mark.parametrize("shape", test_inline_tokens.SHAPES)
def test_inline_tokens_on_three_nodes(run, shape):
    run(3, test_inline_tokens.trips_across, "3x1", **test_inline_tokens.SHAPES[shape])


@pytest.mark.parametrize(
    ("hidden", "block", "dtype"),
    [
        (7168, 16, torch.bfloat16),  # a scale for each lane, and more groups of them than lanes
        (2880, 128, torch.float16),
        (5136, 1024, torch.float32),  # the widest block that falls on lanes
        (2064, 2048, torch.bfloat16),
        (331, 100, torch.bfloat16),
    ],
    ids=str,
)
def test_fp8_blocks(run, hidden, block, dtype):
    run(2, fp8_trips, hidden, block, dtype)


def overflowing_trips(group, nodes, exact):
    # The emulated device halves the blocks of a cooperative launch that has more than two.
    settings = {"exact": exact, "top_k": 7, "hidden": 264, "num_sms": 3 - group.rank}
    exchange = test_overflow.tight_exchange(group, nodes, **settings)
    case = test_overflow.crowding(exchange)
    test_overflow.run_all(exchange, case, ["expert"])
    Trip(exchange, case, static=True).check_fp8(ep.FP8(block=8))
    assert test_overflow.chunks(exchange) > 1


@pytest.mark.parametrize(("nodes", "exact"), [("3x1", False), ("3x1", True), ("1x3", True)])
def test_chunks(run, nodes, exact):
    run(3, overflowing_trips, nodes, exact)


def test_fp8_across_nodes(run):
    run(2, in_nodes, "0,1", "", fp8_trips, {"hidden": 2880, "block": 32, "dtype": DTYPES[0]})


@pytest.mark.parametrize("static", [False, True], ids=["planned", "static"])
@pytest.mark.parametrize(
    "body",
    [
        test_fp8_rows.test_every_finite_bf16_value_is_cast_as_torch_casts_it,
        test_fp8_rows.test_nan_stays_in_its_element_and_inf_in_its_block,
        test_fp8_rows.test_zeros_and_no_rows_at_all,
    ],
    ids=lambda body: body.__name__,
)
@pytest.mark.parametrize("architecture", FORMATS)
def test_fp8_values(pools, architecture, body, static):
    pools(architecture).run(2, body, static)


@pytest.mark.parametrize("architecture", FORMATS)
def test_the_cast_is_torchs_but_saturates(architecture):
    """On every bf16 and f16 value, which include all ties, and on the f32 values beside them."""
    bits = torch.arange(-(2**15), 2**15).short()
    exact = torch.cat([bits.view(torch.bfloat16).float(), bits.view(torch.float16).float()])
    values = torch.cat(
        [(exact.view(torch.int32) + step).view(torch.float32) for step in (-1, 0, 1)]
    )
    found = torch.empty(len(values), dtype=FORMATS[architecture])
    library = ctypes.CDLL(str(emulation.library_of(architecture)))
    library.cast_pairs(
        *map(ctypes.c_void_p, (values.data_ptr(), found.data_ptr())), len(found) // 2
    )
    largest = {"gfx942": 240, "gfx950": 448}[architecture]
    assert_same(found, values.clamp(-largest, largest).to(found.dtype))
    assert found.float().nan_to_num().max() == largest


OTHERS = {
    "rounding": (1, test_rounding.check_every_bit_pattern, [4096]),
    "order of sums": (3, test_rounding.check_random_sums, 328),
    "idle ranks": (2, test_routing.test_idle_ranks_still_serve_their_experts),
    "traffic": (3, test_routing.test_one_row_crosses_for_each_token_and_other_rank),
    "static traffic": (3, test_low_latency.test_traffic_is_that_of_planned_calls),
    "late peer": (3, test_low_latency.test_a_late_peer),
    "backward by hand": (2, test_manual_backward.test_a_backward_pass_by_hand, True),
    "y in place": (2, test_static_shapes.test_a_large_combine_reads_y_in_place, "expert", False),
    "wrong expert": (3, test_input_errors.test_expert_number_out_of_range),
    "overflow": (2, test_static_errors.test_the_error_comes_at_check, "capacity"),
    "void gradients": (2, test_static_errors.test_the_backward_pass_gives_nan, "expert"),
    "void FP8": (2, test_static_errors.test_fp8_rows_along_a_route_that_fails_are_nan),
    "other call": (3, test_static_errors.test_ranks_that_disagree_on_static),
    "timeout": (3, test_peer_errors.test_a_peer_later_than_the_timeout, "combine"),
    "peer gone": (
        3,
        test_peer_errors.test_a_static_call_whose_peer_has_left_gives_no_result,
        "dispatch",
    ),
}


def layer_steps(group, top_k, hidden):
    """The layer's transfers, against the bits that separate calls give."""
    exchange = make_exchange(group, top_k=top_k, hidden=hidden, max_tokens=20, num_sms=1)
    experts, trip = ep.Experts(exchange, 8), Trip(exchange, make_case(exchange, [20, 7]))
    x = trip.x.detach().requires_grad_()
    found = [experts(x, trip.ids, trip.weights, static=static) for static in (False, True)]
    experts.activation = experts.activation.__call__  # which is not fused
    expected = experts(x, trip.ids, trip.weights)
    for_x = torch.autograd.grad(expected, x, trip.x)[0]
    for out in found:
        assert_same(out, expected)
        assert_near_overall(torch.autograd.grad(out, x, trip.x)[0], for_x.double(), exchange.dtype)


@pytest.mark.parametrize(("top_k", "hidden"), [(3, 520), (70, 33)])
def test_the_overlapped_layer(run, top_k, hidden):
    run(2, layer_steps, top_k, hidden)


def fp8_layer_steps(group, nodes, dtype, hidden):
    """Packed rows and sums, by transfers and by the calls themselves, against 16-bit ones."""
    group = topology.regroup(group, nodes)
    exchange = make_exchange(group, dtype=dtype, top_k=9, hidden=hidden, max_tokens=20, num_sms=1)
    experts, trip = ep.Experts(exchange, 16), Trip(exchange, make_case(exchange, [20, 7]))
    x = trip.x.detach().requires_grad_()

    def step(static):
        out = experts(x, trip.ids, trip.weights, static=static, shared=lambda x: x / 64)
        return torch.cat((out.detach(), *torch.autograd.grad(out, x, trip.x))).float()

    expected, experts.quantize_combine = step(False), True
    for experts.precision, bound in ((None, 0.04), ("fp8", 0.1)):
        found = step(True)
        assert 0.01 < (found - expected).norm() / expected.norm() < bound
        for exchange._communicator.has_links in (False, True):
            assert_same(step(False), found)


@pytest.mark.parametrize(
    ("architecture", "nodes", "dtype", "hidden"),
    [
        ("gfx942", "1x2", torch.bfloat16, 1168),
        ("gfx950", "1x2", torch.float32, 1168),
        ("gfx942", "0,1", torch.float16, 144),
    ],
    ids=str,
)
def test_the_fp8_layer(pools, architecture, nodes, dtype, hidden):
    pools(architecture).run(2, fp8_layer_steps, nodes, dtype, hidden)


def balanced_steps(group, nodes, hidden, dtype):
    """Against a layer without replicas. Rank 0 has all the busy experts."""
    group, found = topology.regroup(group, nodes), []
    for replicas in (0, 2):
        settings = {"hidden": hidden, "dtype": dtype, "max_tokens": 20, "num_sms": 1}
        exchange = make_exchange(group, top_k=2, replicas=replicas, **settings)
        exchange._communicator.least_replica_rows = 2
        torch.manual_seed(0)
        experts = ep.Experts(exchange, 9, bias=True)
        trip = Trip(exchange, make_case(exchange, ids=[[[0, 1]] * 20] * group.size))
        leaves = (x := trip.x.detach().requires_grad_()), *experts.parameters()
        outs = [experts(x, trip.ids, trip.weights, static=static) for static in (False, True)]
        found.append([[out, *torch.autograd.grad(out, leaves, trip.x)] for out in outs])
    assert experts.rank_load.tolist() == ([40] * 3 if nodes == "1x3" else [60, 60, 0])
    for expected, balanced in zip(*found, strict=True):
        for wanted, value in zip(expected, balanced, strict=True):
            assert_near_overall(value, wanted.detach().double(), dtype)


@pytest.mark.parametrize(
    ("nodes", "hidden", "dtype"), [("1x3", 520, torch.bfloat16), ("0,0,1", 33, torch.float32)]
)
def test_replicas(run, nodes, hidden, dtype):
    run(3, balanced_steps, nodes, hidden, dtype)


def rebalanced_calls(group, nodes):
    """Two experts of rank 0 get all rows, so one moves, and lasting copies serve rank 2."""
    settings = {"hidden": 33, "max_tokens": 20, "num_sms": 1, "top_k": 2, "replicas": 2}
    exchange = make_exchange(topology.regroup(group, nodes), **settings)
    experts = ep.Experts(exchange, 9, bias=True)
    trip = Trip(exchange, make_case(exchange, ids=[[[0, 1]] * 20] * group.size))
    with torch.no_grad():
        expected = experts(trip.x, trip.ids, trip.weights).double()
    assert experts._placement.load()[:2] == ([60, 60] if group.rank == 0 else [0, 0])
    ep.rebalance(experts)
    for static, trains in itertools.product((False, True), repeat=2):
        with torch.set_grad_enabled(trains):
            out = experts(trip.x, trip.ids, trip.weights, static=static)
        assert_near_overall(out, expected, exchange.dtype)
        assert max(experts.rank_load.tolist()) <= (60 if trains else 40)


@pytest.mark.parametrize("nodes", ["1x3", "0,0,1"])
def test_rebalancing(run, nodes):
    run(3, rebalanced_calls, nodes)


@pytest.fixture(scope="module")
def four_ranks():
    with nodes_pool("1x4", EP_TEST_EMULATE="gfx942") as pool:
        yield pool


@pytest.mark.parametrize(("nodes", "static"), [("1x4", False), ("1x4", True), ("2x2", True)])
def test_routes_that_name_a_masked_rank(four_ranks, nodes, static):
    test_masks.test_routes_from_before_a_rank_left(
        four_ranks, 4, exact=False, nodes=nodes, static=static
    )


@pytest.mark.parametrize(("nodes", "layout"), [("1x4", "expert"), ("2x2", "rank")])
def test_a_dispatch_that_loses_a_rank(four_ranks, nodes, layout):
    check = test_masks.test_a_rank_that_leaves_between_its_counts_and_its_rows
    check(four_ranks, 4, layout=layout, quantize=ep.FP8(), nodes=nodes)


@pytest.mark.parametrize("name", OTHERS)
def test_a_cross_section_of_the_other_tests(run, name):
    run(*OTHERS[name])
