"""What the first release stored opens with the right values, on other ranks too."""

import json
import shutil
from pathlib import Path

import numpy
import pytest
import torch
from support import job
from support.pool import on_ranks
from support.trips import make_exchange
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from writer import (
    ROUTING_IDS,
    ROUTING_WEIGHTS,
    SHAPE,
    SMALL_SHAPE,
    VALUES,
    advance,
    make_model,
    make_small_model,
    two_groups,
    whole_weights,
)

import ep
from ep.exchange.fp8 import native_dtype
from ep.gemm.planning import machine
from ep.nn.checkpoint import (
    OptimizerState,
    load_safetensors,
    load_state,
    save_safetensors,
    save_state,
)
from ep.testing.models import MODELS
from ep.testing.routing import read_routing

FILES = Path(__file__).with_name("files")
both_ways = pytest.mark.parametrize("parallel", [False, True], ids=["plain", "parallelized"])


@pytest.fixture
def pool(mesh_pool):
    return mesh_pool


def prepared(model, group, parallel):
    if not parallel:
        return model
    mesh = DeviceMesh.from_group(job.subgroups[group.size], group.device.type)
    return ep.parallelize(model, mesh, shard=True)


def assert_weights(model, expected, **tolerance):
    own = model[1].exchange.local_experts
    for name, found in model.named_parameters():
        whole = expected[name].detach()
        if ".experts." in name:
            found, whole = found.to_local() if isinstance(found, DTensor) else found, whole[own]
        found = found.full_tensor() if isinstance(found, DTensor) else found
        torch.testing.assert_close(found.cpu().double(), whole.double(), msg=name, **tolerance)


def after_steps(weights, steps):
    """By torch alone."""
    parameters = torch.nn.ParameterList(value.clone() for value in weights.values())
    advance(parameters, torch.optim.AdamW(parameters, 0.01, betas=(0.8, 0.9)), steps)
    return dict(zip(weights, parameters, strict=True))


@both_ways
@on_ranks(1, 3)
def test_training_resumes(group, parallel, tmp_path):
    exchange = make_exchange(group, **SHAPE)
    if group.rank == 0:
        shutil.copytree(FILES, tmp_path / "files")
    job.barrier()
    for name in ("state", "state-fsdp", "state-copies"):
        model = prepared(make_model(exchange), group, parallel)
        optimizer = torch.optim.AdamW(model.parameters()) if parallel else two_groups(model)
        state = {"model": model, "optimizer": OptimizerState(model, optimizer), "step": 0}
        state["notes"] = {"best": None, "names": []}
        with job.noting(name):
            load_state(state, folder := tmp_path / "files" / name)
            assert {key: state[key] for key in VALUES} == VALUES
            job.barrier()
            save_state(state, folder, process_group=job.subgroups[group.size])
            advance(model, optimizer)
            load_state(state, folder)
            advance(model, optimizer, 2)
            expected = after_steps(whole_weights(model), VALUES["step"] + 2)
            assert_weights(model, expected, rtol=1e-5, atol=1e-6)


@both_ways
@on_ranks(1, 3)
def test_weights(group, parallel):
    model = prepared(make_model(make_exchange(group, **SHAPE)), group, parallel)
    load_safetensors(model, FILES / "safetensors")
    assert_weights(model, whole_weights(model), rtol=0, atol=0)


@both_ways
@pytest.mark.parametrize("weight_format", ["fp8", "int4"])
@on_ranks(2)
def test_quantised_weights(group, weight_format, parallel, tmp_path):
    if weight_format == "fp8" and native_dtype(group.device) is not torch.float8_e4m3fn:
        return  # the values are converted there, which test_fp8_formats.py checks
    exchange = make_exchange(group, **SMALL_SHAPE)
    if group.rank == 0:
        shutil.copytree(FILES / f"safetensors-{weight_format}", tmp_path, dirs_exist_ok=True)
    job.barrier()
    for load in (
        lambda model: load_state({"model": model}, FILES / f"state-{weight_format}"),
        lambda model: load_safetensors(model, FILES / f"safetensors-{weight_format}"),
        lambda model: load_safetensors(model, tmp_path),
    ):
        model = prepared(make_small_model(exchange, weight_format), group, parallel)
        load(model)
        assert_weights(model, whole_weights(model), rtol=0, atol=0)
        save_safetensors(model, tmp_path)


def test_plans(monkeypatch):
    (part,) = json.loads((FILES / "plans.json").read_text())["machines"]
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "gemm")
    from toy_engines import Toy, install, isolated, simple_gemm

    monkeypatch.setattr(machine, "identity", lambda device: part["machine"])
    monkeypatch.setattr(machine, "local_identities", lambda like: [part["machine"]])
    with isolated():
        install(Toy("toy", {1: 1.0, 2: 1.0}))
        assert ep.gemm.load_plans(FILES / "plans.json") == 1
        plan = ep.gemm.plans.choose(simple_gemm([1034]))
    assert (plan.name, plan.traits.stages) == ("toy", 2)


def test_routing():
    ids, weights = ROUTING_IDS.reshape(1, 6, 8), ROUTING_WEIGHTS.reshape(1, 6, 8)
    routing = read_routing(FILES / "routing.npz", MODELS["granite-1b"])
    assert numpy.array_equal(routing.ids, ids)
    assert numpy.array_equal(routing.weights, weights * (ids >= 0))
    routing = read_routing(FILES / "routing.npy", MODELS["granite-1b"])
    assert numpy.array_equal(routing.ids, ids[:, :3])
    assert numpy.array_equal(routing.weights, (ids[:, :3] >= 0) / 8)
