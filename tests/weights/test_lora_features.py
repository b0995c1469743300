"""Adapters on 4-bit weights, beside drafters and with images, against PEFT's merged models."""

import json
import re
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load, save

from baton.core.errors import BatonError
from baton.engine.speculation.speculator import Speculator
from router.api.openai.schemas.generation import ChatBody
from tests.support import quantizers
from tests.support.adapters import (
    AdaptedEngine,
    adapted_request,
    merged_reference,
    read_adapter,
    write_adapter,
)
from tests.support.draft_models import write_draft_model, write_eagle3, write_target
from tests.support.fakes import AlwaysDraft
from tests.support.groups import on_each_rank
from tests.support.multimodal import VisionReference, messages, noise, write_vision_model
from tests.support.predictors import write_predicting
from tests.support.reference import Reference, random_prompts
from tests.support.streams import Frontend
from tests.support.variants import write_variant

pytestmark = [pytest.mark.model, pytest.mark.weights]

PROMPTS = random_prompts([27])
STACKS = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
FOUR_BITS = {
    "awq": ("qwen3-moe", {"moe_intermediate_size": 64}, quantizers.write_awq, {}),
    "mxfp4": ("gpt-oss", {"intermediate_size": 64}, quantizers.write_mxfp4, STACKS),
    # k_proj has an activation order of its own, so the merged layer is multiplied in parts.
    "gptq": (
        "qwen2-tied",
        {},
        lambda source: quantizers.write_gptq_model(source, own_order="k_proj", desc_act=True),
        {},
    ),
}


@pytest.mark.parametrize("name", FOUR_BITS)
def test_on_4_bit_weights(name, tmp_path):
    variant, sizes, quantize, options = FOUR_BITS[name]
    packed, plain = quantize(write_variant(tmp_path / "base", variant, **sizes))
    adapter = write_adapter(tmp_path / "adapter", plain, **options)
    references = [Reference(plain), merged_reference(plain, adapter)]
    AdaptedEngine(packed, [adapter]).check(PROMPTS, references, 3)
    on_each_rank(
        2, lambda group: AdaptedEngine(packed, [adapter], group=group).check(PROMPTS, references, 2)
    )


def test_an_adapter_changes_a_packed_head_and_may_hold_a_copy_of_it(tmp_path):
    base = write_variant(tmp_path / "base", "llama-linear", vocab_size=288)
    packed, plain = quantizers.write_awq(base, f"{quantizers.PROJECTIONS}|lm_head")
    adapter = write_adapter(tmp_path / "adapter", plain, target_modules=["lm_head"])
    assert "base_model.model.lm_head.base_layer.weight" in quantizers.read_tensors(adapter)
    engine = AdaptedEngine(packed, [adapter])
    assert engine.model.head.weight.dtype is torch.int32
    [answer] = engine.run(adapted_request(PROMPTS[0], 0, 4))
    merged_reference(plain, adapter).assert_scores(PROMPTS[0], answer.tokens)


def test_an_adapter_for_experts_does_not_replay_the_cpu_graph_of_one_that_has_none(tmp_path):
    packed, plain = quantizers.write_awq(
        write_variant(tmp_path / "base", "qwen3-moe", moe_intermediate_size=64, num_experts=16)
    )
    adapters = [
        write_adapter(tmp_path / "attention", plain, target_modules=["o_proj"]),
        write_adapter(tmp_path / "all", plain),
    ]
    engine = AdaptedEngine(packed, adapters)
    engine.runner.use_cpu_graphs()
    for index, adapter in enumerate(adapters):
        [answer] = engine.run(adapted_request(PROMPTS[0], index, 4))
        merged_reference(plain, adapter).assert_scores(PROMPTS[0], answer.tokens)
        assert any(engine.runner._forward._graphs.values())


@pytest.mark.parametrize("method", ["mtp", "draft_model", "eagle3"])
def test_a_drafter_changes_no_answer_also_while_adapters_take_turns(method, tmp_path):
    if method == "mtp":
        base, options = write_predicting(tmp_path / "base", "deepseek_v3"), {"with_mtp": True}
    else:
        base, write = (
            write_target(tmp_path / "base"),
            write_eagle3 if method == "eagle3" else write_draft_model,
        )
        (tmp_path / "draft").mkdir()
        options = {"draft": (method, write(tmp_path / "draft", base))}
    modules = ["embed_tokens", "o_proj", "lm_head"]
    adapters = [write_adapter(tmp_path / f"a{n}", base, n, target_modules=modules) for n in (0, 1)]
    references = [Reference(base), *(merged_reference(base, each) for each in adapters)]
    engine = AdaptedEngine(base, adapters, slots=1, **options)
    engine.take_turns(len(adapters), slice_steps=2)
    speculator = Speculator(engine.speculation, 64, AlwaysDraft())
    engine.check(PROMPTS, references, 12, speculator=speculator)
    assert sum(len(step.adapter_loads) for step, _ in engine.history) > 3
    assert any(step.has_drafts for step, _ in engine.history)


@pytest.mark.parametrize(
    ("variant", "version", "is_swapped"),
    [("mixtral", "0.18.1", True), ("gpt-oss", None, False), ("gpt-oss", "0.19.0", True)],
)
def test_stacked_experts_as_earlier_versions_of_peft_saved_them(
    variant, version, is_swapped, tmp_path
):
    """Their down_proj is square, so only the version tells what A and B are."""
    base = write_variant(tmp_path / "base", variant, intermediate_size=64)
    adapter = write_adapter(tmp_path / "adapter", base, target_modules=["q_proj"], **STACKS)
    engine, (config, weights) = AdaptedEngine(base, [adapter]), read_adapter(adapter)
    tensors = load(weights)
    for name in [name for name in tensors if is_swapped and re.search("experts.*lora_A", name)]:
        a, b = tensors[name], tensors[other := name.replace("lora_A", "lora_B")]
        tensors[name] = b.unflatten(1, (-1, 6)).permute(2, 1, 0).flatten(0, 1).contiguous()
        tensors[other] = a.unflatten(0, (6, -1)).permute(2, 1, 0).flatten(1).contiguous()

    def add(version):
        engine.add(
            0, json.dumps(json.loads(config) | {"peft_version": version}).encode(), save(tensors)
        )

    add(version)
    engine.check(PROMPTS, [Reference(base), merged_reference(base, adapter)], 2)
    if variant == "mixtral":
        with pytest.raises(BatonError, match="add the peft_version"):
            add(None)


def test_with_an_image_unless_the_tower_was_trained(tmp_path):
    (base := tmp_path / "base").mkdir()
    adapter = write_adapter(tmp_path / "adapter", write_vision_model(base))
    engine, parts = AdaptedEngine(base, [adapter]), ["What is this?", noise(1)]
    fields = {"temperature": 0, "logprobs": True, "ignore_eos": True, "max_tokens": 3}
    body = ChatBody.parse(json.dumps({"messages": messages(*parts), **fields}).encode())
    prepared = Frontend(base).prepare(body, 256)
    engine.files |= prepared.files
    asked = replace(prepared.requests[0], adapter=adapted_request([0], 0, 1).adapter)
    [answer], reference = engine.run(asked), VisionReference(base)
    reference._model = merged_reference(base, adapter).model
    logprobs = [token.logprobs.chosen for token in answer.tokens]
    reference.assert_same(reference.inputs(*parts), asked.token_ids, answer.ids, logprobs)

    config, weights = read_adapter(adapter)
    with pytest.raises(BatonError, match=r"(connector|vision_model).* such as a vision tower's"):
        engine.add(1, config, save({name: each + 1 for name, each in load(weights).items()}))
