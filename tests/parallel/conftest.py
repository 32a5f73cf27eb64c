import pytest


@pytest.fixture
def pool(mesh_pool):
    return mesh_pool
