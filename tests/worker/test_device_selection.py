"""What `--dtype auto` takes on a GPU. Choosing it needs no GPU."""

import pytest
import torch

from baton.checkpoint.config import ModelConfig
from baton.core.settings import Device, DType, LoadFormat, ModelImpl
from baton.models.loader import load_model
from baton.worker.device_selection import choose_dtype
from tests.support.variants import write_variant

pytestmark = pytest.mark.model

IN_FLOAT16 = '{"dtype": "float16"}'


@pytest.mark.parametrize("model_impl", [ModelImpl.AUTO, ModelImpl.TRANSFORMERS])
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        *((name, DType.FLOAT16) for name in ("llama", "glm", "gpt2")),
        *((name, DType.BFLOAT16) for name in ("gemma2", "gemma3-vision", "gemma4-moe", "gpt-oss")),
    ],
)
def test_float16_is_kept_unless_the_model_overflows_it(tmp_path, name, expected, model_impl):
    config = ModelConfig.read(write_variant(tmp_path, name), IN_FLOAT16, model_impl=model_impl)
    assert choose_dtype(DType.AUTO, Device.CUDA, config) is expected
    assert choose_dtype(DType.FLOAT16, Device.CUDA, config) is DType.FLOAT16


@pytest.mark.parametrize(
    ("name", "dtype", "warns"),
    [
        ("gemma3", torch.float16, True),
        ("gemma3", torch.bfloat16, False),
        ("llama", torch.float16, False),
    ],
)
def test_asking_for_float16_where_it_overflows_gives_a_warning(
    tmp_path, caplog, name, dtype, warns
):
    config = ModelConfig.read(write_variant(tmp_path, name))
    load_model(config, LoadFormat.DUMMY, 16, dtype, torch.device("cpu"))
    assert ("overflow float16" in caplog.text) == warns
