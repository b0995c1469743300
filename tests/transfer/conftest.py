import pytest

from tests.support.ranks import Rank, RemoteRank


@pytest.fixture(scope="session")
def owner():
    with RemoteRank() as rank:
        yield rank


@pytest.fixture
def writer():
    return Rank()
