import pytest

from ep.comm import fabric


def require_provider(name):
    machine = fabric.survey()
    if all(offer.provider != name for offer in machine.offers):
        pytest.skip(f"needs the provider {name}. {machine.libfabric_problem}")
