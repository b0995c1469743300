"""Another image processor would give the model other pixels."""

import json

import pytest

from baton.checkpoint.config import ModelConfig
from baton.core.errors import BatonError
from baton.multimodal.registry import processor_for
from tests.support.multimodal import write_vision_model

pytestmark = pytest.mark.model


def test_another_image_processor_is_refused_by_name(tmp_path):
    path = write_vision_model(tmp_path) / "preprocessor_config.json"
    assert processor_for(ModelConfig.read(tmp_path))
    other = {"image_processor_type": "SiglipImageProcessor"}
    path.write_text(json.dumps(json.loads(path.read_text()) | other))
    with pytest.raises(BatonError, match="image_processor_type"):
        processor_for(ModelConfig.read(tmp_path))
