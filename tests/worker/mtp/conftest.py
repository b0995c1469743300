import pytest

from tests.support.predictors import OPTIONS, write_predicting


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    return {family: write_predicting(tmp_path_factory.mktemp(family), family) for family in OPTIONS}
