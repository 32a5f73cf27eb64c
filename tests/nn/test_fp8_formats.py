"""FP8 follows the device, and weights that were saved in the other e4m3 format still load."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from small_layers import HIDDEN, INTERMEDIATE, make_small, stored_bytes
from support import job
from support.environment import cpu_only
from support.layers import assert_near, feed_forward, make_weights
from support.pool import on_ranks
from support.trips import Trip, assert_same, make_case, make_exchange

import ep
from ep.exchange import fp8
from ep.gemm.quantized import Fp8Weights
from ep.nn.checkpoint import load_safetensors
from ep.nn.formats import choose_quantization

OCP, FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz
NAMES = ("gate_up_proj", "down_proj")


@contextlib.contextmanager
def pretending(architecture):
    """Enough for weights and refusals. Rows are cast by the kernels, in test_amd_wavefronts.py."""
    fp8.native_dtype.cache_clear()
    try:
        with mock.patch.object(fp8, "amd_architecture", return_value=architecture):
            yield
    finally:
        fp8.native_dtype.cache_clear()


def every_code(dtype, below=None):
    """One block. With `below`, NaN and the codes of larger values give way to zeros."""
    codes = torch.arange(256).to(torch.uint8).view(2, 128)
    if below is not None:
        codes = codes * (codes.view(dtype).float().abs() < below)
    return Fp8Weights(codes.view(dtype), torch.tensor([[0.3]]))


def quantized(exchange, dtype):
    """A checkpoint with whole tensors, and the weights that it stands for."""
    plain = make_weights(exchange.num_experts, HIDDEN, INTERMEDIATE, exchange.dtype)
    state, weights = {}, {}
    for name in NAMES:
        blocks = Fp8Weights.quantize(plain[name], dtype)
        state |= {f"{name}_fp8": blocks.values, f"{name}_scale": blocks.scales}
        weights[name] = blocks.dequantize(torch.float32)
    return state, weights


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("gfx90a:sramecc+:xnack-", None), ("gfx942:sramecc+:xnack-", FNUZ), ("gfx950", OCP)],
)
def test_the_format_of_each_gpu(monkeypatch, name, dtype):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    properties = SimpleNamespace(gcnArchName=name)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    assert fp8.native_dtype.__wrapped__(torch.device("cuda", 0)) is dtype
    assert fp8.native_dtype.__wrapped__(torch.device("cpu")) is OCP


@on_ranks(2)
def test_gfx90a_refuses_fp8_and_serves_the_rest(group):
    with pretending("gfx90a"):
        exchange = make_exchange(group, hidden=HIDDEN)
        trip = Trip(exchange, make_case(exchange))
        route = trip.dispatch().route
        for call in (
            lambda: trip.dispatch(quantize="fp8"),
            lambda: trip.dispatch(x=trip.x.to(OCP), scales=torch.ones(9, 2, device=group.device)),
            lambda: exchange.redispatch(trip.x, route, quantize="fp8"),
            lambda: ep.Experts(exchange, 8, quantize="fp8")(trip.x, trip.ids, trip.weights),
        ):
            with pytest.raises(ep.InputError, match="is a gfx90a, which has no FP8"):
                call()
        for call in (
            lambda: make_small(exchange, "fp8"),
            lambda: ep.Experts(exchange, INTERMEDIATE).quantize_weights("fp8"),
        ):
            with pytest.raises(ep.InputError, match="which gfx90a lacks; it must be 'int4'"):
                call()
        assert make_small(exchange, "int4").weight_format == "int4"
        trip.run()


def format_on(capability, weight_format):
    """What a layer on that NVIDIA GPU chooses, as it is made or quantised."""
    properties = SimpleNamespace(major=capability[0], minor=capability[1])
    group = SimpleNamespace(device=torch.device("cuda", 0))
    exchange = SimpleNamespace(group=group, hidden=HIDDEN, dtype=torch.bfloat16)
    with (
        mock.patch.object(torch.version, "hip", None),
        mock.patch.object(torch.cuda, "get_device_properties", lambda device: properties),
        pretending(None),
    ):
        assert fp8.native_dtype(group.device) is OCP  # rows are cast without tensor cores
        return choose_quantization(exchange, INTERMEDIATE, weight_format, 128, "group")


@pytest.mark.parametrize("capability", [(7, 5), (8, 0), (8, 6)], ids=str)
def test_nvidia_gpus_before_ada_refuse_fp8_weights(capability):
    with pytest.raises(ep.InputError, match="which sm_{}{} lacks".format(*capability)):
        format_on(capability, "fp8")
    assert format_on((8, 9), "fp8").values_dtype is OCP


@on_ranks(1)
def test_a_layer_refuses_fp8_rows_as_it_is_made(group):
    with pretending("gfx90a"), pytest.raises(ep.InputError, match="gfx90a, which has no FP8"):
        ep.Experts(make_exchange(group), 8, quantize="fp8")


@on_ranks(1)
def test_weights_with_nan_are_refused(group):
    """The wgmma engine would take it for 480."""
    exchange = make_exchange(group, num_experts=4, hidden=HIDDEN)
    state, _ = quantized(exchange, OCP)
    state["down_proj_fp8"].view(torch.uint8)[3, 5, 7] = 0xFF
    with pytest.raises(RuntimeError, match="down_proj_fp8 holds NaN"):
        make_small(exchange, "fp8").load_state_dict(state)


def test_every_ocp_code_keeps_its_value_in_fnuz_and_back():
    given = every_code(OCP)
    there = given.converted(FNUZ)
    assert there.values.dtype is FNUZ
    for weights in (there, there.converted(OCP)):
        assert_same(weights.dequantize(torch.float32), given.dequantize(torch.float32) + 0.0)


def test_only_a_block_with_240_has_its_smallest_values_rounded():
    full = every_code(FNUZ, below=241)
    values, found = full.values.float(), full.converted(OCP)
    assert found.values.dtype is OCP and torch.equal(found.scales, full.scales)
    errors = (found.values.float() - values).abs()
    assert not errors[values.abs() >= 1 / 64].any() and errors.max() == 2**-10
    rest = every_code(FNUZ, below=240)
    assert_same(rest.converted(OCP).dequantize(torch.float32), rest.dequantize(torch.float32))


@cpu_only
@pytest.mark.parametrize(
    ("architecture", "own", "other"), [("gfx942", FNUZ, OCP), ("gfx950", OCP, FNUZ)], ids=str
)
@on_ranks(3)
def test_a_checkpoint_in_the_other_format(group, architecture, own, other, tmp_path):
    job.cleanup.enter_context(pretending(architecture))
    exchange = make_exchange(group, num_experts=4, hidden=HIDDEN, placement=[2, 0, 0, 2])
    whole, weights = quantized(exchange, other)
    numbered = {f"{e}.{key}": value[e].clone() for key, value in whole.items() for e in range(4)}
    case, path = make_case(exchange), tmp_path / f"{group.rank}.safetensors"
    inputs = [parts[group.rank] for parts in (case.x, case.ids, case.weights)]
    results = []
    for state in (whole, numbered):
        safetensors.torch.save_file(state, path)
        before = {key: value.clone() for key, value in state.items()}
        layers = [make_small(exchange, "fp8", device=device) for device in (None, None, "meta")]
        load_safetensors(layers[0], path)
        layers[1].load_state_dict(state)
        layers[2].load_state_dict(state, assign=True)
        for key, value in before.items():
            assert_same(state[key], value, f"the caller's {key}")
        results += map(stored_bytes, layers)
    assert all(result == results[0] for result in results)

    layer = layers[0]
    for name in NAMES:
        found = Fp8Weights(getattr(layer, f"{name}_fp8"), getattr(layer, f"{name}_scale"))
        assert found.values.dtype is own
        error = (found.dequantize(torch.float32) - weights[name][exchange.local_experts]).abs()
        assert (error <= (0 if own is FNUZ else 1.01 * 2**-10 * whole[f"{name}_scale"].max())).all()
    assert_near(layer(*inputs), feed_forward(weights, *inputs), exchange.dtype)


@on_ranks(1)
def test_values_that_a_loader_has_cast_beyond_240_are_refused(group, tmp_path):
    exchange = make_exchange(group, num_experts=4, hidden=HIDDEN)
    options = {"checkpoint_id": tmp_path, "process_group": job.subgroups[1]}
    with pretending("gfx950"):
        dcp.save({"model": make_small(exchange, "fp8")}, **options)
    with pretending("gfx942"), pytest.raises(RuntimeError, match="holds NaN, as after a cast"):
        dcp.load({"model": make_small(exchange, "fp8")}, **options)
