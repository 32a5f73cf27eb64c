import contextlib

import pytest
from small_models import pool_of


@pytest.fixture(scope="session")
def pool(shared_gpu):
    """transformers spreads a model over all the ranks that there are, so these tests have two."""
    with contextlib.closing(pool_of(2)) as pool:
        yield pool
