"""What is special about models that run through transformers. tests/families/ checks features."""

import json
import logging
import shutil
import socket
from collections import Counter
from copy import deepcopy

import pytest
import torch
from huggingface_hub import constants as hub_constants
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig, AutoModelForCausalLM, Gemma3nConfig
from transformers.models.gemma3n.modeling_gemma3n import Gemma3nMultimodalEmbedder
from transformers.models.llama import modeling_llama

from baton.checkpoint.config import ModelConfig
from baton.core.errors import BatonError
from baton.core.kv import CacheSpec, Fingerprint, KVLayout
from baton.core.settings import LoadFormat, ModelImpl
from baton.layers.context import ForwardContext
from baton.models import flops
from baton.models.loader import build_on_meta, load_model
from tests.support.checkpoints import LLAMA_8B, write_random, write_shape
from tests.support.engine import DEVICES, Engine, request
from tests.support.reference import Reference, random_prompts
from tests.support.variants import (
    GEMMA_4_SHARED,
    GLM_EXPERTS,
    LATENT,
    PLAIN_DEEPSEEK,
    write_variant,
)

pytestmark = pytest.mark.model

CPU = torch.device("cpu")
PROMPTS = random_prompts([3, 45])
LONGROPE = {
    "rope_type": "longrope",
    "short_factor": [1.5] * 8,
    "long_factor": [4.0] * 8,
    "original_max_position_embeddings": 256,
}
PHI_3 = {"rope_parameters": LONGROPE, "original_max_position_embeddings": 256, "pad_token_id": None}
GEMMA_3N = GEMMA_4_SHARED | {"activation_sparsity_pattern": [0.9] + [0.0] * 4, "laurel_rank": 8}


def build(folder, max_len=256, model_impl=ModelImpl.TRANSFORMERS):
    return build_on_meta(ModelConfig.read(folder, model_impl=model_impl), max_len, CPU)


def write_config(folder, architecture, model_type, **keys):
    """Writes only config.json, with transformers' defaults but for a few sizes."""
    config = {"architectures": [architecture], "model_type": model_type, "vocab_size": 512}
    sizes = {"num_hidden_layers": 4, "max_position_embeddings": 1024, "pad_token_id": 1}
    (folder / "config.json").write_text(json.dumps(config | sizes | keys))
    return folder


def assert_as_in_transformers(folder, device="cpu"):
    engine = Engine(folder, device=device, model_impl=ModelImpl.TRANSFORMERS)
    answers = engine.run(*(request(prompt, 6, top_logprobs=3) for prompt in PROMPTS))
    reference = Reference(folder)
    for prompt, answer in zip(PROMPTS, answers, strict=True):
        assert len(answer.tokens) == 6
        reference.assert_scores(prompt, answer.tokens)
    return engine.model


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["llama", "gpt2", "qwen2-moe", "gpt-oss"])
def test_it_gives_transformers_answers(tmp_path, name, device):
    assert_as_in_transformers(write_variant(tmp_path, name), device)


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}}),
        ("phi3", PHI_3),
        ("deepseek_v2", PLAIN_DEEPSEEK | LATENT | GLM_EXPERTS),
        ("opt", {"num_key_value_heads": 4, "ffn_dim": 96, "word_embed_proj_dim": 32}),
    ],
    ids=["dynamic rope", "longrope", "narrower values", "narrower embeddings"],
)
def test_options_that_the_table_lacks(tmp_path, model_type, options):
    assert_as_in_transformers(write_random(tmp_path, model_type, **options))


def test_layers_that_share_kv_cache_it_once(tmp_path):
    model = assert_as_in_transformers(write_random(tmp_path, "gemma3n_text", **GEMMA_3N))
    assert [spec.window for spec in model.kv_spec.cache_specs] == [12, None, 12]


