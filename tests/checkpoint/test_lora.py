"""What the reader of PEFT's files refuses. tests/worker/lora/ runs those that it accepts."""

import json

import numpy as np
import pytest
from safetensors.numpy import save

from baton.checkpoint.lora import adapter_files, parse_adapter
from baton.checkpoint.lora_config import LoraConfig
from baton.core.errors import BatonError

MODULE = "base_model.model.model.layers.0.self_attn.q_proj"
A, B = f"{MODULE}.lora_A.weight", f"{MODULE}.lora_B.weight"


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


def files(tensors=None, **options):
    tensors = {A: ones(2, 8), B: ones(6, 2)} | (tensors or {})
    config = json.dumps({"peft_type": "LORA", "r": 2, "lora_alpha": 3} | options).encode()
    return config, save({name: each for name, each in tensors.items() if each is not None})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type.*IA3"),
        ({"task_type": "SEQ_CLS"}, "task_type.*SEQ_CLS"),
        ({"use_dora": True}, "use_dora is set, and DoRA"),
        ({"modules_to_save": ["norm"]}, "modules_to_save is set"),
        ({"alora_invocation_tokens": [1]}, "aLoRA"),
        ({"lora_bias": True}, "lora_bias is set"),
        ({"trainable_token_indices": [0]}, "trainable_token_indices is set"),
        ({"layer_replication": [[0, 1]]}, "layer_replication is set"),
        ({"kasa_config": {"beta": 1}}, "kasa_config is set"),
        ({"use_something_new": True}, "use_something_new is set"),
        *(
            ({"init_lora_weights": each}, f"'{each}'.*changed base")
            for each in ("pissa_niter_4", "olora", "loftq", "corda", "lora_ga")
        ),
        ({"lora_alpha": float("nan")}, "lora_alpha"),
        ({"alpha_pattern": {"(": 1}}, "alpha_pattern: '\\(' is not a regular expression"),
        ({"rank_pattern": {"a{99999999999}": 1}}, "is not a regular expression"),
        ({"r": 1}, r"q_proj.lora_A.weight has shape \[2, 8\], but .* rank 1"),
        ({"rank_pattern": {"q_proj": 4}}, "gives it rank 4"),
    ],
)
def test_an_option_that_is_not_supported_is_named(options, message):
    with pytest.raises(BatonError, match=message):
        parse_adapter(*files(**options))


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({B: None}, "lora_A.weight has no lora_B"),
        ({A: None, B: None, "x": ones(1)}, "no tensor named lora_A"),
        ({"a\nb": ones(1)}, "cannot name a tensor"),
        ({B: ones(6, 3)}, r"\[2, 8\] and its lora_B \[6, 3\]"),
        ({B: ones(6)}, r"lora_B \[6\]"),
        ({A: ones(2, 8, dtype=np.int8)}, "lora_A.weight has dtype I8"),
        ({f"{MODULE}.lora_magnitude_vector": ones(6)}, "lora_magnitude_vector"),
        ({f"{MODULE}.lora_B.bias": ones(6)}, "lora_B.bias; an adapter cannot have biases"),
        ({f"{MODULE}.lora_A.other.weight": ones(2, 8)}, "are for the same module"),
        ({f"x.base_layer.lora_{each}.weight": ones(2, 2) for each in "AB"}, "target_parameters"),
    ],
)
def test_a_tensor_that_has_no_use_is_named(tensors, message):
    with pytest.raises(BatonError, match=message):
        parse_adapter(*files(tensors))


@pytest.mark.model
@pytest.mark.parametrize("order", [1, -1])
def test_a_module_takes_the_pattern_that_peft_gives_it(order):
    from peft.utils.other import get_pattern_key  # it imports torch

    keys = [
        "layers.1.mlp.up_proj",
        "._proj",
        r"^model\.layers\.11.*",
        "model.layers.11.mlp.up_proj",
    ]
    keys += ["layers.1.mlp", "ayers.2.mlp.up_proj", "model.layers.2.self_attn.q_proj", "down_proj"]
    ranks = {key: rank for rank, key in enumerate(keys[::order], 1)}
    config = LoraConfig(peft_type="LORA", r=99, rank_pattern=ranks)
    for layer in (1, 2, 11, 21):
        for module in ("mlp.up_proj", "mlp.down_proj", "self_attn.q_proj"):
            name = f"model.layers.{layer}.{module}"
            assert config.rank_of(name) == ranks.get(get_pattern_key(ranks, name), 99)


@pytest.mark.parametrize("header", [b"", b"[]", b'{"\xff": 1}', b'{"a": {"dtype": "F32"}}'])
def test_a_damaged_header_is_refused(header):
    with pytest.raises(BatonError, match=r"damaged header|gives a no dtype"):
        parse_adapter(files()[0], len(header).to_bytes(8, "little") + header)


def test_a_file_that_is_cut_anywhere_is_refused():
    config, weights = files()
    assert parse_adapter(config, memoryview(weights)).rank == 2
    for length in range(len(weights)):
        with pytest.raises(BatonError, match="cut short"):
            parse_adapter(config, weights[:length])


def test_too_high_a_rank_names_its_module_and_the_flag():
    with pytest.raises(BatonError, match=r"rank 2 for .*q_proj.weight, and --max-lora-rank is 1"):
        parse_adapter(*files()).check_rank(1)


def test_a_pickle_is_not_read(tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    (tmp_path / "adapter_model.bin").touch()
    with pytest.raises(BatonError, match="no pickle files"):
        adapter_files(tmp_path)
