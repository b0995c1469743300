"""Each key of config.json means what it means to transformers, or is refused by name."""

import dataclasses
import json
import shutil

import pytest
from transformers import AutoConfig

from baton.checkpoint.config import ModelConfig
from baton.core.errors import BatonError
from baton.models import deepseek_v3, ernie, llama, mistral, qwen2, qwen3, qwen3_moe
from baton.models.idefics3 import Idefics3Config
from baton.models.registry import FAMILIES
from baton.models.siglip import SiglipConfig
from tests.support.checkpoints import YARN, write_random
from tests.support.engine import Engine, request
from tests.support.reference import Reference, random_prompts
from tests.support.variants import VARIANTS

pytestmark = pytest.mark.model

CONFIGS = {
    "llama": llama.LlamaConfig,
    "mistral": mistral.MistralConfig,
    "qwen2": qwen2.Qwen2Config,
    "qwen3": qwen3.Qwen3Config,
    "qwen3_moe": qwen3_moe.Qwen3MoeConfig,
    "ernie4_5": ernie.ErnieConfig,
    "ernie4_5_moe": ernie.ErnieMoeConfig,
    "deepseek_v3": deepseek_v3.DeepseekV3Config,
    "idefics3": Idefics3Config,
    "idefics3_vision": SiglipConfig,
}
FOR_TRAINING = {"initializer_range", "attention_dropout", "router_aux_loss_coef", "pretraining_tp"}
FOR_OTHER_HEADS = {"id2label", "label2id", "problem_type", "chunk_size_feed_forward"}
FOR_PYTHON_CALLERS = {"use_cache", "return_dict", "output_hidden_states", "output_router_logits"}
READ_BY_THE_CHECKPOINT = {"architectures", "dtype", "eos_token_id", "image_token_id"}
NO_EFFECT = {"transformers_version", "bos_token_id", "pad_token_id", "max_window_layers"}
HARMLESS = FOR_TRAINING | FOR_OTHER_HEADS | FOR_PYTHON_CALLERS | READ_BY_THE_CHECKPOINT | NO_EFFECT
ABSENT = object()
[PROMPT] = random_prompts([100])


@pytest.mark.parametrize("family", CONFIGS)
def test_every_key_that_transformers_declares_is_read_or_harmless(family):
    theirs, ours = AutoConfig.for_model(family), CONFIGS[family]
    declared = {field.name for field in dataclasses.fields(theirs)}
    declared |= {*theirs.attribute_map, *theirs.attribute_map.values()}
    read = {name for name, _ in getattr(ours, "key_aliases", ())}
    for name, field in ours.model_fields.items():
        read |= {name, *getattr(field.validation_alias, "choices", [field.validation_alias])}
    if family.startswith("idefics3"):  # the language model's config has it
        read.add("is_encoder_decoder")
    assert not declared - read - HARMLESS


@pytest.mark.parametrize("family", [name for name in CONFIGS if not name.startswith("idefics3")])
def test_an_absent_key_has_the_default_of_transformers(family):
    theirs = AutoConfig.for_model(family)
    ours = CONFIGS[family].model_validate({"vocab_size": theirs.vocab_size})
    derived = {"model_type", "rope_parameters", "rope_scaling", "layer_types", "per_layer_config"}
    derived |= {"head_dim", "num_key_value_heads", "num_nextn_predict_layers"}
    derived |= {"mlp_only_layers", "moe_layer_end_index"}  # it resolves None and -1 at once
    for name, value in ours:
        if name not in derived and hasattr(theirs, name):
            assert value == getattr(theirs, name), name
    assert ours.rope_theta == theirs.rope_parameters["rope_theta"]
    assert ours.rotary_dim == getattr(
        theirs, "head_dim", ours.hidden_size // ours.attention_spec.heads
    )
    assert (
        ours.attention_spec.is_latent or ours.attention_spec.kv_heads == theirs.num_key_value_heads
    )


@pytest.mark.parametrize("architecture", [name for name in FAMILIES if "CausalLM" in name])
def test_an_absent_length_limit_is_the_default_of_transformers(tmp_path, architecture):
    theirs = AutoConfig.for_model(FAMILIES[architecture].config_type.model_types[0])
    stored = {"architectures": [architecture], "vocab_size": 99}
    (tmp_path / "config.json").write_text(json.dumps(stored))
    assert ModelConfig.read(tmp_path).max_positions == theirs.max_position_embeddings


@pytest.fixture(scope="module")
def edited(tmp_path_factory):
    """Returns a tiny checkpoint of a variant, with changes to its config.json."""
    sources = {}

    def edit(variant, changes):
        if variant not in sources:
            family, options = VARIANTS[variant]
            sources[variant] = write_random(tmp_path_factory.mktemp("source"), family, **options)
        folder = shutil.copytree(sources[variant], tmp_path_factory.mktemp("edited") / "model")
        config = json.loads((folder / "config.json").read_text()) | changes
        kept = {key: value for key, value in config.items() if value is not ABSENT}
        (folder / "config.json").write_text(json.dumps(kept))
        return folder

    return edit


