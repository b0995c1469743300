import pytest

from tests.support.engine import DEVICES, Engine


@pytest.fixture(scope="session", params=DEVICES)
def engine(request, tiny_model):
    return Engine(tiny_model, device=request.param)