def test_a_tower_that_needs_timm_is_left_out(tmp_path):
    text = write_random(tmp_path / "text", "gemma3n_text", **GEMMA_3N)
    text_config = AutoConfig.from_pretrained(text)
    # The ids of images and sound start after the text's, so the text model is the reference.
    media = {"hidden_size": 16, "vocab_offset": text_config.vocab_size, "vocab_size": 4}
    config = Gemma3nConfig(text_config=text_config, vision_config=media, audio_config=media)
    config.architectures = ["Gemma3nForConditionalGeneration"]
    folder = shutil.copytree(text, tmp_path / "wrapper")
    config.save_pretrained(folder)
    weights = {
        name.replace("model.", "model.language_model.", 1): weight
        for name, weight in load_file(text / "model.safetensors").items()
    }
    embedder = Gemma3nMultimodalEmbedder(config.vision_config, text_config)
    for kind in "vision", "audio":
        weights |= deepcopy(embedder).state_dict(prefix=f"model.embed_{kind}.")
    weights["model.vision_tower.timm_model.conv_stem.conv.weight"] = torch.ones(2)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})

    [answer] = Engine(folder).run(request(PROMPTS[1], 6, top_logprobs=3))
    assert len(answer.tokens) == 6
    Reference(text).assert_scores(PROMPTS[1], answer.tokens)


def clamped_mlp(self, x):
    return self.down_proj(self.act_fn(self.gate_proj(x).clamp(max=3)) * self.up_proj(x))


def centered_norm(self, x):
    return self.weight * torch.layer_norm(x, x.shape[-1:], eps=self.variance_epsilon)


def rotate_the_other_way(x):
    first, second = x.chunk(2, -1)
    return torch.cat([second, -first], -1)


@pytest.mark.parametrize(
    ("owner", "name", "function"),
    [
        (modeling_llama.LlamaMLP, "forward", clamped_mlp),
        (modeling_llama.LlamaRMSNorm, "forward", centered_norm),
        (modeling_llama, "rotate_half", rotate_the_other_way),
    ],
    ids=["mlp", "norm", "rope"],
)
def test_a_layer_that_only_looks_like_batons_is_kept(tmp_path, monkeypatch, owner, name, function):
    monkeypatch.setattr(owner, name, function)
    assert_as_in_transformers(write_random(tmp_path))


