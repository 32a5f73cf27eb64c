import contextlib

import pytest
from support import emulation, topology
from support.environment import EMULATED, MAX_RANKS, NODES, ON_GPU, STAGING
from support.pool import Pool

from ep.testing.mps import private_mps

# They start many interpreters or ranks, or compile. CI skips them on files that have passed.
SLOW = (
    "cli/test_commands_on_nodes.py",
    "cli/test_scale_command.py",
    "cli/test_self_test*.py",
    "compat/hub_models/test_model*.py",
    "compat/hub_models/test_parallelize_models.py",
    "compat/hub_models/test_quantized_models.py",
    "compat/hub_models/test_rebalanced_models.py",
    "compat/hub_models/test_trainer.py",
    "compat/test_megatron_*.py",
    "compat/test_vllm_engine.py",
    "exchange/test_amd_wavefronts.py",
    "exchange/test_chaos.py",
    "exchange/test_compiled_calls.py",
    "exchange/test_containers.py",
    "exchange/test_endings.py",
    "exchange/test_gpu_direct.py",
    "exchange/test_masks_chaos.py",
    "exchange/test_network_namespaces.py",
    "exchange/test_nvlink_domains.py",
    "exchange/test_properties.py",
    "exchange/test_remote_peers.py",
    "exchange/test_shrinking.py",
    "exchange/test_switch_table.py",
    "exchange/test_topologies.py",
    "gemm/test_triton_*.py",
    "nn/test_checkpoint_contents.py",
    "nn/test_lasting_copies.py",
    "nn/test_layers_compiled.py",
    "nn/test_masked_layers.py",
    "nn/test_rebalance.py",
    "nn/test_rebalance_failures.py",
    "nn/test_replicas.py",
    "parallel/test_rebalanced_training.py",
    "parallel/test_torch_tools.py",
    "parallel/test_training.py",
    "test_early_deaths.py",
    "test_launchers.py",
    "test_native.py",
    "test_*_example*.py",
    "test_rocm_installs.py",
    "test_vendor_rules.py",
)


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: in one of the files that conftest.py lists")
    config.addinivalue_line("markers", "ends_a_rank: the last rank that the test uses dies")
    if NODES:
        topology.ranks_of(NODES)
    if STAGING:
        topology.staging_of(STAGING)
    if EMULATED:
        emulation.require(EMULATED)


def pytest_itemcollected(item):
    if any(item.path.match(f"tests/{pattern}") for pattern in SLOW):
        item.add_marker("slow")


def pytest_collection_modifyitems(items):
    """Ranks die at the very end, the highest first, so that the pool need not start again."""

    def order(item):
        dies = item.get_closest_marker("ends_a_rank") is not None
        return (True, -item.callspec.params["ranks"]) if dies else (False, 0)

    items.sort(key=order)


def pytest_report_header():
    nodes = f", in the nodes {NODES}" if NODES else ""
    return f"ep: ranks run on {'a GPU' if ON_GPU else 'the CPU'}{nodes}"


@pytest.fixture(scope="session", autouse=True)
def shared_gpu():
    with private_mps(ranks=MAX_RANKS if ON_GPU else 0):
        yield


@pytest.fixture(scope="session")
def pool(shared_gpu):
    pool = Pool()
    yield pool
    pool.close()


@pytest.fixture(scope="session")
def mesh_pool(shared_gpu):
    """Four ranks, so that a 2 x 2 mesh is the whole job. Over gloo, a GPU's DTensors can crash."""
    environment = {"EP_TEST_BACKEND": "cpu:gloo,cuda:nccl"} if ON_GPU else {}
    with contextlib.closing(Pool(4, environment=environment)) as pool:
        yield pool
