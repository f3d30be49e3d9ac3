import pytest


@pytest.fixture
def cp():
    import cupy

    return cupy
