import contextlib

import pytest
from support.environment import ON_GPU
from support.pool import Pool


@pytest.fixture(scope="session")
def pool(shared_gpu):
    """Four ranks, so that a 2 x 2 mesh is the whole job."""
    environment = {"EP_TEST_BACKEND": "cpu:gloo,cuda:nccl"} if ON_GPU else {}
    with contextlib.closing(Pool(4, environment=environment, forked=not ON_GPU)) as pool:
        yield pool
