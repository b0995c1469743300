import pytest

from tests.support.multimodal import VisionReference, write_vision_model


@pytest.fixture(scope="session")
def vision_model(tmp_path_factory):
    return write_vision_model(tmp_path_factory.mktemp("vision"))


@pytest.fixture(scope="session")
def reference(vision_model):
    return VisionReference(vision_model)
