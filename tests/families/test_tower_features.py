"""Every feature of an engine gives transformers' answers about images, for each tower."""

import json
import re
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from baton.checkpoint.config import ModelConfig
from baton.client.tensors import send_weights
from baton.core.addresses import Endpoint
from baton.core.desired_state import WeightsInfo
from baton.core.errors import BatonError
from baton.core.settings import LoadFormat, Quantization
from baton.core.weight_updates import TensorSlice, TensorSpec, UpdateBucket, WeightTransportSpec
from baton.engine.speculation.speculator import Speculator
from baton.models import flops
from baton.models.loader import load_weights
from baton.models.weight_matcher import WeightMatcher
from baton.worker.weights.store import WeightStore
from tests.support.adapters import (
    TOWER,
    AdaptedEngine,
    adapted_request,
    merged_reference,
    write_adapter,
)
from tests.support.engine import Engine, request
from tests.support.fakes import AlwaysDraft
from tests.support.fp8_weights import FORMATS, quantize_weight, with_rounded_weights
from tests.support.graphs import graphs_on
from tests.support.groups import on_each_rank
from tests.support.multimodal import noise
from tests.support.reference import Reference, random_prompts
from tests.support.streams import Frontend
from tests.support.towers import TOWERS, Asker, TowerReference, write_tower

pytestmark = [pytest.mark.model, pytest.mark.hybrids]

PARTS = ["Look: ", noise(1, 60, 42), " and ", noise(2, 20, 33), "?"]
TEXT_ONLY = {"language_model_only": True}


@pytest.fixture(scope="module", params=TOWERS)
def folder(request, tmp_path_factory):
    return write_tower(tmp_path_factory.mktemp(request.param), request.param)


@pytest.fixture(scope="module")
def ask(folder):
    return Asker(Frontend(folder), TowerReference(folder))


def is_in_tower(name):
    return TOWER.search(name) and "vision_moe" not in name


def check_on_ranks(folder, ask, size, is_expert_parallel=False):
    own, files = ask.prepare(PARTS)

    def generate(group):
        engine = Engine(folder, group=group)
        engine.files |= files
        return engine.run(own)

    for [answer] in on_each_rank(size, generate, is_expert_parallel):
        ask.check(PARTS, own, answer)


def test_from_graphs_with_an_encoder_that_takes_several_steps(folder, ask):
    with graphs_on(engine := Engine(folder, encoder_budget=6)):
        ask(engine, PARTS, ["text alone"])


def test_a_cache_hit_inside_an_image(folder, ask):
    engine = Engine(folder)
    cache = engine.cache()
    for _ in range(3):
        ask(engine, ["Look: ", noise(1, 60, 42)], cache=cache)
    assert engine.stats.hit_tokens > 0


def test_on_unequal_ranks(folder, ask):
    check_on_ranks(folder, ask, 3)


def test_as_its_own_draft_model_which_has_no_tower(folder, ask):
    if "linear_attention" in (folder / "config.json").read_text():
        pytest.skip("a draft model cannot have recurrent layers")
    engine = Engine(folder, draft=("draft_model", folder))
    ask(engine, PARTS, max_tokens=8, speculator=Speculator(engine.speculation, 64, AlwaysDraft()))
    assert not any(TOWER.search(name) for name in engine.model.draft_model.module.state_dict())


def test_fp8_at_load_leaves_the_tower_as_it_is(folder, ask):
    reference = TowerReference(folder)
    tower = {
        name: each.clone()
        for name, each in reference.model.state_dict().items()
        if is_in_tower(name)
    }
    with_rounded_weights(reference).model.load_state_dict(tower, strict=False)
    Asker(ask.frontend, reference)(Engine(folder, quantization=Quantization.FP8), PARTS)


def test_a_tower_that_is_stored_in_fp8_is_dequantized(folder, ask, tmp_path):
    stored, meant = (load_file(folder / "model.safetensors") for _ in range(2))
    for name in [*filter(re.compile(r"\.(qkv|q_proj|\w*fc1)\.weight").search, meant)]:
        if is_in_tower(name):
            stored[name], stored[f"{name}_scale"], meant[name] = quantize_weight(meant[name])
    assert len(stored) > len(meant)
    for name, tensors in ("stored", stored), ("meant", meant):
        save_file(tensors, shutil.copytree(folder, tmp_path / name) / "model.safetensors")
    Asker(ask.frontend, TowerReference(tmp_path / "meant"))(Engine(tmp_path / "stored"), PARTS)


def test_an_adapter_for_the_language_model(folder, ask, tmp_path):
    """`all-linear` covers the tower too, where training on text leaves the updates at zero."""
    adapter = write_adapter(tmp_path, folder)
    merged = Asker(ask.frontend, merged_reference(folder, adapter, TowerReference(folder)))
    engine = AdaptedEngine(folder, [adapter])
    base, engine.files = ask.prepare(PARTS)
    adapted = replace(base, adapter=adapted_request([0], 0, 1).adapter)
    answers = engine.run(base, adapted)
    ask.check(PARTS, base, answers[0])
    merged.check(PARTS, adapted, answers[1])


def update_from_trainer(store, tensors, version):
    def call(path, body):
        if path.endswith("begin"):
            specs = [TensorSpec(**each) for each in body["tensors"]]
            store.begin_update(specs, WeightTransportSpec(**body["conduit"]))
        elif path.endswith("bucket"):
            slices = [TensorSlice(**each) for each in body["slices"]]
            store.write_bucket(UpdateBucket(0, WeightsInfo(version), slices, body["size_bytes"]))
        return {"id": version, "world_size": 2}

    send_weights(call, tensors, {}, "shm", "", 30_000)
    store.end_update()
    assert store.id == version


