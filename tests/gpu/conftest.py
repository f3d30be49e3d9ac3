import pytest

from cudnn_select.runtime.cuda import cupy


@pytest.fixture
def cp():
    return cupy()