class Operations(TorchDispatchMode):
    """Counts the operations of torch that would launch a kernel."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if not func.is_view and "empty" not in func.__name__:
            self.counts[func.overloadpacket.__name__] += 1
        return func(*args, **kwargs or {})


def test_a_layer_of_llama_adds_only_its_two_residual_sums_to_batons_kernels(tmp_path):
    def count(layers, model_impl):
        folder = write_random(tmp_path / str(layers), num_hidden_layers=layers)
        engine = Engine(folder, model_impl=model_impl)
        with torch.inference_mode(), Operations() as operations:
            engine.run(request([1], 1))
        return operations.counts

    ours, theirs = (
        count(2, each) - count(1, each) for each in (ModelImpl.BATON, ModelImpl.TRANSFORMERS)
    )
    views = {"reshape", "to", "contiguous", "flatten"}  # of tensors that already have that form
    assert {name: n for name, n in (theirs - ours).items() if name not in views} == {"add": 2}


@pytest.mark.parametrize("name", ["llama", "mixtral"])
def test_it_costs_what_batons_own_family_does(tmp_path, name):
    folder = write_variant(tmp_path, name)
    ours, theirs = build(folder, model_impl=ModelImpl.BATON), build(folder)
    assert theirs.kv_spec.cache_specs == ours.kv_spec.cache_specs
    # transformers' router is no linear layer, and is not counted.
    assert flops.per_token(theirs).total() == pytest.approx(flops.per_token(ours).total(), rel=0.03)


@pytest.mark.parametrize(
    ("architecture", "model_type", "keys", "reason"),
    [
        ("MambaForCausalLM", "mamba", {}, "linear_attention|attention interface"),
        ("MiniMaxForCausalLM", "minimax", {}, "layers of type linear_attention"),
        ("BloomForCausalLM", "bloom", {}, "attention interface"),
        ("FalconForCausalLM", "falcon", {"alibi": True}, "bias of its own|attention interface"),
        ("DogeForCausalLM", "doge", {}, "a mask or a bias of its own"),
        ("BertLMHeadModel", "bert", {}, "not causal"),
        ("RobertaForCausalLM", "roberta", {"is_decoder": True}, "positions from 0"),
        ("T5ForConditionalGeneration", "t5", {}, "has an encoder"),
        ("LlamaForSequenceClassification", "llama", {}, "does not generate text"),
        ("GPT2LMHeadModel", "llama", {}, "model_type, llama, is that of another"),
        ("LlamaForCausalLM", "llama", {"head_dim": 20}, "head_dim is 20"),
        ("LlamaForCausalLM", "llama", {"hidden_size": "x"}, "not accept its config.*expected int"),
        ("LlamaForCausalLM", "llama", {"hidden_act": "novel"}, "cannot build it.*novel"),
        ("Phi3ForCausalLM", "phi3", PHI_3 | {"hidden_size": 512}, "--max-model-len 256"),
    ],
)
def test_what_cannot_work_is_refused_from_its_config(
    tmp_path, architecture, model_type, keys, reason
):
    with pytest.raises(BatonError, match=f"{architecture} cannot run .* because .*({reason})"):
        build(write_config(tmp_path, architecture, model_type, **keys), 1024)


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"attention_chunk_size": 64}, "chunks of 64 tokens; pass --max-model-len 64"),
        ({"floor_scale": 200, "no_rope_layer_interval": 2}, "code that ignores position_ids"),
    ],
)
def test_what_differs_only_late_in_a_sequence_limits_its_length(tmp_path, keys, reason):
    sizes = {"head_dim": 16, "intermediate_size_mlp": 32, "num_local_experts": 2}
    folder = write_random(tmp_path, "llama4_text", **sizes | keys)
    build(folder, 64)
    with pytest.raises(BatonError, match=reason):
        build(folder, 256)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda x: x + x.roll(1, 1), "on its neighbours"),
        (lambda x: x * 2 if x.isnan().any() else x, r"device and the host \(in bool\)"),
        (lambda x: x * torch.tensor([2.0], device=x.device), r"the host \(in tensor\)"),
        (lambda x: x * torch.ones(64).exp().to(x.device), r"the host \(in to\)"),
    ],
    ids=["mixes tokens", "reads the device", "copies a list", "computes on the host"],
)
def test_code_that_a_step_cannot_run_is_refused(tmp_path, monkeypatch, change, reason):
    forward = modeling_llama.LlamaMLP.forward
    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", lambda *args: change(forward(*args)))
    with pytest.raises(BatonError, match=reason):
        build(write_random(tmp_path))


def with_cached_weight(self, x):
    if not hasattr(self, "doubled"):
        self.doubled = 2 * self.weight
    return self.doubled * x


def needs_a_package(self, x):
    raise ImportError("pip install novel")


def needs_an_image(self, x):
    raise ValueError("no pixel_values")


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (with_cached_weight, "keeps .*doubled from one forward pass to the next"),
        (needs_a_package, "needs another package for it .*pip install novel"),
        (needs_an_image, "fails on token ids alone .*no pixel_values"),
    ],
)
def test_a_module_that_keeps_state_or_fails_is_refused(tmp_path, monkeypatch, forward, reason):
    monkeypatch.setattr(modeling_llama.LlamaRMSNorm, "forward", forward)
    with pytest.raises(BatonError, match=reason):
        build(write_random(tmp_path))


@pytest.mark.parametrize(
    ("scaling", "reason"),
    [
        (lambda _, x: x.shape[1] ** -0.5, "scale or soft cap depends on the tokens"),
        (lambda self, _: self.q_proj.weight[0, 0].abs(), "scaling is a tensor"),
    ],
    ids=["by length", "learned"],
)
def test_a_scale_that_is_no_constant_is_refused(tmp_path, monkeypatch, scaling, reason):
    forward = modeling_llama.LlamaAttention.forward

    def rescaled(self, hidden_states, **others):
        self.scaling = scaling(self, hidden_states)
        return forward(self, hidden_states, **others)

    monkeypatch.setattr(modeling_llama.LlamaAttention, "forward", rescaled)
    with pytest.raises(BatonError, match=reason):
        build(write_random(tmp_path))


@pytest.mark.parametrize("model_type", ["gemma2", "biogpt"])  # only Gemma rounds the scale
def test_embeddings_in_bfloat16_are_scaled_exactly_as_in_transformers(tmp_path, model_type):
    folder = write_random(tmp_path, model_type, hidden_size=96, num_hidden_layers=1, head_dim=24)
    ours = load_model(ModelConfig.read(folder), LoadFormat.AUTO, 64, torch.bfloat16, CPU)
    theirs = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    token_ids = torch.arange(32)
    with torch.inference_mode():
        expected = theirs.get_input_embeddings()(token_ids)
        context = ForwardContext([None], {}, id, None)
        assert torch.equal(ours.embeddings.compute(context, token_ids[:, None]), expected)


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return folder


def test_mistral_with_layer_types_has_windows_only_where_they_say(tmp_path):
    names = {"architectures": ["MistralForCausalLM"], "model_type": "mistral"}
    assert_as_in_transformers(edit_config(write_variant(tmp_path, "ministral"), **names))


def test_outputs_that_a_trainer_asked_for_are_not_computed(tmp_path):
    folder = write_variant(tmp_path, "qwen2-moe")
    config = build(edit_config(folder, return_dict=False, output_router_logits=True)).wrapped.config
    assert (config.return_dict, config.output_router_logits) == (True, False)


def test_building_a_model_does_not_reach_the_hub(tmp_path, monkeypatch):
    hosts = []

    def look_up(host, *_, **__):
        hosts.append(host)
        raise RuntimeError("no network")

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    monkeypatch.setattr(hub_constants, "HF_HUB_OFFLINE", False)
    backbone = {"backbone": "some/model", "use_timm_backbone": False}
    with pytest.raises(BatonError, match="offline"):
        build(write_config(tmp_path, "DetrForObjectDetection", "detr", **backbone))
    assert not hosts
    assert not hub_constants.HF_HUB_OFFLINE


def test_a_checkpoints_own_code_is_never_run(tmp_path):
    (tmp_path / "novel.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    code = {"AutoConfig": "novel.Config", "AutoModelForCausalLM": "novel.Model"}
    with pytest.raises(BatonError, match="never runs a checkpoint's own code"):
        build(write_config(tmp_path, "NovelForCausalLM", "llama", auto_map=code))
    kernel = {"attn_implementation": str(tmp_path), "_experts_implementation": str(tmp_path)}
    build(write_config(tmp_path, "GPT2LMHeadModel", "gpt2", auto_map=code, **kernel))
    assert not (tmp_path / "ran").exists()


def test_model_impl_chooses_and_the_log_says_so(tmp_path, caplog):
    def load(name, model_impl):
        config = ModelConfig.read(write_variant(tmp_path / name, name), model_impl=model_impl)
        caplog.clear()
        with caplog.at_level(logging.INFO):
            model = load_model(config, LoadFormat.DUMMY, 64, torch.float32, CPU)
        return model.implementation.split()[0], "runs through transformers" in caplog.text

    assert load("llama", ModelImpl.AUTO) == ("baton", False)
    assert load("llama", ModelImpl.TRANSFORMERS) == ("transformers", True)
    assert load("gpt2", ModelImpl.AUTO) == ("transformers", True)
    with pytest.raises(BatonError, match="no family for GPT2LMHeadModel; leave out --model-impl"):
        load("gpt2", ModelImpl.BATON)


def test_kv_does_not_move_between_implementations():
    layout = KVLayout.of([CacheSpec(1, 8)], 16, "float32", 4)
    other = Fingerprint("", layout, implementation="transformers 5")
    assert "implementation: baton here, transformers 5" in Fingerprint("", layout).difference(other)


def add_tensor(folder, name):
    path = folder / "model.safetensors"
    save_file(load_file(path) | {name: torch.ones(2)}, folder / "more", {"format": "pt"})
    (folder / "more").replace(path)
    return folder


def test_a_tensor_that_transformers_has_no_place_for_is_an_error(tmp_path):
    with pytest.raises(BatonError, match=r"holds transformer\.h\.0\.gate"):
        Engine(add_tensor(write_variant(tmp_path, "gpt2"), "transformer.h.0.gate"))


@pytest.mark.parametrize(
    ("variant", "keys", "name"),
    [
        ("llava", {}, "vision_tower.vision_model.head.probe"),
        ("qwen2-moe", {"num_nextn_predict_layers": 1}, "model.layers.3.eh_proj.weight"),
        ("gpt-neox", {}, "gpt_neox.layers.0.attention.rotary_emb.inv_freq"),
    ],
    ids=["in a tower", "in an MTP layer", "an old buffer"],
)
def test_a_tensor_that_no_text_needs_is_skipped(tmp_path, variant, keys, name):
    assert_as_in_transformers(add_tensor(write_variant(tmp_path, variant, **keys), name))


def test_a_config_for_an_update_is_compared_as_transformers_reads_it(tmp_path):
    def effective(**changes):
        folder = write_shape(tmp_path, **changes)
        return model.effective_config(ModelConfig.read(folder))

    model = build(write_shape(tmp_path, num_hidden_layers=1))
    rope = LLAMA_8B["rope_scaling"] | {"rope_theta": LLAMA_8B["rope_theta"]}
    assert effective(rope_scaling=rope, torch_dtype="float32") == effective()
    assert effective(rms_norm_eps=1e-3) != effective()