def test_a_trainer_fills_the_tower_after_a_sleep_and_may_then_leave_it_out(folder, ask):
    engine = Engine(folder, load_format=LoadFormat.DUMMY)
    store = WeightStore(engine.model, ModelConfig.read(folder), Endpoint(), "")
    store.invalidate()
    store.sleep()
    store.wake()
    tensors = ask.reference.model.state_dict()
    text = {name: each for name, each in tensors.items() if not is_in_tower(name)}
    update_from_trainer(store, tensors | {name: each * 0 for name, each in text.items()}, "first")
    update_from_trainer(store, text, "second")
    ask(engine, PARTS)


def test_the_language_model_alone_needs_none_of_the_towers_weights(folder, tmp_path):
    stored = load_file(folder / "model.safetensors")
    text = {name: each for name, each in stored.items() if not is_in_tower(name)}
    save_file(text, (cut := shutil.copytree(folder, tmp_path / "cut")) / "model.safetensors")
    with pytest.raises(BatonError, match=r"no weights for the vision tower.*--language-model-only"):
        Engine(cut)
    engine, [prompt] = Engine(cut, TEXT_ONLY), random_prompts([30])
    [answer] = engine.run(request(prompt, 3, top_logprobs=3))
    Reference(folder).assert_scores(prompt, answer.tokens)
    assert not any(map(TOWER.search, engine.model.state_dict()))
    whole = flops.per_token(Engine(folder).model)  # ERNIE's second gate takes every token
    assert whole == pytest.approx(flops.per_token(engine.model), rel=0.01)


def test_qwen3_5s_prediction_layer_drafts_after_images(tmp_path):
    """The layer's weights are random, so the model has to reject its drafts."""
    folder = write_tower(tmp_path, "qwen3.5")
    engine = Engine(folder, load_format=LoadFormat.DUMMY, with_mtp=True)
    load_weights(engine.model, folder)
    speculator = Speculator(engine.speculation, 64, AlwaysDraft())
    Asker(Frontend(folder), TowerReference(folder))(
        engine, PARTS, max_tokens=12, speculator=speculator
    )
    assert any(step.has_drafts for step, _ in engine.history)


def test_qwen3_vls_experts_as_they_are_published(tmp_path):
    """Each stack is [experts, inputs, outputs]."""
    folder = write_tower(tmp_path / "saved", "qwen3-vl-moe")
    ask = Asker(Frontend(folder), TowerReference(folder))
    stored = dict(ask.reference.model.state_dict())
    stored |= {name: each.mT.contiguous() for name, each in stored.items() if ".experts." in name}
    published = shutil.copytree(folder, tmp_path / "published")
    save_file(stored, published / "model.safetensors")
    for is_expert_parallel in (False, True):
        check_on_ranks(published, ask, 2, is_expert_parallel)


@pytest.mark.parametrize("is_transposed", [True, False])
def test_qwen3_vls_experts_as_they_are_published_in_fp8(tmp_path, is_transposed):
    """Each stack has scales for blocks of 128 by 128. Here the first has 3 by 2 of them."""
    sizes = {"hidden_size": 256, "moe_intermediate_size": 192, "num_hidden_layers": 2}
    folder = write_tower(tmp_path / "saved", "qwen3-vl-moe", **sizes)
    ask = Asker(Frontend(folder), TowerReference(folder))
    stored = dict(ask.reference.model.state_dict())
    for name in [each for each in stored if ".experts." in each]:
        matrices = (quantize_weight(each, 128, 128) for each in stored[name])
        data, scales, rounded = map(torch.stack, zip(*matrices, strict=True))
        stored[name].copy_(rounded)  # it is the reference's own
        for key, each in (name, data), (f"{name}_scale_inv", scales):
            stored[key] = each.mT.contiguous() if is_transposed else each
    published = shutil.copytree(folder, tmp_path / "published")
    save_file(stored, published / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    plain = [name.removesuffix(".weight") for name in stored if ".self_attn." in name]
    config["quantization_config"] = FORMATS["blocks"].config | {"ignored_layers": plain}
    (published / "config.json").write_text(json.dumps(config))

    engine = Engine(published)
    assert engine.model.layers[0].mlp.experts.down_proj.dtype is torch.float8_e4m3fn
    WeightMatcher(engine.model).check_folder(published)
    for is_expert_parallel in (False, True):
        check_on_ranks(published, ask, 2, is_expert_parallel)


def test_qwen2_5_vls_config_as_it_is_published(tmp_path):
    """It has no `text_config`, and its RoPE has the type `mrope`."""
    path = write_tower(tmp_path, "qwen2.5-vl") / "config.json"
    config = json.loads(path.read_text())
    config = config.pop("text_config") | config
    rope = config.pop("rope_parameters")
    config["vision_config"]["fullatt_block_indexes"] = [0, 2]  # its last block has no windows
    config |= {"rope_theta": rope["rope_theta"]}
    config |= {"rope_scaling": {"type": "mrope", "mrope_section": rope["mrope_section"]}}
    path.write_text(json.dumps(config))
    Asker(Frontend(tmp_path), TowerReference(tmp_path))(Engine(tmp_path), PARTS)
    Engine(tmp_path, TEXT_ONLY)
