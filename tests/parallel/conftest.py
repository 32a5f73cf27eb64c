import contextlib

import pytest
from support.environment import ON_GPU
from support.pool import Pool


@pytest.fixture(scope="module")
def pool():
    """Four ranks, so that a 2 x 2 mesh is the whole job."""
    with contextlib.closing(Pool(4, forked=not ON_GPU)) as pool:
        yield pool
