import pytest

from tests.support.draft_models import METHODS, write_target


@pytest.fixture(scope="session")
def target(tmp_path_factory):
    return write_target(tmp_path_factory.mktemp("target"))


@pytest.fixture(scope="session")
def drafts(tmp_path_factory, target):
    """The folder of each method's draft model."""
    return {
        method: write(tmp_path_factory.mktemp(method), target)
        for method, (write, _) in METHODS.items()
    }
