"""The published configs and chat templates of the families with towers."""

import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from baton.checkpoint.config import ModelConfig
from baton.core.weight_updates import TensorSpec
from baton.models.loader import build_on_meta
from baton.models.weight_matcher import WeightMatcher
from router.api.openai.schemas.generation import ChatBody
from tests.families.test_published import WEATHER, published_config
from tests.support.checkpoints import QWEN3_VL_8B, write_qwen3_vl_files, write_shape
from tests.support.config_keys import HARMLESS, keys_read_by
from tests.support.multimodal import messages, noise
from tests.support.published_templates import published_template
from tests.support.streams import Frontend
from tests.support.towers import TOWERS, TowerReference, write_tower

pytestmark = [pytest.mark.model, pytest.mark.hybrids]


def build(folder):
    return build_on_meta(ModelConfig.read(folder), 16, torch.device("cpu"))


@pytest.mark.parametrize(
    "name",
    [
        *("Qwen3-VL-2B-Instruct", "Qwen3-VL-8B-Instruct", "Qwen3-VL-235B-A22B-Instruct"),
        *("Qwen3.5-27B", "Qwen3.5-35B-A3B"),
    ],
)
def test_a_published_config_gives_transformers_tensors(tmp_path, name):
    (tmp_path / "config.json").write_text(json.dumps(published_config(f"Qwen--{name}")))
    ours = build(write_qwen3_vl_files(tmp_path))
    with torch.device("meta"):
        theirs = AutoModelForImageTextToText.from_config(AutoConfig.from_pretrained(tmp_path))
    specs = [TensorSpec(key, tuple(t.shape), "float32") for key, t in theirs.state_dict().items()]
    assert any(name.startswith("visual.") for name in WeightMatcher(ours).match(specs))


@pytest.mark.parametrize("name", TOWERS)
def test_every_key_of_a_towers_config_is_read_with_transformers_default(tmp_path, name):
    keys = build(write_tower(tmp_path, name)).tower_config_type
    ours = keys.model_fields["vision_config"].annotation()
    theirs = type(AutoConfig.from_pretrained(tmp_path).vision_config)().to_dict()
    declared = {key for key in theirs if key != "model_type" and not key.startswith("_")}
    assert declared - keys_read_by(type(ours)) - HARMLESS <= {
        "is_encoder_decoder",
        "output_attentions",
        "vision_use_head",
    }
    for key, value in ours.model_dump(mode="json").items():
        assert value == theirs.get(key, value), key


def test_the_shape_for_benchmarks_has_the_published_size(tmp_path):
    model = build(write_shape(tmp_path, **QWEN3_VL_8B))
    assert round(sum(weight.numel() for weight in model.parameters()) / 1e9, 2) == 8.77
    chat = ChatBody.parse(json.dumps({"messages": messages(noise(0, 1024, 1024), "?")}).encode())
    [item] = Frontend(tmp_path).prepare(chat).requests[0].media
    assert item.tiles[0].num_tokens == 1024


@pytest.mark.parametrize(
    ("name", "template"),
    [
        ("qwen3-vl", "qwen3_vl"),
        ("qwen3-vl", "qwen3_5_think"),
        ("qwen2.5-vl", "qwen2_5_vl"),
        ("gemma3-vision", "gemma3"),
    ],
)
def test_a_published_template(tmp_path, name, template):
    """It gives transformers' prompt with images, and the same text with the tower as without."""
    (write_tower(tmp_path, name) / "chat_template.jinja").write_text(
        published_template(f"trl:{template}")
    )
    images, frontend = [noise(1), noise(2, 90, 30)], Frontend(tmp_path)
    chat = [{"role": "system", "content": "Be brief."}, *messages("What is this?", images[0])]
    chat += [{"role": "assistant", "content": "Noise."}, *messages(images[1], "And this?")]
    [ours] = frontend.prepare(ChatBody.parse(json.dumps({"messages": chat}).encode())).requests
    processor = TowerReference(tmp_path).processor
    plain = json.loads(json.dumps(chat).replace('"type": "image_url"', '"type": "image"'))
    text = processor.tokenizer.apply_chat_template(
        plain, add_generation_prompt=True, tokenize=False
    )
    assert list(ours.token_ids) == processor(text=text, images=images)["input_ids"][0]

    call = {"id": "a", "type": "function", "function": {"name": "get_weather", "arguments": "{}"}}
    chat = [chat[0], {"role": "user", "content": "Rain?"}]
    chat += [{"role": "assistant", "content": None, "tool_calls": [call]}]
    chat += [{"role": "tool", "tool_call_id": "a", "content": "No."}]
    body = ChatBody.parse(json.dumps({"messages": chat, "tools": [WEATHER]}).encode())
    [with_tower] = frontend.prepare(body).requests
    (tmp_path / "preprocessor_config.json").unlink()
    [without] = Frontend(tmp_path).prepare(body).requests
    decode = processor.tokenizer.decode
    assert decode(list(with_tower.token_ids)) == decode(list(without.token_ids))
