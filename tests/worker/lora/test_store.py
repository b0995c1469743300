"""What a rank refuses of an adapter, and the memory that its slots take."""

import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load, save

from baton.checkpoint.config import ModelConfig
from baton.core.errors import BatonError
from baton.core.node import Limits
from baton.core.settings import DType, EngineSettings, LoadFormat
from baton.models.loader import build_on_meta, load_model
from baton.models.lora import AdapterStore
from baton.models.lora_targets import LoraLayout, planned_slots_bytes
from baton.worker.memory_profile import kv_layout_of, size_pool
from baton.worker.weights.sleep import free_storage
from tests.support.adapters import read_adapter
from tests.support.checkpoints import LLAMA_8B, QWEN3_30B_A3B

pytestmark = pytest.mark.model

CPU = torch.device("cpu")
LAYER = "base_model.model.model.layers.0"
A, B = (f"{LAYER}.self_attn.q_proj.lora_{each}.weight" for each in "AB")
EMBEDDINGS = "base_model.model.model.embed_tokens"
COPY = f"{EMBEDDINGS}.base_layer.weight"


@pytest.fixture(scope="module")
def add(tuned):
    """Adds a changed adapter to a model in float16, whose weights are asleep."""
    model = load_model(ModelConfig.read(tuned.base), LoadFormat.AUTO, 8, torch.float16, CPU)
    store = AdapterStore(model, EngineSettings(dtype=DType.FLOAT16))
    config, weights = read_adapter(tuned.adapters[0])
    free_storage([*model.parameters()])

    def add(change):
        tensors = load(weights)
        store.add("changed", config, memoryview(save(tensors | change(tensors))))
        return store["changed"]

    return add


def moved(tensors, module):
    return {
        name.replace("layers.0.self_attn.q_proj", module): tensors[name].clone() for name in (A, B)
    }


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: moved(t, "layers.3.self_attn.q_proj"), "layers.3.* matches no layer"),
        (lambda t: moved(t, "layers.0.self_attn.qkv_proj"), "qkv_proj.* matches no layer"),
        (lambda t: moved(t, "norm"), "norm.* takes no adapter"),
        (
            lambda t: {
                name.removeprefix("base_model.model.model."): t[name].clone() for name in (A, B)
            },
            "change the same weight",
        ),
        (lambda t: {B: t[B][:60]}, r"its B \[60, 4\], but .* takes \[4, 64\] and \[64, 4\]"),
        (lambda t: {A: t[A].fill_diagonal_(torch.nan)}, "lora_A.weight has values that are NaN"),
        (lambda t: {B: t[B].fill_diagonal_(6e4)}, "lora_B.weight has values that overflow"),
        (lambda t: {f"{LAYER}.mlp.up_proj.base_layer.bias": torch.ones(96)}, "replace biases"),
        (lambda t: {f"{LAYER}.input_layernorm.weight": torch.ones(64)}, "replace whole weights"),
        (lambda t: {COPY: t[COPY].repeat(2, 1)}, "cannot add to the vocabulary"),
        (lambda t: {f"{EMBEDDINGS}.lora_embedding_A": torch.ones(4, 280)}, "add to the vocabulary"),
        (
            lambda t: {COPY: t[COPY].index_fill(0, torch.tensor(271), 0.1)},
            "differs from the checkp",
        ),
    ],
)
def test_a_tensor_that_the_model_cannot_use_is_named(add, change, message):
    with pytest.raises(BatonError, match=message):
        add(change)


@pytest.mark.parametrize(
    "dtype", ["float64", "bfloat16", "float16", "float8_e4m3fn", "float8_e5m2"]
)
def test_any_stored_dtype_gives_the_same_slot_as_its_values_in_float32(add, dtype):
    def stored(tensors):
        is_wide = not dtype.startswith("float8")  # a trainer's embeddings have 16 bits or more
        return {
            n: t.to(getattr(torch, dtype)) for n, t in tensors.items() if is_wide or ".lora_" in n
        }

    widened = add(lambda tensors: {name: each.float() for name, each in stored(tensors).items()})
    assert torch.equal(add(stored).weights, widened.weights)


def test_slots_come_out_of_the_pool_s_memory(tuned):
    config, limits = ModelConfig.read(tuned.base), Limits(64, 4, 16, 272)
    settings = EngineSettings(dtype=DType.FLOAT32, enable_lora=True, max_loras=3, max_lora_rank=8)
    # Inputs plus outputs of a layer's seven projections, of the embeddings and of the head.
    slots_bytes = 3 * 8 * (3 * (2 * 128 + 2 * 96 + 3 * 160) + 2 * 336) * 4
    assert planned_slots_bytes(build_on_meta(config, 8, CPU), settings) == slots_bytes

    model = load_model(config, LoadFormat.AUTO, 64, torch.float32, CPU)
    layout, budget_bytes = kv_layout_of(model.kv_spec, settings), 4 << 20
    plain = size_pool(model, None, layout, limits, settings, budget_bytes - slots_bytes)
    model.adapters = AdapterStore(model, settings)
    assert size_pool(model, None, layout, limits, settings, budget_bytes) == plain
    model.adapters = AdapterStore(model, replace(settings, max_loras=64))
    with pytest.raises(BatonError, match=r"64 LoRA slots take .* lower --max-loras"):
        size_pool(model, None, layout, limits, settings, budget_bytes)


@pytest.mark.parametrize(("rank", "slots"), [(16, 8), (64, 2), (256, 1)])
def test_by_default_the_slots_that_fit_in_a_gib_are_made(tmp_path, rank, slots):
    settings = EngineSettings(dtype=DType.BFLOAT16, max_lora_rank=rank)
    layout = LoraLayout(on_meta(tmp_path, LLAMA_8B), settings)
    assert (layout.num_slots, layout.slot_bytes >> 20) == (slots, pytest.approx(5.5 * rank, abs=2))


def test_target_modules_leave_the_others_out_of_the_slots(tmp_path):
    def layout_for(modules):
        settings = EngineSettings(dtype=DType.BFLOAT16, lora_target_modules=modules)
        return LoraLayout(on_meta(tmp_path, QWEN3_30B_A3B), settings)

    # Inputs plus outputs of q_proj, k_proj, v_proj and o_proj, in 48 layers.
    elements = 48 * 16 * (2 * (2048 + 4096) + 2 * (2048 + 512))
    for modules in ("qkv_proj,o_proj", '["q_proj", "v_proj", "o_proj"]', "qkv_proj o_proj"):
        layout = layout_for(modules)
        assert (layout.slot_elements, layout.has_experts) == (elements, False)
    assert layout_for("experts").has_experts
    with pytest.raises(BatonError, match=r"has 'wq', and .* experts, gate, k_proj, lm_head"):
        layout_for("o_proj,wq")


def test_only_an_adapter_within_the_target_modules_is_taken(tuned):
    model = load_model(ModelConfig.read(tuned.base), LoadFormat.AUTO, 8, torch.float32, CPU)
    settings = EngineSettings(dtype=DType.FLOAT32, lora_target_modules="k_proj,up_proj,down_proj")
    store = AdapterStore(model, settings)
    store.add("narrow", *read_adapter(tuned.adapters[1]))
    assert 0 < len(store["narrow"].weights) <= store.slot_elements
    with pytest.raises(BatonError, match=r"lora_.* --lora-target-modules lacks"):
        store.add("wide", *read_adapter(tuned.adapters[0]))


def on_meta(folder, shape):
    (folder / "config.json").write_text(json.dumps(shape))
    return build_on_meta(ModelConfig.read(folder), 8, CPU)