def assert_same(engine, folder):
    [answer] = engine.run(request(PROMPT, 3))
    truth = Reference(folder).logprobs(PROMPT, answer.ids)[range(3), answer.ids].tolist()
    assert [token.logprobs.chosen for token in answer.tokens] == pytest.approx(truth, abs=2e-4)


LINEAR = {"rope_type": "linear", "factor": 4.0}
THETA = {"rope_type": "default", "rope_theta": 500.0}
OPEN_YARN = {"rope_type": "yarn", "factor": 8.0}


@pytest.mark.parametrize(
    ("variant", "changes"),
    [
        ("qwen3", {"rope_parameters": OPEN_YARN, "max_position_embeddings": ABSENT}),
        ("qwen3", {"rope_parameters": YARN, "original_max_position_embeddings": 1024}),
        ("qwen3", {"rope_parameters": THETA, "rope_scaling": LINEAR}),
        ("qwen3", {"rope_parameters": LINEAR, "rope_scaling": {}}),
        ("qwen3", {"rope_parameters": None, "rope_theta": 500.0, "partial_rotary_factor": None}),
        ("qwen3", {"mlp_bias": True, "sliding_window": 8}),
        ("qwen2-tied", {"attention_bias": True}),
        ("mistral-yarn", {"attention_bias": True, "mlp_bias": True}),
        ("mistral-yarn", {"sliding_window": 8, "layer_types": ["full_attention"] * 3}),
        ("ernie-moe", {"moe_k": ABSENT, "num_experts_per_tok": 3, "num_key_value_heads": 2}),
        ("ernie", {"num_key_value_heads": ABSENT}),
        ("deepseek", {"n_routed_experts": ABSENT, "num_local_experts": 12, "mlp_bias": True}),
    ],
    ids=lambda value: value if isinstance(value, str) else "+".join(value),
)
def test_a_stored_key_is_read_as_in_transformers(edited, variant, changes):
    folder = edited(variant, changes)
    assert_same(Engine(folder), folder)


OLD_SPELLING = {"rope_parameters": ABSENT, "rope_theta": 500.0, "rope_scaling": LINEAR}


@pytest.mark.parametrize(
    ("stored", "overrides", "meant"),
    [
        ({"rope_parameters": LINEAR | {"rope_theta": 9.0}}, {"rope_theta": 500.0}, LINEAR),
        ({"rope_parameters": THETA}, {"rope_scaling": YARN}, YARN),
        ({"rope_parameters": THETA}, {"rope_parameters": YARN}, YARN),
        ({"rope_parameters": THETA | LINEAR}, {"rope_scaling": None}, {}),
        (OLD_SPELLING, {"rope_parameters": YARN}, YARN),
        (OLD_SPELLING | {"rope_theta": 9.0}, {"rope_theta": 500.0}, LINEAR),
    ],
)
def test_an_override_of_rope_holds_whichever_spelling_is_stored(edited, stored, overrides, meant):
    engine = Engine(edited("qwen3", stored), overrides)
    assert_same(engine, edited("qwen3", {"rope_parameters": THETA | meant}))


def test_an_override_of_a_sub_config_keeps_its_other_keys(tmp_path):
    text = {"model_type": "llama", "vocab_size": 99, "hidden_size": 64, "rms_norm_eps": 1e-3}
    stored = {"architectures": ["Idefics3ForConditionalGeneration"], "model_type": "idefics3"}
    (tmp_path / "config.json").write_text(json.dumps(stored | {"text_config": text}))
    changes = {"text_config": {"rms_norm_eps": 0.5}}
    ours = json.loads(ModelConfig.read(tmp_path, json.dumps(changes)).text)["text_config"]
    theirs = AutoConfig.from_pretrained(tmp_path, **changes).text_config
    assert ours == {key: getattr(theirs, key) for key in text}
    with pytest.raises(BatonError, match="reads rope_theta from text_config"):
        ModelConfig.read(tmp_path, '{"rope_theta": 5}')


@pytest.mark.parametrize(
    ("variant", "changes", "words"),
    [
        ("llama", {"is_causal": False}, "is_causal"),
        ("llama", {"model_type": "granite"}, "model_type is granite"),
        ("llama", {"sliding_window": 8}, "sliding_window is 8"),
        ("llama", {"attention_chunk_size": 8}, "attention_chunk_size is 8"),
        ("llama", {"per_layer_config": {"1": {"rms_norm_eps": 1.0}}}, "per_layer_config"),
        ("llama", {"kv_sharing_modes": ["own", "own", "reuse"]}, "kv_sharing_modes"),
        ("qwen3", {"layer_types": ["linear_attention"] * 3}, "layer_types"),
        ("qwen3", {"layer_types": ["sliding_attention"] * 3}, "layer_types has sliding"),
        ("qwen3", {"rope_parameters": {"full_attention": YARN}}, "rope_parameters.full_attention"),
        ("mistral-yarn", {"sliding_window": 8, "layer_types": ["sliding_attention"] * 3}, "is 8"),
        ("ernie-moe", {"num_experts_per_tok": 3}, "moe_k is 2 and num_experts_per_tok is 3"),
    ],
)
def test_a_key_that_is_not_honoured_is_refused_by_name(edited, variant, changes, words):
    with pytest.raises(BatonError, match=words):
        Engine(edited(variant, changes))
