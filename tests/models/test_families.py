import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from baton.checkpoint.config import ModelConfig
from baton.core.errors import BatonError
from baton.core.settings import LoadFormat, ModelImpl
from baton.models.idefics3 import Idefics3Text
from baton.models.loader import load_model
from baton.models.registry import FAMILIES
from tests.support.checkpoints import YARN, write_random
from tests.support.engine import Engine, request
from tests.support.reference import Reference, random_prompts
from tests.support.variants import (
    DEEPSEEK,
    SHORT_ROPE,
    VARIANTS,
    VARIANTS_AND_DEVICES,
    wrapped,
    write_variant,
)

pytestmark = pytest.mark.model


def generate(engine, prompts):
    return [answer.tokens for answer in engine.run(*map(request, prompts))]


@pytest.mark.parametrize(("variant", "device"), VARIANTS_AND_DEVICES)
def test_each_family_equals_transformers(tmp_path, variant, device):
    """`make test-families` has the other checks of this table."""
    folder, prompts = write_variant(tmp_path, variant), random_prompts([1, 8, 9, 70])
    assert (folder / "model.safetensors.index.json").exists() == ("sharded" in variant)
    answers = Engine(folder, device=device).run(*(request(p, 5, top_logprobs=3) for p in prompts))
    reference = Reference(folder)
    for prompt, answer in zip(prompts, answers, strict=True):
        reference.assert_scores(prompt, answer.tokens)


def test_the_table_leaves_out_no_family_of_text_models():
    names = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    tested = {
        names[1][options["wrapper"]["model_type"]] if "wrapper" in options else names[0][family]
        for family, options in VARIANTS.values()
    }
    assert {FAMILIES[name] for name in tested} == {*FAMILIES.values()} - {Idefics3Text}


def test_rope_reads_the_same_in_the_older_spelling(tmp_path):
    folder, prompts = write_random(tmp_path, rope_parameters=SHORT_ROPE), random_prompts([100])
    newer = generate(Engine(folder), prompts)
    config = json.loads((folder / "config.json").read_text())
    config["rope_scaling"] = config.pop("rope_parameters")
    config["rope_theta"] = config["rope_scaling"].pop("rope_theta")
    (folder / "config.json").write_text(json.dumps(config))
    assert generate(Engine(folder), prompts) == newer
    assert generate(Engine(folder, {"rope_scaling": None}), prompts) != newer


def test_dummy_weights_are_the_same_on_every_node(tiny_model):
    first, second = (Engine(tiny_model, load_format=LoadFormat.DUMMY) for _ in range(2))
    assert generate(first, [[1, 2]]) == generate(second, [[1, 2]])
    assert generate(first, [[1, 2]]) != generate(Engine(tiny_model), [[1, 2]])


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ({"architectures": ["NovelForCausalLM"]}, "has no class of that name"),
        ({"rope_scaling": {"type": "dynamic"}}, "rope_scaling.type.*dynamic"),
        ({"rope_scaling": {"type": "yarn"}}, "yarn scaling needs a factor"),
        ({"sliding_window": 255}, "sliding_window is 255"),
        (DEEPSEEK | {"scoring_func": "softmax"}, "scoring_func.*softmax"),
        (DEEPSEEK | {"kv_lora_rank": 1024}, "kv_lora_rank is 1024"),
        (DEEPSEEK | {"n_group": 5}, "n_group is 5"),
        (DEEPSEEK | {"num_experts_per_tok": 7}, "cannot take 7 of 6 experts"),
        (
            {"architectures": ["Ernie4_5_MoeForCausalLM"], "use_bias": True},
            "use_bias",
        ),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"hidden_act": "gelu"}, "hidden_act.*gelu"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantization_config.*hqq"),
        ({"num_key_value_heads": 3}, "4 attention heads cannot share 3"),
        ({"intermediate_size": 8}, r"has shape \[64, 96\], but config.json implies \[64, 8\]"),
        ({"num_hidden_layers": 4}, "lacks 9 weights, such as layers.3"),
        ({"num_hidden_layers": 2}, "holds model.layers.2"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(tiny_model, overrides, words):
    with pytest.raises(BatonError, match=words):
        Engine(tiny_model, overrides)


def test_a_cut_off_or_absent_weights_file_is_named(tmp_path):
    path = write_random(tmp_path) / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(BatonError, match=r"cannot read .*model\.safetensors"):
        Engine(tmp_path)
    path.unlink()
    with pytest.raises(BatonError, match="only safetensors"):
        Engine(tmp_path)


def test_a_tied_head_may_be_stored_as_well(tmp_path):
    path = write_random(tmp_path, tie_word_embeddings=True) / "model.safetensors"
    before = generate(Engine(tmp_path), [[1]])
    weights = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(weights | {"lm_head.weight": weights["model.embed_tokens.weight"].clone()}, path)
    assert generate(Engine(tmp_path), [[1]]) == before


@pytest.mark.parametrize(
    ("variant", "further", "correction"),
    [
        ("deepseek", "layers.3.eh_proj", "layers.1.mlp.gate"),
        ("ernie-moe", "mtp_linear_proj.0", "layers.1.mlp.moe_statics"),
    ],
)
def test_an_mtp_layer_is_skipped_and_routing_stays_in_float32(
    tmp_path, variant, further, correction
):
    family, options = VARIANTS[variant]
    path = write_random(tmp_path, family, **options) / "model.safetensors"
    weights = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(weights | {f"model.{further}.weight": torch.zeros(2)}, path)
    model = load_model(
        ModelConfig.read(tmp_path), LoadFormat.AUTO, 8, torch.bfloat16, torch.device("cpu")
    )
    for name in (f"{correction}.e_score_correction_bias", "layers.1.mlp.gate.weight"):
        assert torch.equal(model.get_parameter(name), weights[f"model.{name}"])
    assert model.layers[1].mlp.experts.down_proj.dtype is torch.bfloat16


def test_a_wrapper_around_another_language_model_is_left_to_transformers(tmp_path):
    rope = YARN | {"llama_4_scaling_beta": 0.5}  # queries grow from position 64 on
    options = {"head_dim": 16, "rope_parameters": rope, **wrapped("mistral3")}
    folder = write_random(tmp_path, "ministral3", **options)
    with pytest.raises(BatonError, match="no family for the ministral3 inside Mistral3For"):
        Engine(folder, model_impl=ModelImpl.BATON)
    [answer] = Engine(folder).run(request(prompt := random_prompts([90])[0], 3))
    Reference(folder).assert_scores(prompt, answer.tokens)
