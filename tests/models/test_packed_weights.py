"""Packed weights, as far as they can be tested without the libraries of tests/weights/."""

import json
import logging

import pytest
import torch
from safetensors.torch import load_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from baton.checkpoint.config import ModelConfig
from baton.checkpoint.weights import INDEX_FILE
from baton.core.errors import BatonError
from baton.core.settings import DType, EngineSettings, LoadFormat
from baton.kernels.packed_linear import dequantize
from baton.models.loader import build_on_meta, load_model, weight_size_bytes
from baton.models.weight_names import check_index
from baton_cli.planner.entrypoints.costs import count_costs
from tests.support.checkpoints import GPT_OSS_20B, write_shape
from tests.support.engine import DEVICES, Engine, assert_same, request
from tests.support.groups import on_each_rank
from tests.support.quantizers import write_copy
from tests.support.reference import Reference, random_prompts
from tests.support.variants import write_variant

pytestmark = pytest.mark.model

CPU = torch.device("cpu")
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
MXFP4 = {"quant_method": "mxfp4"}


def config_with(folder, quantization_config):
    return ModelConfig.read(folder, json.dumps({"quantization_config": quantization_config}))


@pytest.mark.parametrize("device", DEVICES)
def test_gpt_oss_in_mxfp4_equals_transformers(tmp_path, device, caplog):
    source = write_variant(tmp_path / "model", "gpt-oss", intermediate_size=96)
    stored = load_file(source / "model.safetensors")
    meant = dict(stored)
    for name in [name for name in stored if name.endswith("_proj")]:
        experts, inputs, outputs = stored.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16)).byte()
        scales = torch.randint(120, 124, blocks.shape[:3]).byte()
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        meant[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    folder, [prompt] = write_copy(source, "mxfp4", stored, MXFP4), random_prompts([30])
    caplog.set_level(logging.INFO, "baton")

    def generate(group):
        return Engine(folder, device=device, group=group).run(request(prompt, 4))

    [answer] = on_each_rank(2, generate)[0]  # each rank has a group and a half
    Reference(write_copy(source, "dequantized", meant)).assert_scores(prompt, answer.tokens)
    assert caplog.text.count("MXFP4 weights run as weight-only") == 1


@pytest.mark.parametrize(
    "config",
    [
        GPTQ | {"desc_act": True, "sym": False},
        GPTQ | {"bits": 8, "group_size": -1},
        {"quant_method": "modelopt", "quant_algo": "NVFP4"},
    ],
    ids=["ordered", "int8", "nvfp4"],
)
def test_dummy_weights_have_the_usual_spread_on_any_number_of_ranks(tmp_path, config):
    folder = write_variant(tmp_path, "qwen3-moe", moe_intermediate_size=96)
    model = load_model(config_with(folder, config), LoadFormat.DUMMY, 8, torch.bfloat16, CPU)
    down = model.layers[1].mlp.down_proj
    values = dequantize(down.quant_method.weight(down, "weight"), torch.float32) * 96**0.5
    assert (values.mean().item(), values.std().item()) == pytest.approx((0, 1), abs=0.05)
    planned = weight_size_bytes(build_on_meta(config_with(folder, config), 8, CPU), torch.bfloat16)
    assert planned == sum(weight.nbytes for weight in model.parameters())

    def generate(group):
        engine = Engine(
            folder, {"quantization_config": config}, "cpu", LoadFormat.DUMMY, group=group
        )
        return engine.run(request([1, 2, 3], 3))

    assert_same(on_each_rank(2, generate)[0], generate(None))


@pytest.mark.parametrize(
    ("shape", "config", "bits"),
    [({}, GPTQ | {"group_size": 128}, 4.125), (GPT_OSS_20B, MXFP4, 4.25)],
)
def test_a_step_reads_the_packed_bytes_and_computes_as_much_as_ever(tmp_path, shape, config, bits):
    folder = write_shape(tmp_path, **shape | {"vocab_size": 300})
    plain, packed = (
        count_costs(build_on_meta(each, 1, CPU), EngineSettings(dtype=DType.BFLOAT16), 1, 1)
        for each in (ModelConfig.read(folder), config_with(folder, config))
    )
    assert packed.layer_flops_per_token == plain.layer_flops_per_token
    assert not packed.fp8_flops_per_token
    size = "expert_bytes" if plain.expert_bytes else "step_weight_bytes"
    assert getattr(packed, size) / getattr(plain, size) == pytest.approx(bits / 16, rel=0.04)


def check_names(folder, config, packed, suffixes):
    """Checks an index in which each tensor that ends with `packed` is replaced by several."""
    names = [
        stored
        for name in load_file(folder / "model.safetensors")
        for stored in (
            [name.removesuffix(".weight") + each for each in suffixes]
            if name.endswith(packed)
            else [name]
        )
    ]
    (folder / "model.safetensors").unlink()
    (folder / INDEX_FILE).write_text(json.dumps({"weight_map": dict.fromkeys(names, "absent")}))
    model = build_on_meta(config_with(folder, config), 8, CPU)
    check_index(model, folder)
    return model


def test_the_index_shows_which_layers_are_packed_before_the_weights_are_there(tmp_path):
    suffixes = ".qweight", ".qzeros", ".scales", ".g_idx", ".bias"
    model = check_names(write_variant(tmp_path, "qwen3"), GPTQ, "o_proj.weight", suffixes)
    packed = {name for name, each in model.named_parameters() if each.dtype is torch.int32}
    assert packed == {f"layers.{index}.self_attn.o_proj.weight" for index in range(3)}


@pytest.mark.parametrize(
    ("variant", "config", "packed", "suffixes", "words"),
    [
        ("qwen3", None, "o_proj.weight", [".qweight"], "qweight belongs to a packed weight"),
        ("qwen3", GPTQ, "o_proj.weight", [".weight_packed"], "quantization_config that covers it"),
        ("qwen3", GPTQ, "nothing", [], "is not packed, but the model keeps it in INT4"),
        ("qwen3", GPTQ, "o_proj.weight", [".qweight", ".pre_quant_scale"], "pre_quant_scale, "),
        ("granite-moe", GPTQ, "_linear.weight", [".qweight"], "only with one matrix"),
        ("gpt2", GPTQ, "c_fc.weight", [".qweight"], "stores its matrices transposed"),
    ],
)
def test_the_index_shows_what_would_not_load(tmp_path, variant, config, packed, suffixes, words):
    with pytest.raises(BatonError, match=words):
        check_names(write_variant(tmp_path, variant), config, packed, suffixes)
